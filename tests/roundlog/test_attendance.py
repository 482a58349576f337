from types import SimpleNamespace

from flaudit.roundlog.attendance import attendance_of
from flaudit.roundlog.schema import Array, Participant, Round

UPDATE = Array(dtype="float32", shape=(1,), sha256="0" * 64)
LISTED = {
    0: None,
    1: [Participant(client="b", status="no-reply"), Participant(client="a", update=UPDATE)],
    2: [],
    3: [Participant(client="a"), Participant(client="b", status="rejected", update=UPDATE), Participant(client="a")],
}
LOG = SimpleNamespace(rounds={at: Round(round=at, previous="0" * 64, participants=LISTED[at]) for at in LISTED})


def test_each_round_counts_once_at_each_level():
    found = attendance_of(LOG)
    assert list(found.sampled.items()) == [("b", [1, 3]), ("a", [1, 3])]
    assert found.sent == {"a": [1, 3], "b": [3]}
    assert found.aggregated == {"a": [1, 3]}
    assert found.stored == {"a": [1], "b": [3]}
    assert found.rounds == [1, 3]


def test_later_rounds_can_be_left_out():
    assert attendance_of(LOG, until=1).sent == {"a": [1]}
    assert attendance_of(LOG, until=0).sampled == {}
