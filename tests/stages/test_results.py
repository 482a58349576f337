from pathlib import Path

import numpy as np
import pytest

from flaudit.datasets import load_dataset
from flaudit.errors import InvalidInputError, UsageError
from flaudit.findings import dump_findings
from flaudit.findings.schema import ClientFinding, Repair, Step
from flaudit.model.arrayfiles import load_arrays
from flaudit.report.investigation import investigate
from flaudit.roundlog import RoundLog
from flaudit.stages.attribution import attribute
from flaudit.stages.repair import repair
from flaudit.stages.settings import Attribution, Inquiry, Judgement, Remedy


@pytest.fixture(scope="module")
def traced(incident):
    return attribute(incident.log, Inquiry(sample=incident.trap))


def test_subtract_runs_the_papers_three_steps(incident, tmp_path):
    findings = repair(incident.log, tmp_path / "m.pt", Inquiry(sample=incident.trap), remedy=Remedy(method="subtract"))
    methods = [findings.step(name).params["method"] for name in ("detect-rounds", "attribute", "repair")]
    assert methods == ["ensemble", "co-occurrence", "subtract"]
    assert set(findings.flagged_rounds) & set(incident.rounds)


def test_co_occurrence_finds_the_attackers_in_the_true_rounds(traced, incident):
    findings = attribute(traced, attribution=Attribution(method="co-occurrence", min_appearances=5))
    assert set(findings.flagged_clients) == incident.attackers


def test_flforensics_judges_every_client(traced):
    findings = attribute(traced, attribution=Attribution(method="flforensics"))
    assert "FLForensics" in findings.verdict.reason
    assert {one.client for one in findings.of(ClientFinding)} == {one.client for one in traced.of(ClientFinding)}


@pytest.mark.parametrize(("first_round", "status"), [(40, "unverified"), (60, "failed"), (1, "failed")])
def test_model_is_written_only_if_the_repair_passes(traced, tmp_path, first_round, status):
    """A rollback to round 59 keeps the backdoor, and one to round 0 loses everything else."""
    findings = repair(
        traced, tmp_path / "m.pt", judgement=Judgement(rounds=[first_round]), remedy=Remedy(method="rollback")
    )
    assert findings.of(Repair)[0].status == status
    assert (tmp_path / "m.pt").exists() == (status == "unverified")


@pytest.mark.parametrize("method", ["default", "distil"])
def test_reference_data_verifies_a_repair(traced, tmp_path, method):
    test = load_dataset("digits").test
    np.savez(tmp_path / "clean.npz", x=test.inputs, y=test.labels)
    findings = repair(
        traced, tmp_path / "m.pt", Inquiry(reference=tmp_path / "clean.npz"), remedy=Remedy(method=method)
    )
    assert findings.of(Repair)[0].status == "verified"


@pytest.mark.parametrize("name", ["fixed.pt", "fixed.safetensors"])
def test_repaired_model_keeps_its_names_shapes_and_types(traced, incident, tmp_path, name):
    repair(traced, tmp_path / name)
    with RoundLog(incident.log) as log:
        expected = {one.name: (one.shape, one.dtype) for one in log.run.tensors}
    assert {key: (one.shape, one.dtype.name) for key, one in load_arrays(tmp_path / name).items()} == expected


def test_repair_never_replaces_the_sample(evidence, incident):
    with pytest.raises(UsageError, match="input"):
        repair("run.h5", "trap.pt", Inquiry(sample="trap.pt"), force=True)
    assert Path("trap.pt").read_bytes() == incident.trap.read_bytes()


def test_investigation_never_replaces_its_stream(traced, tmp_path):
    (tmp_path / "findings.jsonl").write_bytes(dump_findings(traced))
    with pytest.raises(UsageError, match="input"):
        investigate(tmp_path / "findings.jsonl", tmp_path, force=True)


def test_forced_investigation_leaves_no_earlier_model_and_keeps_other_files(traced, clean, tmp_path):
    (tmp_path / "notes.txt").touch()
    investigate(traced, tmp_path)
    assert (tmp_path / "repaired.safetensors").exists()
    with pytest.raises(UsageError, match="--force"):
        investigate(clean.log, tmp_path, Inquiry(sample=clean.trap))
    investigate(clean.log, tmp_path, Inquiry(sample=clean.trap), force=True)
    assert not (tmp_path / "repaired.safetensors").exists()
    assert (tmp_path / "notes.txt").exists()


def test_failure_during_the_repair_leaves_no_folder(evidence):
    findings = attribute("run.h5", Inquiry(sample="trap.pt"))
    Path("trap.pt").write_bytes(b"other")
    with pytest.raises(InvalidInputError, match="altered"):
        investigate(findings, "case")
    assert not Path("case").exists()


def test_investigation_with_an_override_runs_each_stage_once(incident, tmp_path):
    findings = investigate(
        incident.log, tmp_path / "case", Inquiry(sample=incident.trap), Judgement(rounds=incident.rounds)
    )
    steps = [record.command for record in findings.ever(Step)]
    assert steps == ["similarity", "detect-rounds", "attribute", "repair"]
