"""Training the default CNN on a CPU, with its gradients written out. They are autograd's, up to rounding.

A step makes few calls, so threads seldom wait for Python's lock.
"""

import numpy as np
import torch
from torch import nn

from flaudit.aggregation import Vector
from flaudit.datasets import Examples
from flaudit.roundlog import Layout
from flaudit.simulation import kernels
from flaudit.simulation.training import Loss, Trainer

_IN_CACHE = 64  # Images.


class CnnTrainer(Trainer):
    """For the `cnn` architecture and cross-entropy."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        super().__init__(model, layout, torch.contiguous_format)
        self._normalise = next(self.model.children()).forward
        arrays = [parameter.detach().numpy() for parameter in self._parameters]
        self._first, self._second, self._hidden, self._head = zip(arrays[::2], arrays[1::2], strict=True)

    @np.errstate(all="ignore")  # The server says when training has diverged.
    def logits(self, inputs: Vector) -> Vector:
        """Return the loaded model's logits. Several threads may call this at once."""
        batches = np.split(inputs, range(_IN_CACHE, len(inputs), _IN_CACHE))
        return np.concatenate([self._forward(batch)[-1] for batch in batches])

    def _forward(self, inputs: Vector) -> tuple["Block", "Block", Vector, Vector, Vector]:
        first = Block(self._normalise(inputs), *self._first)
        second = Block(first.outputs, *self._second)
        features = second.outputs.reshape(len(inputs), -1)
        hidden = np.maximum(features @ self._hidden[0].T + self._hidden[1], 0)
        return first, second, features, hidden, hidden @ self._head[0].T + self._head[1]

    @np.errstate(all="ignore")
    def _gradients(self, loss_of: Loss, batch: Examples) -> tuple[float, tuple[torch.Tensor, ...]]:
        first, second, features, hidden, logits = self._forward(batch.inputs)
        count = len(logits)
        logits -= logits.max(axis=1, keepdims=True)
        odds, right = np.exp(logits), (np.arange(count), batch.labels)
        totals = odds.sum(axis=1)
        loss = float((np.log(totals) - logits[right]).sum()) / count

        odds[right] -= totals
        to_logits = odds / (count * totals[:, None])
        to_hidden = (to_logits @ self._head[0]) * (hidden > 0)
        to_first, *of_second = second.backward(to_hidden @ self._hidden[0], to_inputs=True)
        _, *of_first = first.backward(to_first, to_inputs=False)
        of_linear = to_hidden.T @ features, to_hidden.sum(axis=0), to_logits.T @ hidden, to_logits.sum(axis=0)
        return loss, tuple(map(torch.from_numpy, (*of_first, *of_second, *of_linear)))


class Block:
    """One pass through a padded 5x5 convolution, pooling and ReLU."""

    def __init__(self, inputs: Vector, weight: Vector, bias: Vector) -> None:
        self._inputs, self._weight = np.ascontiguousarray(inputs), weight
        count, _, height, width = inputs.shape
        self.outputs = np.empty((count, len(weight), (height + 1) // 2, (width + 1) // 2), np.float32)
        self._winners = np.empty(self.outputs.shape, np.uint8)
        kernels.forward(self._inputs, weight, bias, self.outputs, self._winners)

    def backward(self, gradient: Vector, *, to_inputs: bool) -> tuple[Vector, Vector, Vector]:
        """Return the gradients of the inputs, if asked for, the weight and the bias."""
        passed = np.empty_like(self._inputs if to_inputs else self._inputs[:0])
        own = kernels.backward(self._inputs, self._weight, self._winners, gradient.reshape(self.outputs.shape), passed)
        return passed, *own
