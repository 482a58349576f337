"""Dates as people write them. A day without a time is a period, so a round on that day is neither before nor after."""

from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple, Self

from flaudit.support.times import parse_time
from flaudit.support.wording import clock_time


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
    moment, has_clock = parse_time(text)
    # Spreadsheets and data frames add midnight to a plain day.
    if not has_clock or (moment.tzinfo is None and moment.time() == time.min):
        return Period.of_day(moment.date(), zone or UTC)
    if moment.tzinfo is None and zone is None:
        raise ValueError(f"{text!r} has no time zone; add its offset, such as +02:00, or set operator.timezone")
    # Kept in the operator's zone, since periods in days end with the local day.
    instant = moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC).astimezone(zone or moment.tzinfo)
    return Period(instant, instant)


def after_weekdays(day: date, count: int) -> date:
    """Return the day that many weekdays later. Public holidays are not known."""
    while count:
        day += timedelta(days=1)
        count -= day.weekday() < 5
    return day
