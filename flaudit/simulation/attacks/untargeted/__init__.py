"""Attacks without a trigger, and cheats. Each is a pure function from what an attacker knows to what it sends."""

from collections.abc import Callable
from typing import NamedTuple

from flaudit.aggregation import Vector, length
from flaudit.simulation.attacks.untargeted import alie, fang, free_riders, ipm, min_max, noise, scaling
from flaudit.simulation.attacks.untargeted.knowledge import Knowledge

COPY_NOISE = 0.1
"""The length of the noise on a colluder's copy, as a share of the copy's own."""


class Cheat(NamedTuple):
    """One way to cheat.

    Attributes:
        craft: Returns the parameters of the update.
        colludes: Whether it is made from the round's honest updates, and is alike for all attackers.
        flips_labels: Whether the attacker's own training takes each label y as classes - 1 - y.
        claim: The factor on the number of examples that the attacker reports.
    """

    craft: Callable[[Knowledge], Vector] = lambda known: known.own
    colludes: bool = False
    flips_labels: bool = False
    claim: float = 1.0

    def forge(self, known: Knowledge, copy_noise: float = COPY_NOISE) -> Vector:
        """Return what one attacker sends. Each colluder adds noise, so that equal vectors give nobody away."""
        update = self.craft(known)
        return update + known.noise(copy_noise * length(update)) if self.colludes else update


CHEATS = {
    "sign-flip": Cheat(scaling.sign_flip),
    "scaling": Cheat(scaling.boost),
    "noise": Cheat(noise.gaussian),
    "alie": Cheat(alie.a_little_is_enough, colludes=True),
    "ipm": Cheat(ipm.inner_product_manipulation, colludes=True),
    "min-max": Cheat(min_max.min_max, colludes=True),
    "min-sum": Cheat(min_max.min_sum, colludes=True),
    "fang-krum": Cheat(fang.against_krum, colludes=True),
    "fang-trimmed-mean": Cheat(fang.against_trimmed_mean, colludes=True),
    "flipped-labels": Cheat(flips_labels=True),
    "free-rider-zero": Cheat(free_riders.nothing),
    "free-rider-noise": Cheat(free_riders.faint_noise),
    "free-rider-replay": Cheat(free_riders.last_step),
    "mimic": Cheat(free_riders.mimic, colludes=True),
    "inflated-weight": Cheat(claim=30.0),
}
