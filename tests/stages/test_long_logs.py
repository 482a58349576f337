"""Logs too long for their records and findings to be held as objects."""

import tracemalloc

import pytest
from timing.logs import MANY

from flaudit.findings import dump_findings, packing, read_findings
from flaudit.report.investigation import investigate
from flaudit.report.settings import Audit
from flaudit.roundlog import RoundLog, rounds
from flaudit.scan import filling, tasks
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Inquiry


def test_packing_changes_no_output(evidence, tmp_path, monkeypatch):
    def outputs(cache):
        inquiry = Inquiry(sample="trap.pt", cache_dir=tmp_path / cache, threads=3)
        findings = investigate("run.h5", "case", inquiry, audit=Audit(as_of="2026-12-01"), force=True)
        assert read_findings("case/findings.jsonl") == findings
        assert (tmp_path / "case/findings.jsonl").read_bytes() == dump_findings(findings)
        return {path.name: path.read_bytes() for path in (tmp_path / "case").iterdir()}

    expected = outputs("first")
    monkeypatch.setattr(rounds, "_PARSED_BYTES", 1)
    monkeypatch.setattr(packing, "_LINES", 7)
    monkeypatch.setattr(tasks, "_QUEUED", 5)
    monkeypatch.setattr(filling, "_TASKS", 8)
    assert outputs("second") == expected


def test_records_that_left_memory_are_those_that_were_checked(tmp_path, monkeypatch):
    path, _ = MANY._replace(rounds=12).made_in(tmp_path)
    with RoundLog(path) as log:
        expected = dict(log.rounds)
    monkeypatch.setattr(rounds, "_PARSED_BYTES", 5000)
    with RoundLog(path) as log:
        path.write_bytes(b"")
        assert {number: log.rounds[number] for number in reversed(expected)} == expected
        with pytest.raises(KeyError):
            log.rounds[-1]


def test_an_update_takes_less_than_a_kilobyte(tmp_path, monkeypatch):
    def peak(count):
        log, sample = MANY._replace(name=str(count), rounds=count).made_in(tmp_path)
        tracemalloc.start()
        try:
            attribute(log, Inquiry(sample=sample, cache_dir=tmp_path / "cache", threads=1))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(rounds, "_PARSED_BYTES", 1)
    monkeypatch.setattr(packing, "_LINES", 100)
    monkeypatch.setattr(tasks, "_QUEUED", 10)
    monkeypatch.setattr("flaudit.roundlog.hdf5._REMEMBERED", 100)
    _, short, long = map(peak, (10, 80, 280))  # The first run imports.
    assert (long - short) / (200 * MANY.clients) < 1000
