"""Dates as people write them. A day without a time is a period, so a round on that day is neither before nor after."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple, Self

from dateutil import parser

from flaudit.support.wording import clock_time

_EXAMPLE = "write it like 2026-03-31 or 2026-03-31T14:00:00+02:00"
_YEARS = range(1900, 3000)


class Period(NamedTuple):
    """The first and the last instant that a written date can mean."""

    start: datetime
    end: datetime

    @classmethod
    def of_day(cls, day: date, zone: tzinfo | None = UTC) -> Self:
        """Return a whole day."""
        return cls(datetime.combine(day, time.min, zone), datetime.combine(day, time.max, zone))

    def __str__(self) -> str:
        return clock_time(self.start.astimezone(UTC)) if self.start == self.end else self.start.date().isoformat()


@lru_cache(maxsize=4096)
def parse_period(text: str, zone: tzinfo | None) -> Period:
    """Return a day, in `zone` or else in UTC, or an instant.

    Raises:
        ValueError: The text is no date, or could be either of two.
    """
    # The parser fills what is missing from a default, so two defaults show what was really written.
    early, late = _parse(text, datetime(2001, 1, 1, 0), False), _parse(text, datetime(2002, 3, 3, 1), False)
    if early.date() != late.date() or early.year not in _YEARS or str(early.year) not in text:
        raise ValueError(f"{text!r} is not a whole date with a four-digit year; {_EXAMPLE}")
    if not text.startswith(str(early.year)) and _parse(text, early, True).date() != early.date():
        raise ValueError(f"{text!r} could have the day or the month first; {_EXAMPLE}")
    # Spreadsheets and data frames add midnight to a plain day.
    if early.hour != late.hour or (early.tzinfo is None and early.time() == time.min):
        return Period.of_day(early.date(), zone or UTC)
    if early.tzinfo is None and zone is None:
        raise ValueError(f"{text!r} has no time zone; add its offset, such as +02:00, or set operator.timezone")
    # Kept in the operator's zone, since periods in days end with the local day.
    instant = early.replace(tzinfo=early.tzinfo or zone).astimezone(UTC).astimezone(zone or early.tzinfo)
    return Period(instant, instant)


def after_weekdays(day: date, count: int) -> date:
    """Return the day that many weekdays later. Public holidays are not known."""
    while count:
        day += timedelta(days=1)
        count -= day.weekday() < 5
    return day


def _parse(text: str, default: datetime, is_day_first: bool) -> datetime:
    plain = re.sub(r"(?:UTC|GMT)\s*(?=[+-])", "", text)  # The parser would read UTC+2 as POSIX does: as -02:00.
    try:
        return parser.parse(plain, default=default, dayfirst=is_day_first, tzinfos=_offset_only)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{text!r} is not a date, or its time zone is not an offset; {_EXAMPLE}") from error


def _offset_only(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError("names such as IST and CST each stand for several zones")
    return offset
