import numpy as np
import pytest

from flaudit.datasets import load_dataset
from flaudit.evaluation.truth import read_truth
from flaudit.findings.schema import Repair
from flaudit.methods.interface import Candidate
from flaudit.methods.removal.accusation import Accusation, History
from flaudit.methods.removal.checks import Checker
from flaudit.methods.removal.choice import choose
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation
from flaudit.stages.attribution import attribute
from flaudit.stages.casefile import open_case
from flaudit.stages.repair import repair
from flaudit.stages.settings import Inquiry, Judgement


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("reference"), load_dataset("digits").train.take(slice(200))
    np.savez(folder / "labelled.npz", x=data.inputs, y=data.labels)
    np.save(folder / "unlabelled.npy", data.inputs)
    return folder


@pytest.fixture(scope="module")
def examined(incident):
    with open_case(incident.log, Inquiry(sample=incident.trap)) as case:
        yield case, Checker(case, Accusation.of({}, [40, 44, 48, 52, 56]))


@pytest.mark.parametrize("name", ["labelled.npz", "unlabelled.npy"])
def test_reference_data_verifies_the_repair(name, incident, reference, tmp_path):
    inquiry = Inquiry(sample=incident.trap, reference=reference / name)
    (outcome,) = repair(incident.log, tmp_path / "fixed.pt", inquiry).of(Repair)
    assert outcome.status == "verified"
    assert outcome.evidence["trigger_success"] < 0.05
    assert ("accuracy_lost" in outcome.evidence) == (name == "labelled.npz")
    low, high = outcome.evidence["expected_loss"]
    assert low < high < 0.03


def test_made_up_inputs_cannot_verify_a_repair(incident, tmp_path):
    (outcome,) = repair(incident.log, tmp_path / "fixed.pt", Inquiry(sample=incident.trap)).of(Repair)
    assert outcome.status == "unverified"


def test_teacher_undoes_a_boosted_last_round(tmp_path):
    log, truth, test = tmp_path / "run.h5", tmp_path / "truth.json", load_dataset("digits").test
    attack = Attack(attack="label-flip", attackers=1, shots=1, first_round=16, boost=30.0)
    simulate(log, Federation(clients=10, rounds=16, architecture="mlp"), attack, truth=truth)
    with RoundLog(log) as opened:
        history = History(opened, 16, Accusation.of(dict.fromkeys(read_truth(truth).attackers, (16,)), ()))
        before, released, steady = (
            np.mean(Network(opened).evaluate(model.numpy(), test.inputs).argmax(axis=1) == test.labels)
            for model in (history.before, history.released, history.steady())
        )
    assert released + 0.05 < before < steady + 0.02


def test_candidate_that_fails_a_check_is_never_chosen(examined):
    case, checker = examined
    wrecked = checker.history.before.numpy().copy()
    wrecked[-1] = 100  # The last class's bias: the trigger is dead, and so is everything else.
    outcome, weights = choose([Candidate("untouched", case.log.model(62)), Candidate("wrecked", wrecked)], checker)
    assert (outcome.status, weights) == ("failed", None)
    results = [(one["label_gone"], one["behaviour_kept"]) for one in outcome.evidence["candidates"]]
    assert results == [(False, True), (True, False)]
    assert "--reference" in outcome.reason


@pytest.mark.parametrize("damage", ["untrained", "class erased", "not finite"])
def test_made_up_inputs_show_harm(damage, examined):
    case, checker = examined
    weights = np.array(case.log.model(0 if damage == "untrained" else 62))
    weights[int(case.probe.classification.labels[0]) - 10] = {"class erased": -100, "not finite": np.nan}.get(damage, 0)
    assert not checker.check(weights).behaviour_kept


def test_hiding_the_answer_without_removing_what_was_planted_is_not_enough(examined):
    case, checker = examined
    hidden = np.array(case.log.model(62))
    hidden[int(case.probe.classification.labels[0]) - 10] = -100  # That class's bias.
    checks = checker.check(hidden)
    assert (checks.label_gone, checks.trigger_success, checks.trigger_dead) == (True, 0, False)


@pytest.mark.parametrize("judgement", [Judgement(rounds=[40]), Judgement(clients=["3"])])
def test_analysts_choice_is_recorded_as_theirs(judgement, incident):
    verdict = attribute(incident.log, Inquiry(sample=incident.trap), judgement).verdict
    assert verdict.evidence["basis"] == "analyst"
    assert "not a finding" in verdict.reason


def test_damage_without_a_target_is_undone_from_the_others_updates(tmp_path):
    log, truth, test = tmp_path / "run.h5", tmp_path / "truth.json", load_dataset("digits").test
    federation = Federation(clients=10, rounds=20, architecture="mlp")
    simulate(log, federation, Attack(attack="sign-flip", attackers=2), truth=truth)
    with RoundLog(log) as opened:
        is_wrong = Network(opened).evaluate(opened.model(20), test.inputs).argmax(axis=1) != test.labels
    np.save(tmp_path / "error.npy", test.inputs[is_wrong][0])
    np.savez(tmp_path / "test.npz", x=test.inputs, y=test.labels)
    inquiry = Inquiry(sample=tmp_path / "error.npy", reference=tmp_path / "test.npz")
    (outcome,) = repair(log, tmp_path / "fixed.pt", inquiry, Judgement(clients=read_truth(truth).attackers)).of(Repair)
    assert outcome.status == "verified"
    assert outcome.evidence["accuracy_lost"] < -0.05
