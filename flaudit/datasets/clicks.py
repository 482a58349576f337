"""A table with one row for each click, preprocessed as for SR-GNN (Wu et al., 2019)."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flaudit.datasets.sessions import Clicks, Indices
from flaudit.errors import InvalidInputError
from flaudit.support.tables import as_key, read_table, read_text
from flaudit.support.times import parse_instant

SUFFIXES = (".csv", ".tsv")
MIN_CLICKS = 5
_TEST_SECONDS = 7 * 86400
_HEADINGS = {
    "session": ("session_id", "sessionid", "session"),
    "item": ("item_id", "itemid", "item"),
    "time": ("timestamp", "time", "timeframe"),
    "user": ("user_id", "userid", "user"),
    "day": ("eventdate",),  # Diginetica's `timeframe` only orders the clicks of a session.
}
_REQUIRED = ("session", "item", "time")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_HEAD = 2**14
_NUMBER = re.compile(r"[+-]?(?:[0-9]{1,30}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,2})?")
_ROUNDED = re.compile(r"[0-9](?:[.,][0-9]{1,5})?E\+[1-9][0-9]")  # How a spreadsheet saves twelve digits or more.

Rows = Sequence[tuple[int, dict[str, str]]]


def load_clicks(path: Path) -> Clicks:
    """Load the columns `session`, `item`, `time` and optionally `user`, or Diginetica's own.

    One-click sessions are dropped, then items with fewer than five clicks. The test sessions are the
    latest tenth or, in Diginetica's layout, those of the last seven days.
    """
    columns = _columns(path)
    rows = read_table(path, [columns[role] for role in _REQUIRED]).rows
    sessions, _ = _numbered(_cells(path, rows, columns["session"]))
    times = _times(path, rows, columns["time"])
    is_diginetica = "day" in columns
    ends = np.full(sessions.max() + 1, -np.inf)
    np.maximum.at(ends, sessions, _times(path, rows, columns["day"], are_dates=True) if is_diginetica else times)
    order = np.lexsort((times, sessions, ends[sessions]))
    rows, ends = [rows[at] for at in order.tolist()], ends[sessions[order]]
    sessions, _ = _numbered(sessions[order].tolist())
    items, names = _numbered(_cells(path, rows, columns["item"]))
    clicks = Clicks(sessions, items, _owners(rows, columns.get("user", ""), sessions), np.zeros(len(rows), bool), names)
    clicks = clicks.keep(np.ones(len(rows), bool))
    clicks = clicks.keep(clicks.training_counts()[clicks.items] >= MIN_CLICKS)
    if not is_diginetica:
        return replace(clicks, is_test=clicks.latest())
    days = ends[np.searchsorted(sessions, clicks.sessions)]
    cut = days.max(initial=0) - _TEST_SECONDS
    return replace(clicks, is_test=days > cut).keep(days != cut)


def _columns(path: Path) -> dict[str, str]:
    """Return the heading that the file uses for each column that it has."""
    lines = ({as_key(cell) for cell in re.split(r'[,;\t|"]', line)} for line in read_text(path)[:_HEAD].split("\n"))
    words = max(lines, key=lambda line: sum(not line.isdisjoint(_HEADINGS[role]) for role in _REQUIRED))
    columns = {role: heading for role, usual in _HEADINGS.items() for heading in usual[::-1] if heading in words}
    for role in _REQUIRED:
        if role not in columns:
            raise InvalidInputError(f"{path} needs a column named {' or '.join(_HEADINGS[role])}")
    return columns


def _cells(path: Path, rows: Rows, column: str) -> list[str]:
    cells = [row.get(column, "") for _, row in rows]
    for (line, _), cell in zip(rows, cells, strict=True):
        if cell.lower() in _MISSING:
            raise InvalidInputError(f"{path}, line {line}: {column} is missing")
        if _ROUNDED.fullmatch(cell):
            raise InvalidInputError(
                f"{path}, line {line}: {column} is {cell!r}, which has lost its last digits; "
                "import that column into the spreadsheet as text, and save it again"
            )
    return cells


def _numbered(values: Sequence[object]) -> tuple[Indices, tuple[str, ...]]:
    """Return each value's number, in order of first appearance, and each number's value."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values]), tuple(map(str, numbers))


def _times(path: Path, rows: Rows, column: str, *, are_dates: bool = False) -> NDArray[np.float64]:
    """Return a column of dates, in seconds, or of numbers in any unit."""
    cells, times = _cells(path, rows, column), []
    are_dates = are_dates or not _NUMBER.fullmatch(cells[0])
    for (line, _), cell in zip(rows, cells, strict=True):
        try:
            if not (are_dates or _NUMBER.fullmatch(cell)):
                raise ValueError(f"{cell!r} is not a number, as the first row's is")
            times.append(parse_instant(cell).timestamp() if are_dates else float(cell))
        except ValueError as error:
            raise InvalidInputError(f"{path}, line {line}: the {column} {error}") from error
    return np.array(times)


def _owners(rows: Rows, column: str, sessions: Indices) -> Indices:
    """Return a number for the user of each click's session: whoever was last known in it."""
    numbers = sessions.tolist()
    users = {
        session: user
        for session, (_, row) in zip(numbers, rows, strict=True)
        if (user := row.get(column, "")).lower() not in _MISSING
    }
    return _numbered([users.get(session, session) for session in numbers])[0]
