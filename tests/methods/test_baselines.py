import numpy as np
import pytest

from flaudit.evaluation.evaluate import precision_recall_f1
from flaudit.findings.schema import Measures, Similarity
from flaudit.methods.ensemble import vote_on_rounds
from flaudit.methods.flforensics import cluster_clients
from flaudit.methods.unlearning import fast_fedul, subtract
from flaudit.roundlog import RoundLog
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Attribution, Inquiry


def sent_by(log, number, clients):
    return sum(log.update(number, at) for at, one in log.rounds[number].updates if one.client in clients)


def test_ensemble_flags_a_jump_toward_the_released_model_and_not_one_away():
    differences = np.random.default_rng(0).normal(0, 0.01, (40, 3))
    differences[10], differences[20] = (0.5, -0.5, -0.5), (-0.5, 0.5, 0.5)
    level = dict.fromkeys(Measures.model_fields, 0.0)
    series = [
        Similarity(round=number, margin=0, difference=Measures(**dict(zip(level, row, strict=True))), **level)
        for number, row in enumerate(differences.tolist())
    ]
    votes = vote_on_rounds(series, 0.05)
    assert [one.round for one in votes if one.flagged] == [10]
    assert {one.round: one.score for one in votes}[20] >= 2


def test_subtraction_is_equation_8(incident):
    with RoundLog(incident.log) as log:
        poisoned = sum(sent_by(log, number, incident.attackers) for number in incident.rounds) / 10
        found = subtract(log, 62, incident.attackers, incident.rounds, 1.1)
        np.testing.assert_allclose(found, 1.1 * (log.model(62) - poisoned), atol=1e-6)


def test_fast_fedul_with_a_positive_skew_is_the_papers_recursion(incident):
    attacker = min(incident.attackers)
    with RoundLog(incident.log) as log:
        correction = 0
        for number in range(1, 63):
            correction *= 1.05
            present = {one.client for one in log.rounds[number].participants}
            if attacker in present:
                correction += sent_by(log, number, present - {attacker}) / 90 - sent_by(log, number, {attacker}) / 10
        np.testing.assert_allclose(fast_fedul(log, 62, {attacker}, 0.05), log.model(62) + correction, atol=1e-5)


def test_flforensics_clears_the_cluster_that_also_serves_noise_and_its_guard_clears_all_like_it():
    rng = np.random.default_rng(0)
    centres = {"honest": ((-1, -1), 60), "rich": ((8, 8), 10), "attacker": ((10, 0), 10)}
    scores = {
        f"{kind} {at}": rng.normal(centre, 0.1) for kind, (centre, count) in centres.items() for at in range(count)
    }

    def accused(scores, guard):
        return {one.client.split()[0] for one in cluster_clients(scores, 7, guard) if one.flagged}

    innocent = {client: score for client, score in scores.items() if not client.startswith("attacker")}
    assert accused(scores, 0.2) == {"attacker"}
    assert (accused(innocent, 1.0), accused(innocent, 0.2)) == ({"rich"}, set())


@pytest.mark.parametrize("seed", [0, 1])
def test_flforensics_works_in_its_own_regime(seed, tmp_path):
    """A fifth of the clients attack, and all clients take part, in every round."""
    federation = Federation(clients=50, per_round=50, rounds=15, dirichlet=5, seed=seed)
    attack = Attack(attack="crowd", attackers=10, per_shot=10, attack_epochs=2)
    run = simulate(tmp_path / "run.h5", federation, attack, trap=tmp_path / "trap.pt", threads=1)
    inquiry = Inquiry(sample=tmp_path / "trap.pt")
    findings = attribute(tmp_path / "run.h5", inquiry, attribution=Attribution(method="flforensics"))
    assert precision_recall_f1(findings.flagged_clients, run.truth.attackers)[2] >= 0.9
