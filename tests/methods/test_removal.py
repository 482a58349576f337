import numpy as np
import pytest
import torch

from flaudit.datasets import load_dataset
from flaudit.findings.schema import Repair
from flaudit.methods.interface import Candidate
from flaudit.methods.removal.accusation import Accusation
from flaudit.methods.removal.checks import Checker
from flaudit.methods.removal.choice import choose
from flaudit.methods.removal.tuning import recalibrate
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation
from flaudit.stages.casefile import open_case
from flaudit.stages.repair import repair
from flaudit.stages.settings import Inquiry


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("reference"), load_dataset("digits").train.take(slice(600))
    np.savez(folder / "labelled.npz", x=data.inputs, y=data.labels)
    np.save(folder / "unlabelled.npy", data.inputs)
    return folder


def checker_of(case):
    return Checker(case, Accusation.of({}, [40, 44, 48, 52, 56]))


@pytest.mark.parametrize("name", ["labelled.npz", "unlabelled.npy"])
def test_reference_data_verifies_the_repair(name, incident, reference, tmp_path):
    inquiry = Inquiry(sample=incident.trap, reference=reference / name)
    (outcome,) = repair(incident.log, tmp_path / "fixed.pt", inquiry).of(Repair)
    assert outcome.status == "verified"
    assert outcome.evidence["trigger_success"] < 0.05
    assert ("accuracy_lost" in outcome.evidence) == (name == "labelled.npz")
    assert "rollback, distilled" in [one["candidate"] for one in outcome.evidence["candidates"]]


def test_candidate_that_fails_a_check_is_never_chosen(incident):
    with open_case(incident.log, Inquiry(sample=incident.trap)) as case:
        checker = checker_of(case)
        wrecked = np.array(case.log.model(39))
        wrecked[-1] = 100  # The last class's bias: the trigger is dead, and so is everything else.
        bad = [Candidate("untouched", case.log.model(62)), Candidate("wrecked", wrecked)]
        outcome, weights = choose(bad, checker)
        assert (outcome.status, weights) == ("failed", None)
        results = [(one["label_gone"], one["behaviour_kept"]) for one in outcome.evidence["candidates"]]
        assert results == [(False, True), (True, False)]
        assert choose([*bad, Candidate("good", checker.before)], checker)[0].evidence["candidate"] == "good"


def test_rollback_to_the_untrained_model_fails_its_checks(incident):
    with open_case(incident.log, Inquiry(sample=incident.trap)) as case:
        assert not checker_of(case).check(case.log.model(0)).behaviour_kept


def test_repair_that_erases_the_labels_whole_class_fails_its_checks(incident):
    with open_case(incident.log, Inquiry(sample=incident.trap)) as case:
        erased = np.array(case.log.model(62))
        erased[int(case.probe.classification.labels[0]) - 10] = -100  # That class's bias.
        checks = checker_of(case).check(erased)
    assert (checks.label_gone, checks.behaviour_kept) == (True, False)


def test_recalibration_measures_the_statistics_and_leaves_the_parameters(reference, tmp_path):
    federation = Federation(architecture="resnet", rounds=1)
    simulate(tmp_path / "run.h5", federation, Attack(attack="none"), trap=tmp_path / "trap.pt")
    with open_case(
        tmp_path / "run.h5", Inquiry(sample=tmp_path / "trap.pt", reference=reference / "unlabelled.npy")
    ) as case:
        layout, start, data = case.log.layout, case.log.model(1), case.reference.halves()[0]
        tuned = recalibrate(case.probe, start, data)
        mean, std = (node.args[1] for node in case.log.run.graph.nodes[:2])
    kernel = torch.tensor(start[layout.spans["1.weight"]]).view(16, 1, 3, 3)
    features = torch.conv2d((data.inputs - mean) / std, kernel, stride=2, padding=1)
    np.testing.assert_allclose(tuned[layout.spans["2.running_mean"]], features.mean(dim=(0, 2, 3)), atol=1e-5)
    np.testing.assert_array_equal(tuned[: layout.parameter_count], start[: layout.parameter_count])
