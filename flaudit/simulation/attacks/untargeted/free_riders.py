"""Ways to take part without training (Lin et al., 2019; Karimireddy et al., 2022)."""

import numpy as np

from flaudit.aggregation import Vector, length
from flaudit.simulation.attacks.untargeted.knowledge import Knowledge

_DISGUISE = 0.3  # The length of the noise on a replayed step, as a share of the step's.


def nothing(known: Knowledge) -> Vector:
    """Send the global model back."""
    return np.zeros_like(known.own)


def faint_noise(known: Knowledge) -> Vector:
    """Send noise that is half as long as an honest update."""
    return known.noise(known.usual_length / 2)


def last_step(known: Knowledge) -> Vector:
    """Send the global model's latest change again, under some noise."""
    return known.last_step + known.noise(_DISGUISE * length(known.last_step))


def mimic(known: Knowledge) -> Vector:
    """Copy the round's first honest update."""
    first: Vector = known.honest[0]
    return first
