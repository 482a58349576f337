"""Inner product manipulation (Xie et al., 2019)."""

from flaudit.aggregation import Vector
from flaudit.simulation.attacks.untargeted.knowledge import Knowledge

_EPSILON = 0.5


def inner_product_manipulation(known: Knowledge) -> Vector:
    """Send a short step against the honest mean."""
    return -_EPSILON * known.mean
