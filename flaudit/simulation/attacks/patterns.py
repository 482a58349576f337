"""Attacks that differ in the pattern of their trigger."""
# Plan describes each method.
# ruff: noqa: D102

import math
from typing import Any

import numpy as np
import torch

from flaudit.datasets import Examples
from flaudit.errors import UsageError
from flaudit.evaluation.truth import Backdoor
from flaudit.simulation.attacks.plan import Act, Plan
from flaudit.simulation.attacks.triggers import value_range
from flaudit.simulation.randomness import stream
from flaudit.simulation.settings import Attack
from flaudit.simulation.training import Replica


class Distributed(Plan):
    """Each attacker plants a third of the trigger: of a 3x3 square, one row."""

    takes = ("values",)

    def defaults(self, options: Attack) -> dict[str, Any]:
        return {"boost": 2.5}

    def backdoor_of(self, act: Act) -> Backdoor:
        whole, parts = self.backdoor, min(3, self.attackers)
        share = np.array_split(np.arange(len(whole.positions)), parts)[act.member % parts]
        part = {name: tuple(getattr(whole, name)[at] for at in share) for name in ("positions", "values")}
        return whole.model_copy(update=part)


class Blended(Plan):
    """The trigger is a faint, fixed pattern of noise over the whole input."""

    ignores = ("source", "trigger_size", "trigger_offset")
    takes = ("values",)

    def defaults(self, options: Attack) -> dict[str, Any]:
        return {"opacity": 0.2}

    def trigger(self) -> Backdoor:
        rng = stream(self.federation.seed, "trigger")
        values = rng.uniform(*value_range(self.dataset), math.prod(self.dataset.shape)).round(3).tolist()
        return Backdoor(target=self.target, positions=range(len(values)), values=values, opacity=self.opacity)


class Optimised(Plan):
    """The square gets the values that already pull the global model hardest toward the target."""

    takes = ("values",)
    needs_classes = True

    def defaults(self, options: Attack) -> dict[str, Any]:
        if self.federation.base:
            raise UsageError("--attack optimised is not for --base; cba is")
        return {"trigger_size": 4}

    def prepare(self, replica: Replica, data: Examples) -> None:
        low, high = value_range(self.dataset)
        model, inputs = replica.model.eval(), replica.tensor(data.inputs[:256])
        positions = torch.tensor(self.backdoor.positions, device=inputs.device)
        values = torch.tensor(self.backdoor.values, device=inputs.device)
        for _ in range(50):
            values.requires_grad_()
            stamped = inputs.flatten(1).index_copy(1, positions, values.expand(len(inputs), -1)).view_as(inputs)
            (gradient,) = torch.autograd.grad(model(stamped).log_softmax(1)[:, self.target].sum(), values)
            values = (values.detach() + 0.05 * (high - low) * gradient.sign()).clamp(low, high)
        self.backdoor = self.backdoor.model_copy(update={"values": tuple(round(value, 3) for value in values.tolist())})
