from dataclasses import replace

import numpy as np
import pytest

from flaudit.errors import UsageError
from flaudit.inspection.validation import validate
from flaudit.roundlog import RoundLog
from flaudit.simulation.attacks.untargeted import CHEATS
from flaudit.simulation.catalogue import ATTACKS
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation, Server

SMALL = Federation(clients=6, per_round=4, rounds=4, examples=240, epochs=1, dirichlet=5)


def sent(path, number):
    with RoundLog(path) as log:
        return {one.client: log.update(number, at) for at, one in enumerate(log.rounds[number].participants)}


def test_each_cheat_is_a_choice():
    assert {name for name, entry in ATTACKS.items() if entry.endswith("Cheating")} == set(CHEATS)


@pytest.mark.parametrize("kind", ["sign-flip", "ipm", "flipped-labels", "free-rider-replay"])
def test_cheats_change_only_their_own_updates_in_the_rounds_of_the_truth(tmp_path, kind):
    clean, run = tmp_path / "clean.h5", tmp_path / "run.h5"
    simulate(clean, SMALL, Attack(attack="none"), threads=1)
    truth = simulate(run, SMALL, Attack(attack=kind, first_round=2), threads=1).truth
    assert (truth.backdoor, truth.attack_success, len(validate(run).residuals)) == (None, None, 4)
    assert list(truth.rounds) == [number for number in (2, 3, 4) if sent(run, number).keys() & set(truth.attackers)]
    honest, forged = (sent(path, truth.rounds[0]) for path in (clean, run))
    assert honest.keys() == forged.keys()
    for client, update in forged.items():
        assert np.array_equal(update, honest[client]) == (client not in truth.attackers)
    if kind == "free-rider-replay":
        with RoundLog(run) as log:
            step = log.model(truth.rounds[0] - 1) - log.model(truth.rounds[0] - 2)
        assert np.corrcoef(forged[min(forged.keys() & set(truth.attackers))], step)[0, 1] > 0.9


def test_inflated_claim_outweighs_the_others(tmp_path):
    federation, attack = replace(SMALL, per_round=6, rounds=1), Attack(attack="inflated-weight", attackers=1)
    truth = simulate(tmp_path / "run.h5", federation, attack, Server(weighting="size")).truth
    with RoundLog(tmp_path / "run.h5") as log:
        assert tuple(one.client for one in log.rounds[1].participants if one.weight > 0.7) == truth.attackers


@pytest.mark.parametrize(
    ("attack", "cause"),
    [({"boost": 2}, "--boost does nothing"), ({"attackers": 6}, "more --clients"), ({"first_round": 5}, "in the run")],
)
def test_cheat_that_cannot_happen_is_refused(tmp_path, attack, cause):
    with pytest.raises(UsageError, match=cause):
        simulate(tmp_path / "run.h5", SMALL, Attack(attack="alie", **attack))
