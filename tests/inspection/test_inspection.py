import shutil
from datetime import UTC, datetime
from pathlib import Path

import h5py
import pytest

from flaudit.errors import RuleError
from flaudit.inspection.summary import info
from flaudit.inspection.validation import validate
from flaudit.roundlog import RoundLog

VALID = Path(__file__).parents[2] / "spec/conformance/valid"


def test_summary_counts_everyone_sampled_and_every_stored_update():
    summary = info(VALID / "fedavg.h5")
    assert (summary.clients, summary.updates, summary.parameters, summary.checkpoints) == (5, 7, 8, 3)
    assert summary.array_bytes == 4 * (10 * 8 + 3 + 2)
    assert "who sent it" in summary.can_answer


def test_summary_says_what_is_missing():
    assert info(VALID / "gaps.h5").gaps == [(12, 19)]
    assert "between which checkpoints a backdoor came" in info(VALID / "gaps.h5").can_answer
    assert "who sent it" not in info(VALID / "aggregates-only.h5").can_answer
    assert not info(VALID / "uncommitted-round").sealed


def test_digest_kept_elsewhere_exposes_a_rewritten_log():
    kept = info(VALID / "median.h5").digest
    assert validate(VALID / "median.h5", expect=kept.removeprefix("sha256:").upper()).digest == kept
    with pytest.raises(RuleError, match="RL-009"):
        validate(VALID / "momentum.h5", expect=kept)


def test_what_version_1_0_let_through_is_reported_and_not_used():
    assert validate(VALID / "lenient.h5").cautions == [
        "there are 3 class names for 2 logits, so the names are not used",
        "round 0 is the initial model, so the clients that it lists are not counted",
    ]
    with RoundLog(VALID / "lenient.h5") as lenient, RoundLog(VALID / "fedavg.h5") as sound:
        assert (lenient.clients(), lenient.run.names_for(2)) == (sound.clients(), ())
        assert sound.run.names_for(2) == ("benign", "malignant")


def test_leap_second_is_read_and_times_that_contradict_each_other_are_not_used():
    assert validate(VALID / "odd-times.h5").cautions == [
        "round 1 and 1 more: its time is out of order, and is not used"
    ]
    with RoundLog(VALID / "odd-times.h5") as log:
        assert log.rounds[1].time == datetime(2016, 12, 31, 23, 59, 59, 500_000, UTC)
        assert log.times() == {0: datetime(2015, 1, 1, tzinfo=UTC)}


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_log_that_is_open_elsewhere_is_sound(tmp_path, mode):
    path = shutil.copy(VALID / "median.h5", tmp_path)
    with h5py.File(path, mode):
        assert len(validate(path).residuals) == 2
    with RoundLog(path), h5py.File(path, mode) as file:
        assert "run.json" in file
