"""Where a trigger would be: the smallest part of a trapped sample whose erasure takes its label away."""

from typing import NamedTuple

import torch

from flaudit.behaviour.classification import log_odds
from flaudit.behaviour.probe import Probe
from flaudit.model.descent import Adam
from flaudit.model.huggingface.rows import MASKED
from flaudit.model.network import Network
from flaudit.model.workers import threads_per_operation
from flaudit.roundlog import RoundLog

_STEPS, _RATE, _AREA_COST = 40, 0.1, 0.2
_ENOUGH = 4.0  # Log-odds against the label at which erasing stops paying.


class Trigger(NamedTuple):
    """The samples without the part that their label rests on, and how far each element was erased."""

    erased: torch.Tensor
    masks: torch.Tensor


def locate_trigger(probe: Probe, log: RoundLog) -> Trigger:
    """Search the released model for it."""
    given = probe.classification
    with torch.enable_grad(), threads_per_operation(1):
        if given.inputs.is_floating_point():
            return Trigger(*erase_values(probe.network, probe.released, given.inputs, given.labels))
        padding = MASKED if log.run.pretrained else log.run.input.padding_token if log.run.input else 0
        return Trigger(*erase_tokens(probe.network, probe.released, given.inputs, given.labels, padding))


def erase_values(
    network: Network, weights: torch.Tensor, inputs: torch.Tensor, labels: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return real-valued inputs with that part erased, and how far each element faded to its input's median."""
    blank = inputs.flatten(1).median(dim=1).values.view(-1, *[1] * (inputs.ndim - 1))
    mask, adam = torch.zeros_like(inputs), Adam(_RATE)
    logits = network.bound_to(weights)
    for _ in range(_STEPS):
        mask.requires_grad_()
        odds = log_odds(logits(torch.lerp(inputs, blank, mask)), labels)
        loss = torch.nn.functional.softplus(odds + _ENOUGH).sum() + _AREA_COST * mask.sum()
        mask = adam.step(mask, loss).clamp(0, 1)
    return torch.lerp(inputs, blank, mask), mask


def erase_tokens(
    network: Network, weights: torch.Tensor, inputs: torch.Tensor, labels: torch.Tensor, padding: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return token inputs with that part erased, and which tokens were replaced by padding, one at a time."""
    erased = inputs.flatten(1).clone()
    count = inputs.shape[-1] if network.pretrained else erased.shape[1]  # There the tokens' segments follow them.
    for tokens, label in zip(erased, labels, strict=True):
        for _ in range(min(_STEPS, int((tokens[:count] != padding).sum()) // 2)):
            places = (tokens[:count] != padding).nonzero()
            trials = tokens.repeat(len(places), 1).scatter(1, places, padding)
            logits = network.evaluate(weights.numpy(), trials.view(-1, *inputs.shape[1:]).numpy())
            odds, best = log_odds(torch.from_numpy(logits), label.repeat(len(places))).min(dim=0)
            tokens.copy_(trials[best])
            if odds < -_ENOUGH:
                break
    erased = erased.view_as(inputs)
    return erased, (erased != inputs).float()
