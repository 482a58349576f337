"""The participation table: who was aggregated in which round, and with what weight."""

import math
import re
import unicodedata
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from flaudit.errors import InvalidInputError
from flaudit.support.tables import read_table
from flaudit.support.times import parse_instant

_REQUIRED = ("round", "client", "weight")
_STAMPS = ("timestamp", "time_stamp", "datetime", "date_time")
_METRICS = ("loss", "inference_loss", "accuracy")


class Row(NamedTuple):
    """One client's part in one round."""

    weight: float
    time: datetime | None
    metrics: dict[str, float] | None = None


def read_participation(path: Path) -> dict[int, dict[str, Row]]:
    """Read the table by round and client, as spreadsheets save it.

    Raises:
        InvalidInputError: A column is missing, or a cell is malformed or ambiguous.
    """
    delimiter, rows = read_table(path, _REQUIRED)
    decimal_mark = _decimal_mark(path, delimiter, [cells.get("weight", "") for _, cells in rows])
    table: dict[int, dict[str, Row]] = {}
    for line, cells in rows:
        try:
            number, client = _round(cells.get("round", "")), unicodedata.normalize("NFC", cells.get("client", ""))
            if not client or client in table.setdefault(number, {}):
                raise ValueError(f"client {client!r} is empty, or listed twice in round {number}")
            weight = _weight(cells.get("weight", ""), decimal_mark)
            table[number][client] = Row(weight, _time(cells), _metrics(cells) or None)
        except ValueError as error:
            raise InvalidInputError(f"{path}, line {line}: {error}") from error
    return table


def _decimal_mark(path: Path, delimiter: str, weights: list[str]) -> str:
    """Return the column's decimal mark. In 1,234 the mark alone does not tell; other cells may."""
    doubtful = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
    marked = [cell for cell in weights if "," in cell or "." in cell]
    for cell in marked:
        if not doubtful.fullmatch(cell):
            last = cell[max(cell.rfind(","), cell.rfind("."))]
            return last if cell.count(last) == 1 else ",."[last == ","]
    if marked and not (delimiter == "," and all("." in cell for cell in marked)):
        raise InvalidInputError(f"{path}: the weight {marked[0]!r} is ambiguous; save it without thousands separators")
    return "."


def _round(cell: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9})(?:[.,]0{1,2})?", cell)
    if match is None:
        raise ValueError(f"the round {cell!r} is not a whole number")
    return int(match[1])


def _weight(cell: str, decimal_mark: str) -> float:
    ungrouped = re.sub(rf"(?<=[0-9])[{',.'[decimal_mark == ',']}'\s](?=[0-9]{{3}}(?![0-9]))", "", cell)
    try:
        weight = float(ungrouped.replace(decimal_mark, "."))
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise ValueError(f"the weight {cell!r} is not a finite number")
    return weight


def _metrics(cells: dict[str, str]) -> dict[str, float]:
    """Return what the client reported. Such numbers are small, so a comma in one is a decimal mark."""
    numbers = {}
    for name in filter(cells.get, _METRICS):
        try:
            numbers[name] = float(cells[name].removesuffix("%").replace(",", ".")) / (100 if "%" in cells[name] else 1)
        except ValueError:
            raise ValueError(f"the {name} {cells[name]!r} is not a number; leave the cell empty if unknown") from None
    return numbers


def _time(cells: dict[str, str]) -> datetime | None:
    """Return when the row was written. Beside a timestamp, a column called time may well be a duration."""
    stamps = [cells[name] for name in _STAMPS if name in cells]
    text = stamps[0] if stamps else f"{cells.get('date', '')} {cells.get('time', '')}".strip()
    return parse_instant(text) if text else None
