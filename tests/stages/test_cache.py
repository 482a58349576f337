import errno
import fcntl
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from flaudit.errors import RuleError
from flaudit.findings.schema import ClientFinding, Push
from flaudit.methods.influence.calibration import calibration
from flaudit.roundlog import RoundLog
from flaudit.roundlog.stored import Stored
from flaudit.scan.cache import RowFile
from flaudit.stages.attribution import attribute
from flaudit.stages.casefile import open_case
from flaudit.stages.settings import Inquiry
from flaudit.stages.similarity import similarity


@pytest.fixture
def inquiry(incident, tmp_path):
    return Inquiry(sample=incident.trap, cache_dir=tmp_path)


@pytest.fixture
def short(inquiry, monkeypatch):
    """A question about the first rounds, on a model that passes for large."""
    monkeypatch.setattr("flaudit.scan.scanner._WORTH_MARKS", 0)
    return replace(inquiry, released=5)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:10_000]),
        lambda path: path.write_bytes(path.read_bytes()[:-5_000] + b"\xff" * 5_000),
    ],
    ids=["missing", "cut", "overwritten"],
)
def test_scan_is_rebuilt(incident, short, tmp_path, damage):
    inquiry = replace(short, released=15)
    measured = similarity(incident.log, inquiry)
    wholes = {scan: scan.read_bytes() for scan in tmp_path.iterdir()}
    expected = attribute(measured, inquiry).lines
    for scan in wholes:
        damage(scan)
        assert attribute(measured, inquiry).lines == expected
        assert {scan: scan.read_bytes() for scan in wholes} == wholes


def test_later_stages_read_a_dozen_rounds_once_and_no_update_again(incident, inquiry, monkeypatch):
    monkeypatch.setattr("flaudit.stages.scanning._SMALL_VALUES", 100)
    measured, read, update = similarity(incident.log, inquiry), [], RoundLog.update
    monkeypatch.setattr(RoundLog, "update", lambda log, *place: read.append(place) or update(log, *place))
    for _ in range(2):
        assert set(attribute(measured, inquiry).flagged_clients) == incident.attackers
    assert len(read) == len(set(read))
    assert len({number for number, _ in read}) == 12  # They tell a backdoor from untargeted damage.
    assert {number for number, _ in read} >= set(incident.rounds)


def test_second_question_hashes_no_update_unless_the_log_was_written_to(incident, short, tmp_path, monkeypatch):
    log, hashed, check = Path(shutil.copy(incident.log, tmp_path)), [], Stored.checked
    monkeypatch.setattr(Stored, "checked", lambda stored, values: hashed.append(stored.name) or check(stored, values))

    def updates_hashed_for(task):
        hashed.clear()
        similarity(log, replace(short, task=task))
        return sum("update" in name for name in hashed)

    first = updates_hashed_for(None)
    assert updates_hashed_for("classification") == first - 50
    log.write_bytes(log.read_bytes())
    assert updates_hashed_for("classification") == first


def test_second_question_finds_a_bit_that_flipped_without_a_write(incident, short, tmp_path, monkeypatch):
    monkeypatch.setattr("flaudit.roundlog.hdf5.file_identity", lambda _: "as it was")
    with RoundLog(path := Path(shutil.copy(incident.log, tmp_path))) as log:
        offset = path.read_bytes().index(log.update(3, 4).tobytes())
    similarity(path, short)
    np.memmap(path, mode="r+")[offset] ^= 1
    with pytest.raises(RuleError, match=r"RL-013|round 3 was altered"):
        similarity(path, replace(short, task="classification"))


def test_no_other_run_of_the_question_can_write_during_a_scan(incident, short, tmp_path, monkeypatch):
    def put_if_locked(file, start, rows):
        if "progress" in rows.dtype.names:
            with next(tmp_path.glob(f"{file.name}*")).open() as other, pytest.raises(BlockingIOError):
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            written.append(start)
        put(file, start, rows)

    put, written = RowFile.put, []
    monkeypatch.setattr(RowFile, "put", put_if_locked)
    similarity(incident.log, short)
    assert written


def test_finished_rows_stay_as_they_are_while_another_run_scans(incident, short, tmp_path, monkeypatch):
    def put_and_look(file, start, rows):
        put(file, start, rows)
        same.append(np.array_equal(case.scan.answers["influence"], expected))

    put, same = RowFile.put, []
    with open_case(incident.log, short) as case:
        expected = case.scan.answers["influence"].copy()
        max(tmp_path.iterdir(), key=lambda path: path.stat().st_size).unlink()  # The sizes.
        monkeypatch.setattr(RowFile, "put", put_and_look)
        similarity(incident.log, short)
    assert set(same) == {True}


def test_scan_beyond_the_limit_stays_for_the_next_stage(incident, short, tmp_path, monkeypatch):
    monkeypatch.setattr("flaudit.scan.cache.MAX_BYTES", 1)
    for released in (3, 4, 5):
        measured = similarity(incident.log, replace(short, released=released))
    scans, written, put = {path.stem for path in tmp_path.iterdir()}, set(), RowFile.put
    monkeypatch.setattr(RowFile, "put", lambda file, *rows: written.add(file.name) or put(file, *rows))
    assert attribute(measured, short).verdict
    assert (len(scans), len(written - scans), written & scans) == (3, 1, set())  # The screen's rows alone are new.


def test_large_model_is_not_run_for_each_update_and_gets_the_same_judgement(incident, inquiry, monkeypatch):
    expected = attribute(incident.log, inquiry)
    monkeypatch.setattr("flaudit.stages.scanning._SMALL_VALUES", 100)
    findings = attribute(incident.log, inquiry)
    assert findings.of(ClientFinding) == expected.of(ClientFinding)
    assert findings.of(Push) == [push.model_copy(update={"push": None}) for push in expected.of(Push)]
    assert attribute(incident.log, replace(inquiry, all_pushes=True)).of(Push) == expected.of(Push)
    assert None not in {push.push for push in expected.of(Push)}


def test_scan_is_private(incident, short, tmp_path):
    similarity(incident.log, short)
    assert [path.stat().st_mode & 0o077 for path in tmp_path.iterdir()] == [0, 0]


def test_another_version_of_the_method_does_not_reuse_a_scan(incident, short, tmp_path, monkeypatch):
    similarity(incident.log, short)
    other = calibration().model_copy(update={"version": "other"})
    monkeypatch.setattr("flaudit.stages.scanning.calibration", lambda: other)
    similarity(incident.log, short)
    assert len(list(tmp_path.iterdir())) == 3  # The sizes are shared.


def test_full_disk_is_an_error_before_anything_is_mapped(incident, inquiry, tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", no_room)
    with pytest.raises(OSError, match=r"No space.*--cache-dir"):
        similarity(incident.log, inquiry)
    assert not list(tmp_path.iterdir())
