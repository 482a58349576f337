"""Training all of a round's clients at once, which is how small models keep a GPU busy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import nn

from flaudit.aggregation import Vector
from flaudit.datasets import Examples
from flaudit.roundlog import Layout, State
from flaudit.simulation.clients import Clients
from flaudit.simulation.stack import NO_LABEL, Stack
from flaudit.simulation.training import Trainer

_MAX_EXAMPLES = 4096  # In one step, which bounds the GPU's memory. Further clients wait their turn.
_PADDING = 0  # The row of the device's data that fills up short batches.


class Trained(NamedTuple):
    """A client's update, or None if it does not reply, and the mean loss of its last training."""

    update: Vector | None
    mean_loss: float


@dataclass
class _UntrainedError(Exception):
    """A client has asked for this training, and cannot go on without the result."""

    batches: list[Examples]
    pull: float
    allowed: Vector | None


class _Answers:
    """Stands in for a `Trainer`: it repeats the results that a client has had, and stops it at its next request.

    A client's randomness depends only on the round, so it asks the same each time that it starts over.
    """

    def __init__(self, results: Sequence[tuple[Vector, float]]) -> None:
        self._results, self.mean_loss = list(results), 0.0

    def train(
        self, start: State, data: Iterable[Examples], *, pull: float, allowed: Vector | None = None, **_recipe: object
    ) -> Vector:
        batches = list(data)  # Also when repeating: drawing them moves the client's generator on.
        if not self._results:
            raise _UntrainedError(batches, pull, allowed)
        update, self.mean_loss = self._results.pop(0)
        return update.copy()


class Cohort:
    """Gives the updates of `Clients.update`, up to rounding, from data that stays on the device."""

    def __init__(self, clients: Clients, model: nn.Module, layout: Layout, device: torch.device) -> None:
        settings, shards = clients.settings, clients.shards
        sizes = [len(shard.labels) for shard in shards]
        batch = min(settings.training.batch_size, max(sizes))
        shape = (max(1, min(settings.sampled, _MAX_EXAMPLES // batch)), batch, *clients.dataset.shape)
        self._stack, self._device = Stack(model, layout, shape, settings.training.momentum, device), device
        padding = Examples(np.zeros_like(shards[0].inputs[:1]), np.array([NO_LABEL]))
        self._data = self._uploaded([padding, *shards])
        # Honest clients only shuffle their examples, so row numbers can stand for the inputs.
        rows = np.split(np.arange(sum(sizes)) + _PADDING + 1, np.cumsum(sizes)[:-1])
        numbered = [Examples(numbers, shard.labels) for numbers, shard in zip(rows, shards, strict=True)]
        self._attackers, self._honest = clients, replace(clients, shards=numbered)

    def train(self, start: State, number: int, sampled: Sequence[int]) -> dict[int, Trained]:
        """Return what each client sends in a round. Those that train twice do so in a second pass."""
        acting, lr = self._attackers.plan.acts.get(number, {}), self._honest.settings.training.lr_in(number)
        results: dict[int, list[tuple[Vector, float]]] = {client: [] for client in sampled}
        done: dict[int, Trained] = {}
        while waiting := [client for client in sampled if client not in done][: len(self._stack.values)]:
            requests: dict[int, _UntrainedError] = {}
            for client in waiting:
                clients, answers = self._attackers if client in acting else self._honest, _Answers(results[client])
                try:
                    update = clients.update(cast(Trainer, answers), start, number, client)
                    done[client] = Trained(update, answers.mean_loss)
                except _UntrainedError as request:
                    requests[client] = request.with_traceback(None)
            if requests:
                for client, result in zip(requests, self._run(start, lr, list(requests.values())), strict=True):
                    results[client].append(result)
        return done

    def _run(self, start: State, lr: float, requests: Sequence[_UntrainedError]) -> list[tuple[Vector, float]]:
        stack = self._stack
        stack.reset(torch.from_numpy(start.values).to(self._device), lr)
        for at, request in enumerate(requests):
            if request.pull:
                stack.pulls[at] = request.pull
            if request.allowed is not None:
                stack.allowed[at].copy_(torch.from_numpy(request.allowed))
        schedule, (inputs, labels) = self._schedule(requests)
        for rows in schedule.flatten(1):
            torch.index_select(inputs, 0, rows, out=stack.inputs.flatten(0, 1))
            torch.index_select(labels, 0, rows, out=stack.labels.flatten())
            stack.step()
        updates, losses = stack.values.cpu().numpy() - start.values, stack.losses.tolist()
        return [(updates[at], losses[at] / max(1, len(request.batches))) for at, request in enumerate(requests)]

    def _schedule(self, requests: Sequence[_UntrainedError]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the row numbers for each step, copy and place in the batch, and the data that they refer to."""
        schedule = np.full((max(len(one.batches) for one in requests), *self._stack.labels.shape), _PADDING)
        data, altered, free = self._data, [], len(self._data[0])
        for at, request in enumerate(requests):
            for step, batch in enumerate(request.batches):
                rows = batch.inputs
                if rows.ndim > 1:  # An attacker's own inputs, which are not on the device yet.
                    altered.append(batch)
                    rows, free = np.arange(free, free + len(rows)), free + len(rows)
                schedule[step, at, : len(rows)] = rows
        if altered:
            data = [torch.cat(parts) for parts in zip(data, self._uploaded(altered), strict=True)]
        return torch.from_numpy(schedule).to(self._device), data

    def _uploaded(self, parts: Sequence[Examples]) -> list[torch.Tensor]:
        return [torch.from_numpy(np.concatenate(column)).to(self._device) for column in zip(*parts, strict=True)]
