"""Numbers and other people's text, put into words that a person reads."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import groupby


def printable(text: str) -> str:
    """Return the text with control and formatting characters spelled out."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode() for character in text
    )


def spans(numbers: Iterable[int], limit: int | None = None) -> str:
    """Return round numbers with runs joined: 40, 44-46. Runs past the limit are only counted."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])]
    shown = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:limit])
    return shown + _rest(0 if limit is None else sum(map(len, runs[limit:])))


def listed(items: Sequence[str], limit: int) -> str:
    """Return the first items, and a count of the others."""
    return ", ".join(items[:limit]) + _rest(len(items[limit:]))


def counted(count: int, noun: str) -> str:
    """Return "1 round" or "1,200 rounds"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def clock_time(time: datetime) -> str:
    """Return a time in UTC, to the minute."""
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def _rest(count: int) -> str:
    return f" and {count:,} more" if count else ""
