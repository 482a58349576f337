import errno
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from flaudit.findings.schema import ClientFinding, Push
from flaudit.methods.influence.calibration import calibration
from flaudit.roundlog import RoundLog
from flaudit.roundlog.stored import Stored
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
        lambda path: path.write_bytes(path.read_bytes()[:10_000]),
        lambda path: path.write_bytes(path.read_bytes()[:-5_000] + b"\xff" * 5_000),
    ],
    ids=["missing", "cut", "overwritten"],
)
def test_scan_is_rebuilt(incident, inquiry, tmp_path, damage):
    measured = similarity(incident.log, inquiry)
    wholes = {scan: scan.read_bytes() for scan in tmp_path.iterdir()}
    expected = attribute(measured, inquiry).lines
    for scan in wholes:
        damage(scan)
        assert attribute(measured, inquiry).lines == expected
        assert {scan: scan.read_bytes() for scan in wholes} == wholes


def test_later_stages_read_no_update_again(incident, inquiry, monkeypatch):
    monkeypatch.setattr("flaudit.stages.scanning._SMALL_VALUES", 100)
    measured = similarity(incident.log, inquiry)
    monkeypatch.setattr(RoundLog, "update", lambda *_: pytest.fail("an update was read twice"))
    assert set(attribute(measured, inquiry).flagged_clients) == incident.attackers


def test_second_question_hashes_no_update_unless_the_log_was_written_to(incident, inquiry, tmp_path, monkeypatch):
    log, hashed, check = Path(shutil.copy(incident.log, tmp_path)), [], Stored.checked
    monkeypatch.setattr(Stored, "checked", lambda stored, values: hashed.append(stored.name) or check(stored, values))

    def updates_hashed_for(task):
        hashed.clear()
        similarity(log, replace(inquiry, task=task))
        return sum("update" in name for name in hashed)

    assert updates_hashed_for(None) == 620
    assert updates_hashed_for("classification") == 0
    log.write_bytes(log.read_bytes())
    assert updates_hashed_for("classification") == 620


def test_large_model_is_not_run_for_each_update_and_gets_the_same_judgement(incident, inquiry, monkeypatch):
    expected = attribute(incident.log, inquiry)
    monkeypatch.setattr("flaudit.stages.scanning._SMALL_VALUES", 100)
    findings = attribute(incident.log, inquiry)
    assert findings.of(ClientFinding) == expected.of(ClientFinding)
    assert findings.of(Push) == [push.model_copy(update={"push": None}) for push in expected.of(Push)]
    assert attribute(incident.log, replace(inquiry, all_pushes=True)).of(Push) == expected.of(Push)
    assert None not in {push.push for push in expected.of(Push)}


def test_scan_is_private(incident, inquiry, tmp_path):
    similarity(incident.log, inquiry)
    assert [path.stat().st_mode & 0o077 for path in tmp_path.iterdir()] == [0, 0]


def test_another_version_of_the_method_does_not_reuse_a_scan(incident, inquiry, tmp_path, monkeypatch):
    similarity(incident.log, inquiry)
    other = calibration().model_copy(update={"version": "other"})
    monkeypatch.setattr("flaudit.stages.scanning.calibration", lambda: other)
    similarity(incident.log, inquiry)
    assert len(list(tmp_path.iterdir())) == 3  # The sizes are shared.


def test_full_disk_is_an_error_before_anything_is_mapped(incident, inquiry, tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", no_room)
    with pytest.raises(OSError, match=r"No space.*--cache-dir"):
        similarity(incident.log, inquiry)
    assert not list(tmp_path.iterdir())
