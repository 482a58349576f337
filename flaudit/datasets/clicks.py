"""A table with one row for each click, preprocessed as for SR-GNN (Wu et al., 2019)."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flaudit.datasets.sessions import Clicks, Indices
from flaudit.errors import InvalidInputError
from flaudit.support.tables import as_key, read_table, read_text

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
    np.maximum.at(ends, sessions, _times(path, rows, columns["day"], _seconds) if is_diginetica else times)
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
    if (at := next((at for at, cell in enumerate(cells) if cell.lower() in _MISSING), None)) is not None:
        raise InvalidInputError(f"{path}, line {rows[at][0]}: {column} is missing")
    if (at := next((at for at, cell in enumerate(cells) if _ROUNDED.fullmatch(cell)), None)) is not None:
        raise InvalidInputError(
            f"{path}, line {rows[at][0]}: {column} is {cells[at]!r}, which has lost its last digits; "
            "import that column into the spreadsheet as text, and save it again"
        )
    return cells


def _numbered(values: Sequence[object]) -> tuple[Indices, tuple[str, ...]]:
    """Return each value's number, in order of first appearance, and each number's value."""
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values]), tuple(map(str, numbers))


def _times(path: Path, rows: Rows, column: str, parse: Callable[[str], float] | None = None) -> NDArray[np.float64]:
    cells = _cells(path, rows, column)
    parse = parse or (_seconds if re.match(r"\d{4}-", cells[0]) else float)
    times = np.full(len(cells), np.nan)
    for at, cell in enumerate(cells):
        try:
            times[at] = parse(cell)
        except ValueError:
            break
    if not np.isfinite(times).all():
        at = int(np.argmin(np.isfinite(times)))
        advice = "write every time like 2026-03-31 14:00:00" + ", or as a number" * (parse is float)
        raise InvalidInputError(f"{path}, line {rows[at][0]}: {column} is {cells[at]!r}; {advice}")
    return times


@lru_cache(maxsize=1024)
def _seconds(text: str) -> float:
    moment = datetime.fromisoformat(re.sub(r" (?=[0-9]:)", " 0", text))  # Spreadsheets write 9:05:00.
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _owners(rows: Rows, column: str, sessions: Indices) -> Indices:
    """Return a number for the user of each click's session: whoever was last known in it."""
    numbers = sessions.tolist()
    users = {
        session: user
        for session, (_, row) in zip(numbers, rows, strict=True)
        if (user := row.get(column, "")).lower() not in _MISSING
    }
    return _numbered([users.get(session, session) for session in numbers])[0]
