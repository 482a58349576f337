"""Attacks that try to escape notice."""
# Plan describes each method.
# ruff: noqa: D102

from collections.abc import Sequence

import numpy as np

from flaudit.aggregation import Vector, length
from flaudit.simulation.attacks.plan import Act, Plan
from flaudit.simulation.training import Client

_AVOIDED_SHARE = 0.05  # Of the parameters.
_DISTANCE_PENALTY = 0.1
_LENGTH_RATIO = 2.0  # How many times its honest update's length a careful attacker sends at most.


class Neurotoxin(Plan):
    """Attackers leave alone the parameters that honest training moves most."""

    def update(self, client: Client, act: Act) -> Vector:
        honest = client.honest_update()
        moved = np.abs(honest[client.parameters])
        allowed = (moved <= np.quantile(moved, 1 - _AVOIDED_SHARE)).astype(np.float32)
        update = client.train(self.poisoned(client, act), allowed=allowed)
        return client.scaled(update, min(self.boost, _safe_boost(client, honest, update)))


class ConstrainAndScale(Plan):
    """Attackers stay near the global model, and then scale up as far as seems safe."""

    ignores = ("source", "boost")

    def update(self, client: Client, act: Act) -> Vector:
        honest = client.honest_update()
        update = client.train(self.poisoned(client, act), proximal=_DISTANCE_PENALTY)
        return client.scaled(update, _safe_boost(client, honest, update))


class Unlearning(Plan):
    """Once the model has been used, the attackers train the backdoor out again."""

    def schedule(self, rounds: range, clients: Sequence[int]) -> None:
        super().schedule(rounds, clients)
        self.take_turns("other", [rounds[-1] + 3, rounds[-1] + 5], clients)
        self.released = min(rounds[-1] + 2, self.last_round)

    def update(self, client: Client, act: Act) -> Vector:
        return client.scaled(client.train(self.poisoned(client, act, relabel=act.aim == "plant")), self.boost)


class Evasive(Plan):
    """Accomplices send the backdoor's opposite beforehand, so that other updates seem to explain it."""

    groups = 2

    def schedule(self, rounds: range, clients: Sequence[int]) -> None:
        super().schedule(rounds, clients)
        self.take_turns("other", [rounds[0] - 9, rounds[0] - 6, rounds[0] - 3], clients[self.attackers :])

    def update(self, client: Client, act: Act) -> Vector:
        if act.aim == "plant":
            return super().update(client, act)
        honest, update = client.honest_update(), client.train(self.poisoned(client, act))
        update[client.parameters] = 2 * honest[client.parameters] - update[client.parameters]
        return update


def _safe_boost(client: Client, honest: Vector, update: Vector) -> float:
    return _LENGTH_RATIO * length(honest[client.parameters]) / max(length(update[client.parameters]), 1e-12)
