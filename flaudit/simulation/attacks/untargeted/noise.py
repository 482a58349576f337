"""The Gaussian attack (Blanchard et al., 2017)."""

from flaudit.aggregation import Vector
from flaudit.simulation.attacks.untargeted.knowledge import Knowledge

_LENGTH = 5  # Times an honest update's. The customary unit variance is far longer, and ends the training at once.


def gaussian(known: Knowledge) -> Vector:
    """Send noise that drowns the honest updates."""
    return known.noise(_LENGTH * known.usual_length)
