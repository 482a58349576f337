import numpy as np
import pytest
from sklearn.svm import OneClassSVM

from flaudit.errors import InsufficientEvidenceError, UsageError
from flaudit.findings.schema import ClientFinding, RoundFinding, Skipped
from flaudit.methods.filters import Screening, faa_dl, judge_clients, judge_rounds, krum
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation
from flaudit.stages.attribution import attribute
from flaudit.stages.detection import detect_rounds
from flaudit.stages.settings import Attribution, Detection, Inquiry, Judgement
from flaudit.stages.similarity import similarity


@pytest.fixture
def updates():
    """Ten updates, of which the last three lie far out."""
    vectors = np.random.default_rng(0).normal(size=(10, 50))
    vectors[7:] *= 4
    return vectors


@pytest.fixture(scope="module")
def measured(incident):
    return similarity(incident.log, Inquiry(sample=incident.trap))


def test_krum_sums_the_distances_to_the_nearest_n_minus_f_minus_2(updates):
    sums = np.array([np.sort(((updates - one) ** 2).sum(axis=1))[1:6].sum() for one in updates])
    scores, filtered = krum(updates @ updates.T, 0.3)
    np.testing.assert_allclose(scores, sums / np.median(sums))
    assert filtered == [False] * 7 + [True] * 3


def test_faa_dl_is_a_one_class_svm_on_the_updates(updates):
    model = OneClassSVM(nu=0.7, gamma=1 / updates.var(axis=0).sum(), tol=1e-6).fit(updates)
    scores, filtered = faa_dl(updates @ updates.T, 0.7)
    np.testing.assert_allclose(scores, -model.decision_function(updates), atol=1e-4)
    assert all(filtered[7:])
    assert not all(filtered)


@pytest.mark.parametrize("screen", [krum, faa_dl])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_equal_updates_single_nobody_out(screen, value):
    assert not any(screen(np.full((5, 5), value), 0.3)[1])


def test_rounds_with_the_farthest_update_are_flagged_and_only_their_filtered_senders_accused():
    screenings = [Screening(n, ["a", f"b{n}"], [1.0, n % 7 + 2.0], [False, True]) for n in range(1, 11)]
    assert [one.round for one in judge_rounds(screenings, 0.2) if one.flagged] == [5, 6]
    assert {one.client: one.rounds for one in judge_clients(screenings, {6}) if one.flagged} == {"b6": (6,)}


@pytest.mark.parametrize("method", ["krum", "faa-dl"])
def test_filter_finds_boosted_attackers_in_their_rounds(measured, incident, method):
    findings = attribute(measured, judgement=Judgement(rounds=incident.rounds), attribution=Attribution(method=method))
    twice = {one.client for one in findings.of(ClientFinding) if len(one.rounds) >= 3}
    assert twice == incident.attackers


@pytest.mark.parametrize("method", ["krum", "faa-dl"])
def test_filter_finds_its_own_rounds_unless_the_stream_has_some(measured, incident, method):
    alone = attribute(measured, attribution=Attribution(method=method, outliers=0.6))
    assert alone.step("detect-rounds").params == {"method": method, "contamination": 0.1, "outliers": 0.6}
    assert len(set(alone.flagged_rounds) & set(incident.rounds)) >= 3
    voted = detect_rounds(measured, detection=Detection(method="ensemble"))
    assert attribute(voted, attribution=Attribution(method=method)).flagged_rounds == voted.flagged_rounds


def test_rounds_too_small_to_filter_are_not_called_clean(tmp_path):
    def screened(name, **federation):
        log, trap = tmp_path / f"{name}.h5", tmp_path / f"{name}.npy"
        simulate(log, Federation(clients=8, rounds=8, **federation), Attack(attack="none"), trap=trap, threads=1)
        return detect_rounds(log, Inquiry(sample=trap), detection=Detection(method="krum"))

    findings = screened("some", per_round=3, dropout=0.2)
    skipped = {one.round for one in findings.of(Skipped) if one.reason == "too-few-updates"}
    assert skipped
    assert not skipped & {one.round for one in findings.of(RoundFinding)}
    with pytest.raises(InsufficientEvidenceError, match="at least 3"):
        screened("all", per_round=2)


def test_ensemble_uses_only_the_chosen_measures_and_detectors(measured):
    chosen = Detection(method="ensemble", measures=["Cosine"], detectors=["LOF", "oc-svm"], votes=1)
    findings = detect_rounds(measured, detection=chosen)
    assert findings.step("detect-rounds").params["detectors"] == ["oc_svm", "lof"]
    for one in findings.of(RoundFinding):
        assert set(one.evidence) == {"oc_svm", "lof", "cosine_difference"}
        assert one.flagged == (one.score >= 1 and one.evidence["cosine_difference"] > 0)
    other = detect_rounds(measured, detection=Detection(method="ensemble", detectors=["lof", "oc-svm"], votes=1))
    assert [one.score for one in other.of(RoundFinding)] != [one.score for one in findings.of(RoundFinding)]


def test_any_direction_flags_every_outlier(measured):
    findings = detect_rounds(measured, detection=Detection(method="ensemble", votes=1, any_direction=True))
    assert findings.flagged_rounds == [one.round for one in findings.of(RoundFinding) if one.score]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method": "ensemble", "measures": ["manhattan"]}, "one or more of cosine"),
        ({"method": "ensemble", "detectors": []}, "one or more of oc-svm"),
        ({"method": "ensemble", "detectors": "lof", "votes": 2}, "more than there are"),
        ({"measures": "cosine"}, "needs --method ensemble"),
    ],
)
def test_wrong_choice_is_refused(settings, cause):
    with pytest.raises(UsageError, match=cause):
        Detection(**settings)


@pytest.mark.parametrize("method", ["krum", "faa-dl"])
def test_filter_alone_never_declares_a_backdoor(method, clean):
    findings = attribute(clean.log, Inquiry(sample=clean.trap), attribution=Attribution(method=method))
    assert findings.flagged_clients
    assert findings.verdict.verdict == "inconclusive"
