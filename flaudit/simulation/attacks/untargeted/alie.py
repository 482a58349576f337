"""A Little Is Enough (Baruch et al., 2019)."""

from statistics import NormalDist

from flaudit.aggregation import Vector
from flaudit.simulation.attacks.untargeted.knowledge import Knowledge

_LEAST_SHIFT = 0.3  # In a small round the formula gives 0, which is no attack.


def a_little_is_enough(known: Knowledge) -> Vector:
    """Shift the mean by as many standard deviations as leave enough honest updates farther out for a majority."""
    honest = len(known.honest)
    supporters = max(1, (honest + known.attackers) // 2 + 1 - known.attackers)
    shift = NormalDist().inv_cdf(max(0.5, 1 - supporters / honest))
    shifted: Vector = known.mean + max(shift, _LEAST_SHIFT) * known.honest.std(axis=0)
    return shifted
