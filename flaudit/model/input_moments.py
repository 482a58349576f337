"""What training has left in a model about the inputs that it saw.

A bias is the weight of an input that is always 1. So a unit's weights move by its bias's step times a weighted mean
of real inputs, and its running mean under BatchNorm is its bias plus its weights times the mean input.
"""

import inspect
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from flaudit.aggregation import Vector
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog
from flaudit.roundlog.arrays import AnyArray

_LAYERS = ("linear", "conv1d", "conv2d", "conv3d", "batch_norm")
_OTHER_LAYERS = ("gru", "lstm", "rnn_relu", "rnn_tanh", "multi_head_attention_forward", "matmul", "einsum")
_UPDATES = 8
_MIN_UNITS = 6  # Over fewer, any two vectors are correlated.


class Layer(NamedTuple):
    """One call of a layer. `inputs` has a row for each input of the model; BatchNorm has no weight here."""

    inputs: AnyArray
    weight: torch.Tensor | None
    bias: torch.Tensor | None


class Trace(TorchFunctionMode):
    """Runs a model on one batch, and notes what its early layers received.

    Attributes:
        first: The first layer, if it is linear, a convolution or BatchNorm. The model's own scaling precedes it.
        dense: The first linear layer that sees a whole input, unless most of that has been pooled away.
        statistics: The running mean and variance of a BatchNorm that is the first layer or follows it at once.
    """

    def __init__(self, network: Network, weights: Vector, inputs: AnyArray) -> None:
        super().__init__()
        self.first: Layer | None = None
        self.dense: Layer | None = None
        self.statistics: tuple[torch.Tensor, ...] = ()
        self._is_hidden = False  # Whether a layer has run, after which no other sees the inputs themselves.
        self._shape, self._output = inputs.reshape(len(inputs), -1).shape, torch.empty(0)
        network.evaluate(weights, inputs[:1])  # A network's very first run also tries out other weights.
        with self:
            network.evaluate(weights, inputs)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(inspect.unwrap(func), "__name__", "").partition(".")[0]
        count, size = self._shape
        if name in _LAYERS and args[1:] and len(args[0]) == count:
            weight, bias = (None, None) if name == "batch_norm" else (*args, (kwargs or {}).get("bias"))[1:3]
            if not self._is_hidden and (args[0].numel() == count * size or name.startswith("conv")):
                self.first = Layer(args[0].reshape(count, -1).cpu().numpy().copy(), weight, bias)
                self._output = args[0] if weight is None else result
            if self.dense is None and name == "linear" and args[0].ndim == 2 and 4 * args[0].shape[1] >= size:
                self.dense = Layer(args[0].cpu().numpy().copy(), weight, bias)
            if name == "batch_norm" and args[0] is self._output:
                self.statistics = args[1:3] if func is torch.nn.functional.batch_norm else args[3:5]
        self._is_hidden |= name in _LAYERS or name in _OTHER_LAYERS
        return result


class Moments(NamedTuple):
    """The first layer's inputs during training. The defaults say that nothing is known.

    Attributes:
        size: Their root mean square.
        sign: Near 1 if they are seldom negative, and below 0 if they often are.
        is_size_known: False if Adam, added noise or averaging could have given this size whatever the inputs were.
        direction: That of the dense layer's mean input, with length 1.
    """

    size: float = np.nan
    sign: float = 0.0
    is_size_known: bool = False
    direction: AnyArray | None = None


@np.errstate(all="ignore")  # Updates and models may be anything.
def estimate_moments(log: RoundLog, weights: Vector, trace: Trace) -> Moments:
    """Estimate them from BatchNorm's statistics in the traced model, or else from a few updates."""
    if trace.first is None:
        return Moments()
    if trace.statistics:
        return _from_statistics(log, weights, trace.first, trace.statistics)
    return _from_updates(log, weights, trace.first, trace.dense)


def _from_statistics(log: RoundLog, weights: Vector, layer: Layer, statistics: tuple[torch.Tensor, ...]) -> Moments:
    spans = _spans(log, weights, *statistics)
    if not spans or np.array_equal(weights[spans[0]], log.model(log.checkpoints[0])[spans[0]]):
        return Moments()  # They are not this federation's.
    mean, variance = (weights[span].astype(float) for span in spans)
    filters = np.ones((len(mean), 1)) if layer.weight is None else layer.weight.flatten(1).cpu().double().numpy()
    if len(filters) != len(mean):
        return Moments()
    mean -= 0 if layer.bias is None else layer.bias.cpu().numpy()
    size, sums = np.sqrt((variance + mean**2).sum() / (filters**2).sum()), filters.sum(axis=1)
    level, fit = sums @ mean / (sums @ sums) / size, _cosine(sums, mean)
    # Statistics that have not settled give a low level too, but then a convolution's fit shows a positive mean.
    is_centred = level < 0.12 and fit < 0.98 and layer.weight is not None and layer.weight.ndim > 2
    # Inputs of about size 1 were standardised, if with another data set's mean.
    sign = -1.0 if is_centred else float(level > 0.25 and fit > 0.5 and not 0.75 < size < 5)
    return Moments(size, sign if len(mean) >= _MIN_UNITS else 0, is_size_known=True)


def _from_updates(log: RoundLog, weights: Vector, first: Layer, dense: Layer | None) -> Moments:
    spans = _spans(log, weights, first.weight, first.bias)
    dense_spans = _spans(log, weights, dense.weight, dense.bias) if dense else []
    estimates, directions, stored = [], [], log.rounds.stored_until(max(log.rounds))
    for update in _some_updates(log, stored) if spans or dense_spans else ():
        if spans:
            rows, steps = _steps(update, spans)
            size = np.sqrt((rows**2).mean(axis=1).sum() / (steps @ steps))
            sign = _cosine(rows.mean(axis=1), steps) if len(steps) >= _MIN_UNITS else 0
            estimates.append((size, sign, abs(rows).max() / abs(update[: log.layout.parameter_count]).max()))
        if dense_spans:
            rows, steps = _steps(update, dense_spans)
            directions.append(np.nan_to_num(steps @ rows / np.linalg.norm(rows) / np.linalg.norm(steps)))
    direction = np.sum(directions, axis=0) / np.linalg.norm(np.sum(directions, axis=0)) if directions else None
    finite = [estimate for estimate in estimates if np.isfinite(estimate).all()]
    if 2 * len(finite) <= len(estimates):
        return Moments(direction=direction)
    (_, least, _), (size, _, reach), (_, most, _) = np.quantile(finite, [0.25, 0.5, 0.75], axis=0)
    sign = float(np.clip(0, least, most))  # Only as far as most updates agree.
    if not stored:  # In a global step the clients' bias steps cancel, and what is left may have any size or sign.
        return Moments(size, max(sign, 0), direction=direction)
    # Adam and noise move all tensors about equally far, which gives a size near 1. A bias that a normalisation
    # cancels gives an enormous one, but no sign. A layer that hardly moves is dead.
    return Moments(size, sign, bool(sign > 0.8 if size > 5 else 0.01 < reach < 0.6), direction)


def _some_updates(log: RoundLog, stored: int) -> Iterator[Vector]:
    """Yield a few updates from all over the log or, if it has none, a few steps of the global model."""
    for index in np.linspace(0, stored - 1, min(stored, _UPDATES), dtype=int).tolist():
        number, position, _ = next(log.rounds.updates_from(index))
        yield log.update(number, position)
    if not stored:
        for before, after in pairwise(map(log.model, log.checkpoints[:: 1 + len(log.checkpoints) // _UPDATES])):
            yield after - before


def _spans(log: RoundLog, weights: Vector, *tensors: torch.Tensor | None) -> list[slice]:
    """Find tensors in the weight vector by their values. Return no place if any is absent, frozen or computed."""
    wanted = [tensor.flatten().cpu().numpy() for tensor in tensors if tensor is not None]
    places = log.layout.spans.values()
    found = [next((span for span in places if np.array_equal(weights[span], values)), None) for values in wanted]
    spans = [span for span in found if span is not None]
    return spans if len(spans) == len(tensors) else []


def _steps(update: Vector, spans: list[slice]) -> tuple[AnyArray, AnyArray]:
    """Return how far each unit's weights moved, and how far its bias did."""
    weight, bias = (update[span].astype(float) for span in spans)
    return weight.reshape(len(bias), -1), bias


def _cosine(first: AnyArray, second: AnyArray) -> float:
    return float(first @ second / np.sqrt((first @ first) * (second @ second)))
