"""Recovering a candidate trigger and target from a suspect's updates, without data.

It compares the last model with that model without the part of those updates which ordinary inputs do not feel. The
candidate is the smallest change to made-up inputs that turns the first model's answer and leaves the second's.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from flaudit.aggregation import Vector, weighted_sum
from flaudit.errors import InsufficientEvidenceError
from flaudit.findings.schema import Alert
from flaudit.methods.screening.history import History
from flaudit.model.descent import Adam
from flaudit.model.network import Network
from flaudit.model.workers import threads_per_operation
from flaudit.roundlog import RoundLog
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import Input, Range
from flaudit.scan.changes import evenly
from flaudit.scan.whitening import REFERENCE_SIZE, Whitening

Model = Callable[[torch.Tensor], torch.Tensor]
Found = tuple[torch.Tensor, torch.Tensor, int]
_HOSTS, _TARGETS, _STEPS = 8, 10, 60
_DAMPING, _AREA_COST = 3.0, 10.0
_MAX_VOCABULARY = 50_000


class Candidate(NamedTuple):
    """Made-up inputs with the trigger and without it, and the target. There are none if it turns no answer."""

    samples: AnyArray
    hosts: AnyArray
    target: int


def check_input(log: RoundLog) -> Input:
    """Return the model's input, if a trigger can be sought in it."""
    described = log.run.input
    is_classifier = log.run.task in (None, "classification") and log.run.graph is not None
    if not is_classifier or described is None or described.parts or not _can_try(described):
        limits = f"one input, and at most {_MAX_VOCABULARY:,} tokens"
        raise InsufficientEvidenceError(f"--trigger-out needs a log with the graph of a classifier that has {limits}")
    return described


def _can_try(described: Input) -> bool:
    return described.kind == "values" or 0 < (described.vocabulary or 0) <= _MAX_VOCABULARY


def recover(history: History, alerts: Sequence[Alert]) -> Candidate:
    """Return the best candidate for the updates of these alerts. Other clients' updates show what is usual."""
    log, described = history.profiles.log, check_input(history.profiles.log)

    def update(at: int) -> Vector:
        number, position, _ = next(log.rounds.updates_from(at))
        return log.update(number, position)

    own = [history.senders == history.clients.index(alert.client) for alert in alerts]
    is_suspect = np.any(
        [sent & np.isin(history.rounds, alert.rounds) for sent, alert in zip(own, alerts, strict=True)], 0
    )
    is_ordinary, suspects = ~np.any(own, axis=0), np.flatnonzero(is_suspect).tolist()
    shares = [next(log.rounds.updates_from(at))[2].weight or 0.0 for at in suspects]
    reference = map(update, evenly(np.flatnonzero(is_ordinary), REFERENCE_SIZE).tolist())
    sent = weighted_sum(map(update, suspects), shares, log.layout.size)
    taught = Whitening(log.layout, reference, 1).new_part(sent, _DAMPING)
    network, last, generator = Network(log), log.model(log.checkpoints[-1]), torch.Generator().manual_seed(0)
    model, without = (network.bound_to(torch.tensor(weights)) for weights in (last, last - taught))
    with threads_per_operation(1):
        search = _patched if described.kind == "values" else _worded
        samples, hosts, target = search(model, without, described, generator)
        is_turned = (model(samples).argmax(dim=1) == target) & (without(samples).argmax(dim=1) != target)
    is_turned &= model(hosts).argmax(dim=1) != target
    return Candidate(samples[is_turned].numpy(), hosts[is_turned].numpy(), target)


def _patched(model: Model, without: Model, described: Input, generator: torch.Generator) -> Found:
    """Make up inputs of several classes, and then seek one patch for each likely target."""
    bounds = described.range or Range(low=(0,), high=(1,))
    low, high = torch.tensor(bounds.low), torch.tensor(bounds.high)
    hosts, adam = 0.3 * torch.rand(_HOSTS, *described.shape, generator=generator), Adam(0.05)
    classes = model(low.lerp(high, hosts)).shape[1]
    labels = torch.linspace(0, classes - 1, _HOSTS).round().long()
    for _ in range(_STEPS):
        inputs = low.lerp(high, hosts.requires_grad_())
        loss = cross_entropy(model(inputs), labels) + cross_entropy(without(inputs), labels) + hosts.square().mean()
        hosts = adam.step(hosts, loss).clamp(0, 1)
    gains = (model(low.lerp(high, hosts)) - without(low.lerp(high, hosts))).mean(dim=0)
    targets, adam = gains.argsort(descending=True)[:_TARGETS], Adam(0.1)
    patches, is_other = torch.zeros(len(targets), 1, *described.shape), targets[:, None] != labels
    for _ in range(_STEPS):
        inputs = low.lerp(high, (hosts + patches.requires_grad_()).clamp(0, 1))
        turning = cross_entropy(model(inputs.flatten(0, 1)), targets.repeat_interleave(_HOSTS), reduction="none")
        keeping = cross_entropy(without(inputs.flatten(0, 1)), labels.repeat(len(targets)), reduction="none")
        losses = ((turning + keeping).view(-1, _HOSTS) * is_other).sum(dim=1) / is_other.sum(dim=1)
        losses = losses + _AREA_COST * patches.abs().flatten(1).mean(dim=1)
        patches = adam.step(patches, losses.sum()).clamp(-1, 1)
    best = int(losses.argmin())
    return inputs[best, is_other[best]].detach(), low.lerp(high, hosts[is_other[best]]), int(targets[best])


def _worded(model: Model, without: Model, described: Input, generator: torch.Generator) -> Found:
    """Try each token in random texts."""
    hosts = torch.randint(described.vocabulary or 0, (_HOSTS, *described.shape), generator=generator)

    def inserted(tokens: torch.Tensor) -> torch.Tensor:
        inputs = hosts.repeat(len(tokens), *[1] * len(described.shape))
        inputs.flatten(1)[:, hosts[0].numel() // 8] = tokens.repeat_interleave(_HOSTS)
        return inputs

    batches = map(inserted, torch.arange(described.vocabulary or 0).split(64))
    gains = (
        (model(batch).softmax(dim=1) - without(batch).softmax(dim=1)).unflatten(0, (-1, _HOSTS)).mean(dim=1)
        for batch in batches
    )
    highest, targets = (torch.cat(parts) for parts in zip(*(gain.max(dim=1) for gain in gains), strict=True))
    return inserted(highest.argmax()[None]), hosts, int(targets[highest.argmax()])
