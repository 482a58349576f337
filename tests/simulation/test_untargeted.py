"""The untargeted attacks meet the conditions that their papers set."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from flaudit.aggregation import krum_scores
from flaudit.simulation.attacks.untargeted import CHEATS, Knowledge


def knowledge(seed=0, honest=7):
    rng = np.random.default_rng(0)
    own, step, *others = (rng.normal(size=400) + rng.normal(size=(honest + 2, 400))).astype(np.float32) / 50
    return Knowledge(own, np.array(others), 3, step, np.random.default_rng(seed))


@pytest.mark.parametrize("honest", [1, 7])
@pytest.mark.parametrize("name", CHEATS)
def test_each_gives_a_finite_update_and_changes_no_input(name, honest):
    known = knowledge(honest=honest)
    update = CHEATS[name].forge(known)
    assert (update.dtype, update.shape, np.isfinite(update).all()) == (np.float32, (400,), True)
    assert all(map(np.array_equal, known[:4], knowledge(honest=honest)[:4]))


@pytest.mark.parametrize("name", [name for name, cheat in CHEATS.items() if cheat.colludes])
def test_copies_are_alike_but_not_equal(name):
    first, second = (CHEATS[name].forge(knowledge(seed)) for seed in (1, 2))
    assert 0.1 < np.linalg.norm(first - second) / np.linalg.norm(first) < 0.4


def test_min_max_and_min_sum_reach_their_bounds():
    known = knowledge()
    among = cdist(known.honest, known.honest)
    farthest, summed = (cdist([CHEATS[name].craft(known)], known.honest) for name in ("min-max", "min-sum"))
    assert farthest.max() == pytest.approx(among.max(), rel=1e-4)
    assert (summed**2).sum() == pytest.approx((among**2).sum(axis=1).max(), rel=1e-4)


def test_alie_shifts_by_the_papers_quantile():
    known = knowledge(honest=4)  # Of 7 clients 4 are a majority, so the 3 attackers need 1 of the 4 honest ones.
    assert np.allclose(CHEATS["alie"].craft(known), known.mean + 0.6745 * known.honest.std(axis=0), atol=1e-5)


def test_krum_chooses_fangs_step_but_not_a_longer_one():
    known = knowledge()
    step = CHEATS["fang-krum"].craft(known)
    tried = (np.vstack([known.honest, *[factor * step] * 3]) for factor in (1, 2))
    assert [krum_scores(rows @ rows.T, 3).argmin() >= 7 for rows in tried] == [True, False]


def test_fangs_values_lie_beyond_the_honest_ones():
    known = knowledge()
    sent = CHEATS["fang-trimmed-mean"].craft(known)
    assert np.where(known.mean > 0, sent <= known.honest.min(axis=0), sent >= known.honest.max(axis=0)).all()
