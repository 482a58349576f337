"""Attacks that multiply the attacker's own update."""

from flaudit.aggregation import Vector
from flaudit.simulation.attacks.untargeted.knowledge import Knowledge

_BOOST = 10


def sign_flip(known: Knowledge) -> Vector:
    """Send the opposite of what was learned."""
    return -known.own


def boost(known: Knowledge) -> Vector:
    """Send it many times over."""
    return _BOOST * known.own
