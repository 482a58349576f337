"""The attacks of Fang et al. (2020) on two robust rules, with full knowledge."""

import numpy as np

from flaudit.aggregation import Vector, krum_scores
from flaudit.simulation.attacks.untargeted.knowledge import Knowledge

_HALVINGS = 17  # From 1 to below 1e-5.


def against_krum(known: Knowledge) -> Vector:
    """Step against the sign of the mean, as far as Krum would still choose that step."""
    honest, direction = len(known.honest), -np.sign(known.mean)
    rows = np.vstack([known.honest, *[direction] * known.attackers]).astype(np.float64)
    gram = rows @ rows.T
    for size in (0.5**halvings for halvings in range(_HALVINGS + 1)):
        scales = np.where(np.arange(len(rows)) < honest, 1.0, size)
        if krum_scores(gram * np.outer(scales, scales), known.attackers).argmin() >= honest:
            break
    return (size * direction).astype(np.float32)


def against_trimmed_mean(known: Knowledge) -> Vector:
    """Draw each coordinate from beyond the honest extreme that opposes the mean, within a factor of 2."""
    is_rising = known.mean > 0
    extreme = np.where(is_rising, known.honest.min(axis=0), known.honest.max(axis=0))
    bound = np.where(is_rising == (extreme > 0), extreme / 2, extreme * 2)
    drawn: Vector = extreme + known.rng.random(len(extreme), np.float32) * (bound - extreme)
    return drawn
