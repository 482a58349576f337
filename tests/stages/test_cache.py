import errno
import os

import pytest

from flaudit.methods.influence.calibration import calibration
from flaudit.roundlog import RoundLog
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Inquiry
from flaudit.stages.similarity import similarity


@pytest.fixture
def inquiry(incident, tmp_path):
    return Inquiry(sample=incident.trap, cache_dir=tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:100_000]),
        lambda path: path.write_bytes(path.read_bytes()[:-50_000] + b"\xff" * 50_000),
    ],
    ids=["missing", "cut", "overwritten"],
)
def test_scan_is_rebuilt(incident, inquiry, tmp_path, damage):
    measured = similarity(incident.log, inquiry)
    expected = attribute(measured, inquiry).lines
    (scan,) = tmp_path.iterdir()
    whole = scan.read_bytes()
    damage(scan)
    assert attribute(measured, inquiry).lines == expected
    assert scan.read_bytes() == whole


def test_later_stages_read_no_update_again(incident, inquiry, monkeypatch):
    measured = similarity(incident.log, inquiry)
    monkeypatch.setattr(RoundLog, "update", lambda *_: pytest.fail("an update was read twice"))
    assert set(attribute(measured, inquiry).flagged_clients) == incident.attackers


def test_scan_is_private(incident, inquiry, tmp_path):
    similarity(incident.log, inquiry)
    assert [path.stat().st_mode & 0o077 for path in tmp_path.iterdir()] == [0]


def test_another_version_of_the_method_does_not_reuse_a_scan(incident, inquiry, tmp_path, monkeypatch):
    similarity(incident.log, inquiry)
    other = calibration().model_copy(update={"version": "other"})
    monkeypatch.setattr("flaudit.stages.casefile.calibration", lambda: other)
    similarity(incident.log, inquiry)
    assert len(list(tmp_path.iterdir())) == 2


def test_full_disk_is_an_error_before_anything_is_mapped(incident, inquiry, tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", no_room)
    with pytest.raises(OSError, match=r"No space.*--cache-dir"):
        similarity(incident.log, inquiry)
    assert not list(tmp_path.iterdir())
