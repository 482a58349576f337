"""What an attacker knows in one round."""

from typing import NamedTuple

import numpy as np

from flaudit.aggregation import Vector


class Knowledge(NamedTuple):
    """The strongest attacker of the literature, who sees the honest updates. Vectors hold parameters, not buffers.

    Attributes:
        own: The update from its own training.
        honest: The round's honest updates, one in each row. If there are none, the attackers' own stand in.
        attackers: How many act in this round.
        last_step: The global model's latest change; zero in the first round.
        rng: Its own random stream.
    """

    own: Vector
    honest: Vector
    attackers: int
    last_step: Vector
    rng: np.random.Generator

    @property
    def mean(self) -> Vector:
        """Of the honest updates."""
        mean: Vector = self.honest.mean(axis=0)
        return mean

    @property
    def usual_length(self) -> float:
        """The median of the honest updates' lengths."""
        return float(np.median(np.linalg.norm(self.honest, axis=1)))

    def noise(self, length: float) -> Vector:
        """Return white Gaussian noise of about this length."""
        return np.float32(length / len(self.own) ** 0.5) * self.rng.standard_normal(len(self.own), np.float32)
