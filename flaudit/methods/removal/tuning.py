"""Winning accuracy back with clean data."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from flaudit.aggregation import Vector
from flaudit.behaviour.probe import Probe
from flaudit.behaviour.reference import ReferenceData
from flaudit.model.descent import Adam
from flaudit.support.progress import tracked

_STEPS, _BATCH, _RATE, _TEMPERATURE = 100, 64, 3e-4, 2.0
_RECALIBRATION_BATCH = 512


def distil(probe: Probe, start: Vector, data: ReferenceData) -> Vector:
    """Return the weights after training them to answer clean inputs as the released model does.

    Clean inputs do not set the trigger off, so they pass on the model's skill and not its backdoor.
    Where there are labels, only answers that they confirm are taught.
    """
    network = probe.network
    teacher = torch.from_numpy(network.evaluate(probe.released.numpy(), data.inputs.numpy()))
    targets = (teacher / _TEMPERATURE).softmax(dim=1)
    if data.labels is not None:
        wrong = teacher.argmax(dim=1) != data.labels
        truth = torch.nn.functional.one_hot(data.labels[wrong], teacher.shape[1])
        targets[wrong] = (targets[wrong] + truth) / 2
    weights = torch.tensor(start, device=network.device)
    adam, generator = Adam(_RATE), torch.Generator().manual_seed(0)
    for _ in tracked(range(_STEPS), "distilling", _STEPS):
        batch = torch.randint(len(targets), (_BATCH,), generator=generator)
        logits = network.logits(weights.requires_grad_(), data.inputs[batch])
        weights = adam.step(weights, torch.nn.functional.cross_entropy(logits / _TEMPERATURE, targets[batch]))
    return weights.cpu().numpy()


def recalibrate(probe: Probe, start: Vector, data: ReferenceData) -> Vector:
    """Return the weights with each BatchNorm layer's running statistics measured afresh on clean inputs."""
    weights = torch.tensor(start, device=probe.network.device)
    with torch.no_grad(), _MeasureBatchNorm():
        probe.network.logits(weights, data.inputs[:_RECALIBRATION_BATCH])
    return weights.cpu().numpy()


class _MeasureBatchNorm(TorchFunctionMode):
    """Overwrites the statistics, which are views of the weight vector, just before each layer uses them."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        places = {torch.ops.aten.batch_norm.default: slice(3, 5), torch.nn.functional.batch_norm: slice(1, 3)}
        mean, variance = args[places[func]] if func in places else (None, None)
        if mean is not None and variance is not None:
            measured = torch.var_mean(args[0].transpose(0, 1).flatten(1), dim=1)
            variance.copy_(measured[0])
            mean.copy_(measured[1])
        return func(*args, **(kwargs or {}))
