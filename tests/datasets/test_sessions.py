import gzip
from datetime import datetime, timedelta

import numpy as np
import pytest

from flaudit.datasets import load_dataset
from flaudit.errors import InvalidInputError, UsageError

SESSIONS = [["a", "b", "c"], ["b", "a"], ["c", "c", "a", "b"], ["a", "c"]] * 5


def prepared(folder, train, test):
    folder.mkdir(exist_ok=True)
    (folder / "train_sessions.txt.gz").write_bytes(gzip.compress(train.encode()))
    (folder / "test_sessions.txt").write_text(test)
    return folder


def pairs(dataset, part):
    """Return the examples by the items' own names."""
    inputs, labels = getattr(dataset, part)
    names = dataset.class_names
    return [
        ("".join(names[token - 1] for token in row if token), names[y]) for row, y in zip(inputs, labels, strict=True)
    ]


def table(path, header="session,item,time", time=str, sessions=SESSIONS, separator=",", end="\n"):
    rows = [
        f"s{at},{item},{time(100 * at + step)}" for at, items in enumerate(sessions) for step, item in enumerate(items)
    ]
    path.write_text(end.join([header, *rows[::-1]]).replace(",", separator), newline="")
    return str(path)


@pytest.mark.parametrize("subfolder", ["", "diginetica"])
def test_prepared_files_give_every_prefix_and_lose_unseen_items(tmp_path, subfolder):
    prepared(tmp_path / subfolder, "1 2 3\r\n\r\n3 1\r\n", "2 9 1\n9 3\n")
    dataset = load_dataset("Diginetica", tmp_path)
    assert pairs(dataset, "train") == [("1", "2"), ("12", "3"), ("3", "1")]
    assert pairs(dataset, "test") == [("2", "1")]
    assert dataset.train.inputs[1].tolist() == [0] * 8 + [1, 2]
    assert dataset.owners.tolist() == [0, 0, 1]


def test_input_is_the_last_ten_clicks(tmp_path):
    dataset = load_dataset("diginetica", prepared(tmp_path, " ".join(map(str, range(1, 14))), "1 2"))
    assert dataset.train.inputs[-1].tolist() == list(range(3, 13))


def test_cut_keeps_the_most_clicked_items(tmp_path):
    dataset = load_dataset("diginetica", prepared(tmp_path, "1 2 3\n3 1 3\n2 4", "3 2 1"), items=2)
    assert pairs(dataset, "train") == [("1", "3"), ("3", "1"), ("31", "3")]
    assert pairs(dataset, "test") == [("3", "1")]


def test_validation_split_never_sees_the_test_sessions(tmp_path):
    dataset = load_dataset("diginetica", prepared(tmp_path, "1 2\n" * 9 + "2 1", "1 1"), validation=True)
    assert (pairs(dataset, "train"), pairs(dataset, "test")) == ([("1", "2")] * 9, [("2", "1")])


def test_raw_diginetica_gets_the_standard_preprocessing(tmp_path):
    days = {
        "2016-05-01": [[7, 8], [8, 6, 7], [7, 8, 7], [6], [6], [6], [6]],  # Item 6 is rare without one-click sessions.
        "2016-05-03": [[8, 7]],  # The cut-off day is in neither part.
        "2016-05-10": [[8, 9, 8], [9, 9, 9, 9]],
    }
    sessions = [(day, items) for day, visits in days.items() for items in visits]
    rows = [
        f"{at};NA;{item};{10**step};{day}"
        for at, (day, items) in enumerate(sessions)
        for step, item in reversed(list(enumerate(items)))
    ]
    (tmp_path / "train-item-views.csv").write_text("\n".join(["session_id;user_id;item_id;timeframe;eventdate", *rows]))
    dataset = load_dataset("diginetica", tmp_path)
    assert pairs(dataset, "train") == [("7", "8"), ("8", "7"), ("7", "8"), ("78", "7")]
    assert pairs(dataset, "test") == [("8", "8")]
    assert dataset.owners.tolist() == [0, 1, 2, 2]


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"header": "Clicks in May\n\nSession ID,Item ID,Timestamp", "separator": ";", "end": "\r\n"},
        {"time": lambda seconds: datetime(2026, 1, 1) + timedelta(seconds=seconds), "separator": "\t"},
        {"time": lambda seconds: f"31 March 2026 9:{seconds // 60:02}:{seconds % 60:02}"},
        {"time": lambda seconds: seconds / 1000},
    ],
)
def test_click_table_is_ordered_by_time_however_it_was_saved(tmp_path, style):
    dataset = load_dataset(table(tmp_path / "clicks.csv", **style))
    assert pairs(dataset, "train")[:3] == [("a", "b"), ("ab", "c"), ("b", "a")]
    assert pairs(dataset, "test") == [("c", "c"), ("cc", "a"), ("cca", "b"), ("a", "c")]


@pytest.mark.parametrize("word", ["timestamp", "session_id", "user", "eventdate"])
def test_an_item_may_be_named_like_a_column(tmp_path, word):
    named = [[word if item == "a" else item for item in session] for session in SESSIONS]
    assert word in load_dataset(table(tmp_path / "clicks.csv", sessions=named)).class_names


def test_other_columns_may_hold_the_names_of_columns(tmp_path):
    rows = [f"{at},{item},{at},timestamp,item_id,session_id" for at in range(10) for item in "ab"]
    (tmp_path / "clicks.csv").write_text("\n".join(["session,item,time,sorted by,key,group", *rows]))
    assert pairs(load_dataset(str(tmp_path / "clicks.csv")), "test") == [("a", "b")]


def test_sessions_of_one_user_have_one_owner(tmp_path):
    users = ["ann", "", "ann", "NA", "1"] * 2
    rows = [f"{at},{item},{at},{user}" for at, user in enumerate(users) for item in "ab"]
    (tmp_path / "clicks.csv").write_text("\n".join(["session,item,time,user", *rows]))
    assert load_dataset(str(tmp_path / "clicks.csv")).owners.tolist() == [0, 1, 0, 2, 3, 0, 4, 0, 5]


@pytest.mark.parametrize(
    ("style", "cause"),
    [
        ({"header": "session,product,time"}, "column named item_id"),
        ({"time": lambda _: "01/02/2026"}, "line 2: the time '01/02/2026' could have the day or the month first"),
        ({"time": lambda seconds: seconds or np.inf}, "the time 'inf' is not a number"),
        ({"sessions": [["a", ""]]}, "line 2: item is missing"),
        ({"sessions": [["NA", "a"]]}, "line 3: item is missing"),
        ({"sessions": SESSIONS[:2]}, "too few clicks"),
    ],
)
def test_bad_table_names_its_fault(tmp_path, style, cause):
    with pytest.raises(InvalidInputError, match=cause):
        load_dataset(table(tmp_path / "clicks.csv", **style))


def test_bad_folder_names_its_fault(tmp_path):
    with pytest.raises(UsageError, match="--data-dir"):
        load_dataset("diginetica")
    with pytest.raises(FileNotFoundError, match="train_sessions"):
        load_dataset("diginetica", tmp_path)
    with pytest.raises(InvalidInputError, match="line 2"):
        load_dataset("diginetica", prepared(tmp_path, "1 2\n1,2", "1 2"))


def test_ids_that_a_spreadsheet_rounded_are_refused(tmp_path):
    (path := tmp_path / "clicks.csv").write_text("session,item,time\n1,4.00638E+12,2026-03-31 9:05:00\n")
    with pytest.raises(InvalidInputError, match=r"line 2: item is .* lost its last digits"):
        load_dataset(str(path))
