"""Jobs that are stopped, or given few CPUs, no GPU, or a file system that allows only reading."""

import fcntl
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from threadpoolctl import threadpool_info

from flaudit.convert.run import convert
from flaudit.convert.settings import Conversion
from flaudit.errors import RuleError, UsageError
from flaudit.inspection.validation import validate
from flaudit.model.workers import worker_pool
from flaudit.roundlog import RoundLog, ahead
from flaudit.scan import rows as scan
from flaudit.scan.cache import RowFile
from flaudit.scan.scanner import Scanner
from flaudit.stages.attribution import attribute
from flaudit.stages.casefile import open_case
from flaudit.stages.settings import Inquiry
from flaudit.support.cpus import usable_cpus

on_linux = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")


@pytest.fixture
def inquiry(incident, tmp_path):
    return Inquiry(sample=incident.trap, cache_dir=tmp_path / "cache")


def afresh(inquiry, **changes):
    return replace(inquiry, cache_dir=inquiry.cache_dir / "other", **changes)


@pytest.mark.parametrize("writes", [8, 70], ids=["in the survey", "after it"])
def test_stopped_job_resumes_from_its_finished_rounds(incident, inquiry, monkeypatch, writes):
    monkeypatch.setattr(scan, "_SURVEY_ROWS", 100)
    expected, put, written = attribute(incident.log, afresh(inquiry)).lines, RowFile.put, []

    def put_until_stopped(file, start, rows):
        if len(written) == writes:
            raise KeyboardInterrupt
        written.append(start if "progress" in rows.dtype.names else None)
        put(file, start, rows)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RowFile, "put", put_until_stopped)
        attribute(incident.log, inquiry)
    scan_stretch, scanned = Scanner._add_outputs, []
    monkeypatch.setattr(Scanner, "_add_outputs", lambda *given: scanned.append(given[2].row) or scan_stretch(*given))
    assert attribute(incident.log, inquiry).lines == expected
    assert scanned
    assert set(scanned).isdisjoint(written)


def test_findings_depend_neither_on_threads_nor_on_batches(incident, inquiry, monkeypatch):
    expected = attribute(incident.log, afresh(inquiry, threads=1)).lines
    monkeypatch.setattr(ahead, "_WORTHWHILE", 0)
    monkeypatch.setattr(scan, "_PART_ROWS", 4)
    monkeypatch.setattr("flaudit.scan.filling._TASKS", 10)
    assert attribute(incident.log, replace(inquiry, threads=4)).lines == expected


def test_hashing_ahead_lets_no_altered_update_pass(incident, inquiry, tmp_path, monkeypatch):
    monkeypatch.setattr(ahead, "_WORTHWHILE", 0)
    with RoundLog(incident.log) as log:
        update = log.update(1, 0).tobytes()
    altered = tmp_path / "altered.h5"
    altered.write_bytes(incident.log.read_bytes().replace(update, bytes(len(update))))
    for command in (
        lambda: attribute(altered, replace(inquiry, threads=3)),
        lambda: validate(altered),
        lambda: convert(altered, tmp_path / "copy", Conversion()),
    ):
        with pytest.raises(RuleError, match="RL-013"):
            command()


def test_torch_and_numpy_keep_to_the_jobs_cpus(incident, inquiry, monkeypatch):
    def counts():
        return [
            torch.get_num_threads(),
            *(one["num_threads"] for one in threadpool_info() if one["user_api"] == "blas"),
        ]

    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
        with open_case(incident.log, inquiry) as case:
            assert case.probe
            assert set(counts()) == {1}
        with worker_pool(2) as pool:
            assert set(pool.submit(counts).result()) == {1}
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


@on_linux
def test_cpus_follow_the_affinity_mask():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert usable_cpus() == 1
    finally:
        os.sched_setaffinity(0, before)


@pytest.mark.parametrize(("granted", "expected"), [("4", 4), ("64", 16), ("", 16), ("many", 16)])
def test_cpus_follow_slurm(monkeypatch, granted, expected):
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", granted)
    assert usable_cpus() == expected


@on_linux
def test_sealed_log_needs_no_lock_and_no_right_to_write(incident, inquiry, tmp_path, monkeypatch):
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    (tmp_path / "evidence").mkdir()
    path = Path(shutil.copy(incident.log, tmp_path / "evidence"))
    with path.open("rb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # Any attempt at a lock now fails, as where there are none.
        with open_case(path, inquiry) as case:
            assert case.trace.updates
            opened = [int(one.name) for one in Path("/proc/self/fd").iterdir() if one.resolve() == path.resolve()]
            assert len(opened) > 1
            assert {fcntl.fcntl(one, fcntl.F_GETFL) & os.O_ACCMODE for one in opened} == {os.O_RDONLY}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("device", "cause"), [("cuda:99", "is not available: .*(CUDA|GPUs)"), ("gpu", "must be cpu")])
def test_unusable_device_is_a_usage_error(incident, inquiry, device, cause):
    with pytest.raises(UsageError, match=cause):
        attribute(incident.log, replace(inquiry, device=device))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_gives_the_same_findings(incident, inquiry):
    expected, found = (attribute(incident.log, one) for one in (afresh(inquiry), replace(inquiry, device="cuda")))
    assert (found.flagged_clients, found.flagged_rounds) == (expected.flagged_clients, expected.flagged_rounds)
