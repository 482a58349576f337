"""Storing updates as the server applied them, where it weighted some tensors apart from the rest.

A log has one weight for each update. So a tensor that the server ignored becomes zero, and one that it averaged over
its senders only is multiplied up. The round's source keeps each factor, which is called the tensor's gain.
"""

from copy import deepcopy

import numpy as np

from flaudit.aggregation import Aggregation, ServerOptimizer, Vector, combine, length
from flaudit.roundlog.arrays import ROUNDING, AnyArray, as_float32
from flaudit.roundlog.intake import delta_of
from flaudit.roundlog.layout import Layout, State
from flaudit.roundlog.open_round import OpenRound

_ROUNDING_STEPS = 16  # A server that sums in the model's own type rounds at every client.


class TensorGains:
    """Follows a server from round to round, and tells from each new global model what it did with each parameter."""

    def __init__(self, settings: Aggregation, layout: Layout) -> None:
        self._settings, self._layout, self._count = settings, layout, layout.parameter_count
        self._spans = {tensor.name: layout.spans[tensor.name] for tensor in layout.moving if tensor.role == "parameter"}
        self._optimizer = ServerOptimizer(settings, self._count)

    @np.errstate(over="ignore", invalid="ignore")
    def apply(self, current: OpenRound, before: State | None, after: State | None) -> None:
        """Correct a round's stored updates by each gain without which they would not explain its step."""
        settings, weights = self._settings, current.weights()
        stored = [update for position in weights if (update := current.replies[position].update)]
        if settings.rule == "unknown" or not weights or len(stored) < len(weights):
            return
        gains = self._possible(current, weights, before.values, after.values) if before and after else {}
        if not gains and settings.optimizer == "sgd":
            return  # There are no moments to follow.
        updates = (current.stored(position)[: self._count] for position in weights)
        aggregate = combine(settings, updates, [*weights.values()], self._count)
        if gains and before and after:
            coarsest = max(ROUNDING[after.values.dtype.name], min(ROUNDING[update.dtype] for update in stored))
            gains = self._confirmed(gains, aggregate, before.values, after.values, coarsest)
        self._optimizer.step(self._multiplied(aggregate, gains))
        for position in weights if gains else ():
            current.store(position, self._multiplied(current.stored(position), gains))
        current.source |= {"tensor_gains": dict(gains)} if gains else {}

    def _possible(
        self, current: OpenRound, weights: dict[int, float], start: AnyArray, end: AnyArray
    ) -> dict[str, float]:
        """Return 0 for each parameter that stood still, and a gain for each that only some of the clients sent."""
        still = {name for name, span in self._spans.items() if np.array_equal(start[span], end[span])}
        if len(still) == len(self._spans):
            return {}  # More likely the old model, passed by mistake, than a server that ignores everything.
        gains, total = {}, sum(weights.values())
        for name in self._spans:
            sent = sum(weight for position, weight in weights.items() if name not in current.replies[position].omitted)
            if sent and (name in still or (sent != total and self._settings.sums_updates)):
                gains[name] = 0.0 if name in still else total / sent
        return gains

    def _confirmed(
        self, gains: dict[str, float], aggregate: Vector, start: AnyArray, end: AnyArray, precision: float
    ) -> dict[str, float]:
        """Every rule and optimizer works by coordinate, so one trial with all the gains tests each of them."""
        as_sent = deepcopy(self._optimizer).step(aggregate)
        corrected = deepcopy(self._optimizer).step(self._multiplied(aggregate, gains))
        confirmed, precision = {}, max(precision, self._layout.precision, ROUNDING["float32"])
        for name, gain in gains.items():
            span = self._spans[name]
            step = as_float32(delta_of(end[span], "weights", start[span]))
            rounding = precision * length(as_float32(end[span]))
            miss, corrected_miss = length(as_sent[span] - step), length(corrected[span] - step)
            if miss > max(rounding, 2 * corrected_miss) and corrected_miss <= _ROUNDING_STEPS * rounding + 1e-3 * miss:
                confirmed[name] = gain
        return confirmed

    def _multiplied(self, vector: AnyArray, gains: dict[str, float]) -> AnyArray:
        result = np.array(vector)
        for name, gain in gains.items():
            result[self._spans[name]] = gain * vector[self._spans[name]] if gain else 0
        return result
