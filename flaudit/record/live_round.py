"""A round that is being recorded, whose record must say what the server really did with each reply."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from flaudit.aggregation import Aggregation, length, weighted_sum
from flaudit.record.folder import LiveFolder
from flaudit.roundlog import State, names
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.open_round import OpenRound, Reply, delta_of
from flaudit.roundlog.schema import Participant

_ROUNDING_STEPS = 16  # A server that sums in the model's own type rounds at every client.


@dataclass
class LiveReply(Reply):
    """A reply in a round that has not ended.

    Attributes:
        effective_weight: What the server multiplied the update by, if that is not its share of the claims.
        omitted: The model's tensors that it did not send.
    """

    effective_weight: float | None = None
    omitted: frozenset[str] = frozenset()


class LiveRound(OpenRound):
    """An open round that can still be corrected by what the server turns out to have done.

    Attributes:
        is_attendance_known: Whether a round without replies means that nobody was asked.
    """

    def __init__(self, folder: LiveFolder, aggregation: Aggregation, number: int) -> None:
        super().__init__(folder.writer, aggregation, number)
        self.is_attendance_known = False
        self._folder = folder

    def participants(self) -> list[Participant]:
        """Return everyone, with the effective weights that are known in place of their shares."""
        participants = super().participants()
        for position, reply in enumerate(self.replies.values()):
            weight = reply.effective_weight if isinstance(reply, LiveReply) else None
            if weight is not None and reply.status == "aggregated":
                counts = weight != 0 and math.isfinite(weight)
                facts = {"status": "aggregated" if counts else "rejected", "weight": float(weight) if counts else None}
                participants[position] = participants[position].model_copy(update=facts)
        return participants

    def commit(self, before: State | None, after: State | None, time: datetime | None, gap: str | None = None) -> None:
        """Finish the round."""
        if self.is_attendance_known and not self.replies:
            self._writer.commit(self.number, after, (), time=time, gap=gap, source=self.source or None)
        else:
            super().commit(before, after, time, gap)

    def apply_tensor_gains(self, before: State, after: State) -> None:
        """Store the updates as the server applied them, where it weighted some tensors apart from the rest.

        A log has one weight for each update. So a tensor that the server ignored becomes zero, and one that it
        averaged over its senders only is multiplied up. The round's source keeps each factor.
        """
        counted = {
            key: participant.weight
            for key, participant in zip(self.replies, self.participants(), strict=True)
            if participant.weight is not None
        }
        if not (self._aggregation.sums_updates and counted and all(self.replies[key].update for key in counted)):
            return
        with np.errstate(over="ignore", invalid="ignore"):
            gains = dict(self._tensor_gains(counted, before.values, after.values))
            for key in counted if gains else ():
                update = np.array(self._stored(key), np.result_type(before.values.dtype, np.float32))
                for name, gain in gains.items():
                    span = self._writer.layout.spans[name]
                    update[span] = gain * update[span] if gain else 0
                self.store(key, update)
        if gains:
            self.source["tensor_gains"] = dict(gains)

    def _tensor_gains(self, weights: dict[str, float], start: AnyArray, end: AnyArray) -> Iterator[tuple[str, float]]:
        """Yield a factor for each parameter whose step the updates explain only when they are multiplied by it."""
        layout, settings = self._writer.layout, self._aggregation
        spans = {tensor.name: layout.spans.get(tensor.name) for tensor in layout.tensors if tensor.role == "parameter"}
        if np.array_equal(start[: layout.parameter_count], end[: layout.parameter_count]):
            return  # More likely the old model, passed by mistake, than a server that ignores everything.
        updates: list[AnyArray] = []
        for name, span in spans.items():
            sent = sum(weight for key, weight in weights.items() if name not in _omitted(self.replies[key]))
            if span is None or not sent:
                continue
            gain = 0.0 if np.array_equal(start[span], end[span]) else sum(weights.values()) / sent
            if gain == 1 or (gain and settings.optimizer != "sgd"):
                continue
            updates = updates or [self._stored(key) for key in weights]
            parts = (np.asarray(update[span], np.float32) for update in updates)
            as_sent = settings.learning_rate * weighted_sum(parts, weights.values(), span.stop - span.start)
            step = np.asarray(delta_of(end[span], "weights", start[span]), np.float32)
            rounding = max(layout.precision, 2.0**-23) * length(np.asarray(end[span], np.float32))
            miss, corrected_miss = length(as_sent - step), length(gain * as_sent - step)
            if miss > max(rounding, 2 * corrected_miss) and corrected_miss <= _ROUNDING_STEPS * rounding + 1e-3 * miss:
                yield name, gain

    def _stored(self, key: str) -> AnyArray:
        described = self.replies[key].update
        if described is None:
            raise ValueError(f"no update is stored for {key!r}")
        return self._folder.read(names.update(self.number, list(self.replies).index(key)), described)


def _omitted(reply: Reply) -> frozenset[str]:
    return reply.omitted if isinstance(reply, LiveReply) else frozenset()
