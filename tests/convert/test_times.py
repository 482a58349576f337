from datetime import UTC, datetime

import pytest

from flaudit.support.times import parse_instant, parse_time


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-31T09:05:00Z",
        "2026-03-31 9:05:00",
        "2026-03-31 11:05 UTC+2",
        "31.03.2026 09:05",
        "3/31/2026 9:05 AM",
        "Tue Mar 31 09:05:00 2026",
        "1774947900",
        "1774947900.0",
        "1774947900000",
        "1774947900000000000",
    ],
)
def test_every_spelling_gives_one_instant(text):
    assert parse_instant(text) == datetime(2026, 3, 31, 9, 5, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("01/02/2026", "day or the month first"),
        ("March 2026", "whole date"),
        ("12.5", "whole date"),
        ("2026-03-31 09:05 IST", "not an offset"),
    ],
)
def test_doubtful_time_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_instant(text)


def test_day_is_told_from_its_midnight():
    assert [parse_time(text).has_clock for text in ("2026-03-31", "2026-03-31 00:00")] == [False, True]
