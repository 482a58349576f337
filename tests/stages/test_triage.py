import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from flaudit.behaviour import reference
from flaudit.behaviour.probe import Probe
from flaudit.cli.main import app
from flaudit.cli.triage import _summary
from flaudit.datasets import load_dataset
from flaudit.errors import InvalidInputError, UsageError
from flaudit.findings import Findings, read_findings
from flaudit.findings.schema import Sample
from flaudit.roundlog import RoundLog
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Inquiry
from flaudit.stages.similarity import similarity
from flaudit.stages.triage import Triage, scanned_cases, triage


@pytest.fixture
def samples(incident, tmp_path):
    """The trap, an ordinary input, a file with two of those, and a copy of the trap."""
    inputs = load_dataset("digits").test.inputs
    np.save(tmp_path / "plain.npy", inputs[0])
    np.save(tmp_path / "pair.npy", inputs[1:3])
    copy = shutil.copy(incident.trap, tmp_path / f"copy{incident.trap.suffix}")
    return [incident.trap, tmp_path / "plain.npy", tmp_path / "pair.npy", copy]


def test_each_stream_is_that_of_a_single_run(incident, samples, tmp_path):
    inquiry = Inquiry(sample=samples, cache_dir=tmp_path / "together")
    result = triage(incident.log, inquiry)
    for at, (sample, findings) in enumerate(zip(samples[:3], result.outcomes, strict=False)):
        alone = attribute(incident.log, replace(inquiry, sample=sample, cache_dir=tmp_path / str(at)))
        assert findings.lines == alone.lines
    assert result.groups == [(sorted(incident.attackers), [samples[0], samples[3]])]
    assert result.expected_false_accusations == pytest.approx(4 * 0.005)


def test_samples_share_their_reads_of_the_log(incident, samples, tmp_path, monkeypatch):
    def reads_for(sample, cache):
        reads.clear()
        triage(incident.log, Inquiry(sample=sample, cache_dir=tmp_path / cache))
        return len(reads)

    reads, update = [], RoundLog.update
    monkeypatch.setattr(RoundLog, "update", lambda *given: reads.append(given) or update(*given))
    assert reads_for(samples[:3], "three") < 1.5 * reads_for(samples[0], "one")


def test_samples_share_the_reference_data_and_its_controls(incident, samples, tmp_path, monkeypatch):
    digits, loads, gradients = load_dataset("digits").test, [], []
    np.savez(tmp_path / "clean.npz", x=digits.inputs[:60], y=digits.labels[:60])
    inquiry = Inquiry(sample=samples[1], reference=tmp_path / "clean.npz", released=12, cache_dir=tmp_path / "alone")
    load, gradient = reference.load_arrays, Probe.gradient
    monkeypatch.setattr(reference, "MAX_CONTROLS", 3)
    expected = attribute(incident.log, inquiry)
    monkeypatch.setattr(reference, "load_arrays", lambda path: loads.append(path) or load(path))
    monkeypatch.setattr(Probe, "gradient", lambda probe: gradients.append(probe) or gradient(probe))
    result = triage(incident.log, replace(inquiry, sample=[samples[1]] * 3, cache_dir=tmp_path / "together"))
    assert list(result.outcomes) == [expected] * 3
    assert (len(loads), len(gradients)) == (1, 1 + 3)


def test_groups_join_through_a_shared_client(monkeypatch):
    monkeypatch.setattr("flaudit.stages.triage.Findings", SimpleNamespace)
    accused = [["d"], ["a"], [], ["b", "c"], ["a", "b"]]
    paths = [Path(str(at)) for at in range(len(accused))]
    result = Triage(paths, [SimpleNamespace(flagged_clients=clients) for clients in accused], 0.005)
    assert result.groups == [(["a", "b", "c"], [paths[1], paths[3], paths[4]]), (["d"], [paths[0]])]


def test_bad_sample_stops_no_other(incident, tmp_path):
    (tmp_path / "bad.npy").write_text("not an array")
    bad, good = triage(incident.log, Inquiry(sample=[tmp_path / "bad.npy", incident.trap])).outcomes
    assert (type(bad), type(good)) == (InvalidInputError, Findings)
    assert set(good.flagged_clients) == incident.attackers


@pytest.mark.parametrize("count", [0, 257])
def test_number_of_samples_is_limited(incident, count):
    with pytest.raises(UsageError, match="1 to 256 samples"):
        triage(incident.log, Inquiry(sample=[incident.trap] * count))


def test_command_saves_each_stream_and_says_what_to_expect(incident, samples, tmp_path, bash):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/PLAIN.npy").write_text("not an array")
    asked = f"flaudit triage {incident.log} --sample {samples[0]} --sample plain.npy --sample other/PLAIN.npy"
    shown = bash(f"{asked} -o cases", tmp_path)
    assert shown.returncode == 3
    assert "expect up to 0.01 false accusations" in shown.stdout
    assert "Not judged" in shown.stdout
    first, second = map(read_findings, sorted((tmp_path / "cases").iterdir()))
    assert (set(first.flagged_clients), second.flagged_clients) == (incident.attackers, [])
    gated = bash(f"{asked} --json --fail-on-findings", tmp_path)
    assert gated.returncode == 10
    assert [row["verdict"] for row in json.loads(gated.stdout)["samples"]][::2] == ["backdoor", None]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux")
def test_open_files_do_not_grow_with_the_samples(incident, tmp_path, monkeypatch):
    monkeypatch.setattr("flaudit.stages.scanning._AT_ONCE", 2)
    for at, values in enumerate(load_dataset("digits").test.inputs[:6]):
        np.save(tmp_path / f"{at}.npy", values)
    inquiries = [Inquiry(sample=path, released=10, cache_dir=tmp_path / "cache") for path in tmp_path.glob("*.npy")]
    counts = [len(os.listdir("/proc/self/fd")) for case in scanned_cases(incident.log, inquiries) if case.trace.updates]  # noqa: PTH208
    assert len(counts) == 6
    assert counts[-2:] == counts[:2]


def test_command_gives_each_sample_its_own_label(incident, samples, monkeypatch):
    def run(*labels):
        asked = [f"--sample={samples[1]}", f"--sample={samples[1]}", *(f"--label={label}" for label in labels)]
        arguments = ["triage", str(incident.log), *asked, "--released=5", "--json"]
        CliRunner().invoke(app, arguments, catch_exceptions=False)

    printed = []
    monkeypatch.setattr("flaudit.cli.triage.write_lines", printed.extend)
    (sample,) = similarity(incident.log, Inquiry(sample=samples[1], released=5)).of(Sample)
    run(sample.label, 9 - sample.label)
    assert [row["verdict"] is None for row in json.loads(*printed)["samples"]] == [False, True]
    with pytest.raises(UsageError, match="once for each of the 2 samples"):
        run(1, 2, 3)


def test_caution_names_its_samples_unless_it_holds_for_all():
    row = {"verdict": "no-evidence", "clients": [], "rounds": []}
    rows = [
        row | {"sample": "a.png", "cautions": ["Shared.", "Own."]},
        row | {"sample": "b.png", "cautions": ["Shared."]},
    ]
    lines = list(_summary(SimpleNamespace(groups=[], alpha=0.005, expected_false_accusations=0.01), rows))
    assert lines[-2:] == ["Caution: Shared.", "Caution (a.png): Own."]
