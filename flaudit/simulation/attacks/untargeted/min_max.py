"""Min-Max and Min-Sum (Shejwalkar and Houmansadr, 2021), along the honest updates' standard deviations.

The paper searches for the largest step. Its bounds are quadratic in the step, so they are solved here.
"""

import numpy as np

from flaudit.aggregation import Vector, length
from flaudit.simulation.attacks.untargeted.knowledge import Knowledge


def min_max(known: Knowledge) -> Vector:
    """Go as far as leaves no honest update farther away than two of them are from each other."""
    offsets, direction = known.honest - known.mean, _direction(known)
    squares, along = np.vecdot(offsets, offsets), offsets @ direction
    widest = (squares[:, None] + squares - 2 * offsets @ offsets.T).max()
    return known.mean + float((along + np.sqrt((along**2 + widest - squares).clip(min=0))).min()) * direction


def min_sum(known: Knowledge) -> Vector:
    """Bound the sum of squared distances instead. That allows the distance of the farthest update from the mean."""
    return known.mean + float(np.linalg.norm(known.honest - known.mean, axis=1).max()) * _direction(known)


def _direction(known: Knowledge) -> Vector:
    deviations: Vector = known.honest.std(axis=0)
    return -deviations / (length(deviations) or 1.0)
