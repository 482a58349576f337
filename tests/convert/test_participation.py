from datetime import UTC, datetime

import pytest

from flaudit.convert.participation import Row, read_participation
from flaudit.errors import InvalidInputError


@pytest.fixture
def read(tmp_path):
    def saved_and_read(text, encoding="utf-8"):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return read_participation(tmp_path / "table.csv")

    return saved_and_read


@pytest.mark.parametrize(
    "text",
    [
        "round,client,weight\n1,007,1200.5\n",
        "\ufeffRound;Client;Weight\r\n1;007;1.200,5\r\n;;\r\n",
        'Weights of the run\n\nclient, weight, round, note\n007, "1,200.5", 1.0, late\n',
        "round\tclient\tweight\n1\t007\t1.2005e3",
    ],
)
def test_table_is_read_as_spreadsheets_save_it(read, text):
    assert read(text) == {1: {"007": Row(1200.5, None)}}


def test_reported_losses_are_kept(read):
    table = read("round;client;weight;Loss;Inference loss;Accuracy\n1;a;1;0,25;1.5;50%\n1;b;1;;;")
    assert [row.metrics for row in table[1].values()] == [{"loss": 0.25, "inference_loss": 1.5, "accuracy": 0.5}, None]


@pytest.mark.parametrize("time", ["2026-03-01T14:00:00Z", "2026-03-01 14:00", "2026-03-01T15:00:00+01:00"])
def test_time_without_a_zone_is_utc(read, time):
    assert read(f"round,client,weight,time\n1,a,1,{time}")[1]["a"].time == datetime(2026, 3, 1, 14, tzinfo=UTC)


@pytest.mark.parametrize(
    ("columns", "cells"),
    [("Timestamp", "1772373600"), ("time,timestamp", "12.5,2026-03-01T14:00Z"), ("date,time", "2026-03-01,14:00")],
)
def test_time_column_goes_by_other_names(read, columns, cells):
    assert read(f"round,client,weight,{columns}\n1,a,1,{cells}")[1]["a"].time == datetime(2026, 3, 1, 14, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("round,client\n1,a", "needs a header"),
        ("round,client,weight,loss\n1,a,1,high", "the loss 'high'"),
        ("round,client,weight\n", "no rows"),
        ("round;client;weight\n1;a;1.200", "ambiguous"),
        ("round,client,weight\n1,a,1,5", "line 2: there are more cells"),
        ("round,client,weight\n1,a,1\n1,a,2", "line 3: .* twice"),
        ("round,client,weight\n1.5,a,1", "whole number"),
        ("round,client,weight\n1,a,", "finite number"),
        ("round,client,weight,time\n1,a,1,01/02/2026", "must be written like"),
    ],
)
def test_doubtful_table_is_refused(read, text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read(text)


def test_other_encoding_is_refused(read):
    with pytest.raises(InvalidInputError, match="UTF-8"):
        read("round,client,weight\n1,Zürich,1", "cp1252")
