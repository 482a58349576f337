"""One round of a real run on its way into a log: from what clients sent and claimed to updates and weights."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import Literal

import numpy as np
from pydantic import JsonValue

from flaudit.aggregation import Aggregation, Vector, length
from flaudit.errors import InvalidInputError
from flaudit.roundlog.arrays import AnyArray, as_float32
from flaudit.roundlog.intake import delta_of
from flaudit.roundlog.layout import State
from flaudit.roundlog.replay import excerpt
from flaudit.roundlog.schema import Array, Participant
from flaudit.roundlog.writer import LogWriter


@dataclass
class Reply:
    """What is known of one client in a round that has not ended.

    Attributes:
        claim: The weight that it reported, if any; without one it counts as 1.
        scale: What the server's clipping multiplied its update by, if that is not what `clip_norm` gives.
        effective_weight: What the server multiplied its update by, if that is not its share of the claims.
        omitted: The model's tensors that it did not send.
        excerpt: Some of its update's coordinates, enough to check the server's rule.
    """

    status: Literal["aggregated", "rejected", "no-reply"] = "aggregated"
    claim: float | None = None
    scale: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    effective_weight: float | None = None
    client: str = ""
    omitted: Collection[str] = ()
    update: Array | None = None
    length: float = 0.0
    excerpt: Vector = field(default_factory=lambda: np.empty(0, np.float32))


class OpenRound:
    """Stores each update at once, and works out the weights when the round is committed.

    Attributes:
        replies: By their positions in the round's record.
        source: The round's provenance.
        notes: What an analyst should know, which goes into the source.
        is_attendance_known: Whether a round without replies means that nobody was asked.
    """

    def __init__(self, writer: LogWriter, aggregation: Aggregation, number: int) -> None:
        self.number, self.is_attendance_known = number, False
        self.replies: list[Reply] = []
        self.source: dict[str, JsonValue] = {}
        self.notes: list[str] = []
        self._first_positions: dict[str, int] = {}
        self._writer, self._aggregation, self._count = writer, aggregation, writer.layout.parameter_count

    def add(self, client: str, reply: Reply) -> int:
        """Note a reply beside the client's earlier ones, or in place of its silence, and return its position."""
        reply.client, position = client, self._first_positions.setdefault(client, len(self.replies))
        if position < len(self.replies):
            if reply.status == "no-reply":
                return position
            if self.replies[position].status != "no-reply":
                if self._writer.version == "1.0":
                    raise InvalidInputError(f"client {client!r} replied twice, which a log of version 1.0 cannot hold")
                position = len(self.replies)
        self.replies[position : position + 1] = [reply]
        return position

    def store(self, position: int, delta: AnyArray) -> None:
        """Store the update of a reply, in place of any that it has."""
        reply, parameters = self.replies[position], delta[: self._count]
        reply.update = None  # A write that fails leaves nothing.
        reply.update = self._writer.put_update(self.number, position, delta)
        reply.length, reply.excerpt = length(as_float32(parameters)), excerpt(parameters)

    def stored(self, position: int) -> AnyArray:
        """Read the update of a reply back."""
        if (described := self.replies[position].update) is None:
            raise ValueError(f"no update is stored at position {position}")
        return self._writer.read_update(self.number, position, described)

    def drop_updates(self) -> None:
        """Remove the round's arrays, and keep who took part."""
        self._writer.discard(self.number)
        for reply in self.replies:
            reply.update = None

    def weights(self) -> dict[int, float]:
        """Return the effective weight of each reply that counts: by default its share of the claims, once clipped."""
        settings, weights = self._aggregation, {}
        accepted = {position: reply for position, reply in enumerate(self.replies) if reply.status == "aggregated"}
        is_even = settings.rule in ("median", "trimmed-mean")
        claims = [1.0 if is_even or reply.claim is None else reply.claim for reply in accepted.values()]
        total = sum(claims) or math.inf
        for (position, reply), claim in zip(accepted.items(), claims, strict=True):
            clipping = min(1.0, (settings.clip_norm or math.inf) / reply.length) if 0 < reply.length < math.inf else 1.0
            share = claim / total * (clipping if reply.scale is None else reply.scale)
            weights[position] = share if reply.effective_weight is None else float(reply.effective_weight)
        return {position: weight for position, weight in weights.items() if weight and math.isfinite(weight)}

    def participants(self) -> list[Participant]:
        """Return everyone's entry for the round's record."""
        weights = self.weights()
        return [
            Participant(
                client=reply.client,
                status="rejected" if reply.status == "aggregated" and position not in weights else reply.status,
                weight=weights.get(position),
                claimed_weight=reply.claim if math.isfinite(reply.claim or 0) else None,
                update=reply.update,
                metrics={name: value for name, value in reply.metrics.items() if math.isfinite(value)} or None,
            )
            for position, reply in enumerate(self.replies)
        ]

    def commit(self, before: State | None, after: State | None, time: datetime | None, gap: str | None = None) -> None:
        """Finish the round."""
        notes: list[JsonValue] = [*self.notes]
        if (aggregate := self._common_update()) is not None:
            self.drop_updates()
            notes.append("all clients' updates are the same, as under secure aggregation, so only that one is kept")
        # One tensor that is not finite soon spoils all the others, so only the first is named.
        notes += [*self._update_notes(before, after), *islice(self._model_notes(after) if after else (), 1)]
        participants = self.participants() if self.replies or self.is_attendance_known else None
        source = self.source | ({"notes": notes} if notes else {}) or None
        self._writer.commit(self.number, after, participants, time=time, aggregate=aggregate, gap=gap, source=source)

    def _common_update(self) -> AnyArray | None:
        accepted = {reply.client: at for at, reply in enumerate(self.replies) if reply.status == "aggregated"}
        sent = (reply.update for reply in self.replies if reply.update or reply.status == "aggregated")
        digests = {update and update.sha256 for update in sent}
        is_common = len(accepted) > 1 and len(digests) == 1 and None not in digests
        return np.array(self.stored(min(accepted.values()))) if is_common else None

    @np.errstate(over="ignore", invalid="ignore")
    def _update_notes(self, before: State | None, after: State | None) -> list[str]:
        stored = [reply for reply in self.replies if reply.update]
        notes = [f"the update of {reply.client!r} is not finite" for reply in stored if not reply.length < math.inf]
        if before is None or after is None or sum(reply.status == "aggregated" for reply in stored) < 2:
            return notes
        start = excerpt(before.values[: self._count])
        step = delta_of(excerpt(after.values[: self._count]), "weights", start)
        is_parallel = (abs(reply.excerpt @ start) > 0.9 * length(reply.excerpt) * length(start) for reply in stored)
        if not self._aggregation.can_replay and all(is_parallel):
            notes.append("every update is nearly the global model or its opposite; check the declared payload")
        is_average = self._aggregation.rule in ("mean", "unknown")
        return notes + [
            f"the model of {reply.client!r} is the new global one; "
            "the server may have averaged into that client's tensors"
            for reply in stored
            if is_average and step.any() and np.array_equal(step, reply.excerpt)
        ]

    def _model_notes(self, model: State) -> Iterator[str]:
        layout = self._writer.layout
        for tensor in (tensor for tensor in layout.moving if tensor.role != "counter"):
            values = model.values[layout.spans[tensor.name]]
            if not np.isfinite(values).all():
                yield f"the global model's {tensor.name!r} is not finite"
            elif tensor.name.endswith("running_var") and (values < 0).any():
                yield f"the global model's variance {tensor.name!r} is negative"
