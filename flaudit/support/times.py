"""Dates and times as people, spreadsheets and scripts write them."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple

from dateutil import parser

_EXAMPLE = "it must be written like 2026-03-31 or 2026-03-31T14:00:00+02:00"
_YEARS = range(1900, 3000)
_UNIX = re.compile(r"([0-9]{10})((?:[0-9]{3}){0,3})(?:[.,]([0-9]+))?")  # In seconds, or down to nanoseconds.


class Written(NamedTuple):
    """What a text says: a moment, with a zone only if it names one, and whether it gives the time of day."""

    moment: datetime
    has_clock: bool


def parse_time(text: str) -> Written:
    """Read a date, with or without a time of day.

    Raises:
        ValueError: The text is no date, or could be either of two.
    """
    # The parser fills what is missing from a default, so two defaults show what was really written.
    early, late = _parse(text, datetime(2001, 1, 1, 0)), _parse(text, datetime(2002, 3, 3, 1))
    if early.date() != late.date() or early.year not in _YEARS or str(early.year) not in text:
        raise ValueError(f"{text!r} is not a whole date with a four-digit year; {_EXAMPLE}")
    if not text.startswith(str(early.year)) and _parse(text, early, is_day_first=True).date() != early.date():
        raise ValueError(f"{text!r} could have the day or the month first; {_EXAMPLE}")
    return Written(early, early.hour == late.hour)


@lru_cache(maxsize=4096)
def parse_instant(text: str) -> datetime:
    """Read a time that a machine logged: Unix time, or a date that is in UTC unless it names a zone.

    Raises:
        ValueError: As `parse_time` does.
    """
    if unix := _UNIX.fullmatch(text):
        return datetime.fromtimestamp(float(f"{unix[1]}.{unix[2]}{unix[3] or 0}"), UTC)
    moment = None
    with suppress(ValueError):  # A hundred times quicker, which counts in a table of a million rows.
        moment = datetime.fromisoformat(text)
    moment = moment or parse_time(text).moment
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def _parse(text: str, default: datetime, *, is_day_first: bool = False) -> datetime:
    plain = re.sub(r"(?:UTC|GMT)\s*(?=[+-])", "", text)  # The parser would read UTC+2 as POSIX does: as -02:00.
    try:
        return parser.parse(plain, default=default, dayfirst=is_day_first, tzinfos=_offset_only)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a date, or its time zone is not an offset; {_EXAMPLE}") from error


def _offset_only(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError("names such as IST and CST each stand for several zones")
    return offset
