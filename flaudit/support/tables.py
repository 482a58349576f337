"""Files as people save them: CSV from spreadsheets, and TOML."""

import csv
import io
import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from flaudit.errors import InvalidInputError

MAX_TEXT_BYTES = 256 * 2**20
MAX_TOML_BYTES = 16 * 2**20
MAX_DEPTH = 32
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")


class Table(NamedTuple):
    """A file's separator, and its rows that are not empty: each with its line number and its cells by column."""

    delimiter: str
    rows: list[tuple[int, dict[str, str]]]


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Return a file that a person wrote, with or without a byte-order mark."""
    with path.open("rb") as file:
        raw = file.read(limit + 1)  # A pipe or a device does not state its size.
    if len(raw) > limit:
        raise InvalidInputError(f"{path} is larger than the limit of {limit} bytes")
    try:
        return io.TextIOWrapper(io.BytesIO(raw), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{path} must be a text file saved as UTF-8: {error}") from error


def read_toml(path: Path) -> dict[str, Any]:
    """Return a TOML file that a person wrote, within the limits of size and depth."""
    text, too_deep = read_text(path, MAX_TOML_BYTES), f"{path} is nested more than {MAX_DEPTH} levels deep"
    if _LONG_KEY.search(text):  # The parser's memory grows with the square of a key's parts.
        raise InvalidInputError(too_deep)
    try:
        document = tomllib.loads(text)
    except RecursionError as error:
        raise InvalidInputError(too_deep) from error
    except ValueError as error:
        raise InvalidInputError(f"{path} is not TOML: {error}") from error
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        holders = (holder.values() if isinstance(holder, dict) else holder for holder in level)
        level = [item for holder in holders for item in holder if isinstance(item, dict | list)]
    if level:
        raise InvalidInputError(too_deep)
    return document


def as_key(heading: str) -> str:
    """Return a heading such as "Lawful basis" as the name lawful_basis."""
    return re.sub(r"[\s_-]+", "_", heading.strip().lower())


def read_table(path: Path, required: Sequence[str]) -> Table:
    """Find the header, under any title and with any usual separator, and return the rows below it.

    Raises:
        InvalidInputError: There is no such header, there are no rows, or a row does not fit.
    """
    lines = list(io.StringIO(read_text(path)))
    for delimiter in ",;\t|":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        above = 0
        try:
            header = next((names for cells in reader if set(required) <= set(names := list(map(as_key, cells)))), None)
            if header is None:
                continue
            # Strict from here on: a quotation mark left open would swallow the rows after it.
            above = reader.line_num
            reader = csv.reader(lines[above:], reader.dialect, strict=True)
            rows = [(above + reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise InvalidInputError(f"{path}, line {above + reader.line_num}: this is not CSV: {error}") from error
        return Table(delimiter, _by_column(path, header, [(line, row) for line, row in rows if any(row)]))
    raise InvalidInputError(f"{path} needs a header with the columns {', '.join(required)}, each once")


def _by_column(path: Path, header: list[str], rows: list[tuple[int, list[str]]]) -> list[tuple[int, dict[str, str]]]:
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InvalidInputError(f"{path} needs a header with its columns each once, but repeats {repeated[0]!r}")
    if not rows:
        raise InvalidInputError(f"{path} has no rows below its header")
    for line, row in rows:
        if any(row[len(header) :]):
            raise InvalidInputError(f"{path}, line {line}: there are more cells than columns")
    return [(line, {name: cell for name, cell in zip(header, row, strict=False) if name}) for line, row in rows]
