"""Attacks that differ in who acts when."""
# Plan describes each method.
# ruff: noqa: D102

import sys
from collections.abc import Sequence
from typing import Any

from flaudit.evaluation.truth import Backdoor
from flaudit.simulation.attacks.plan import Act, Plan
from flaudit.simulation.attacks.triggers import square
from flaudit.simulation.settings import Attack


class Replacement(Plan):
    """One late update is boosted until it replaces the global model."""

    def defaults(self, options: Attack) -> dict[str, Any]:
        return {"attackers": 1, "shots": 1, "boost": float(self.federation.sampled)}

    def usual_start(self) -> int:
        return self.last_round - 2


class Crowd(Plan):
    """A fifth of the clients take turns, two in every round, without a boost."""

    most_shots = sys.maxsize

    def defaults(self, options: Attack) -> dict[str, Any]:
        turns = 2 * (self.last_round - (options.first_round or 1) + 1)
        attackers = max(2, min(self.federation.clients // 5, turns))
        return {"attackers": attackers, "per_shot": 2, "interval": 0, "first_round": 1, "boost": 1.0}


class TwoGroups(Plan):
    """Two rounds after each shot, a second group plants another label, with a square in the opposite corner."""

    takes = ("values",)
    needs_classes = True
    groups = 2

    def schedule(self, rounds: range, clients: Sequence[int]) -> None:
        super().schedule(rounds, clients)
        classes = len(self.dataset.class_names)
        target = (self.target + classes // 2) % classes
        self._second = square(self.dataset, target=target, size=self.trigger_size, offset=-1)
        self.take_turns("other", [number + 2 for number in rounds], clients[self.attackers :])

    def backdoor_of(self, act: Act) -> Backdoor:
        return self.backdoor if act.aim == "plant" else self._second
