"""One round of a real run on its way into a log: from what clients sent and claimed to updates and weights."""

import math
import uuid
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import numpy as np
from pydantic import JsonValue

from flaudit.aggregation import Aggregation, Vector, length
from flaudit.errors import InvalidInputError
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.layout import State
from flaudit.roundlog.replay import excerpt
from flaudit.roundlog.schema import Array, Participant
from flaudit.roundlog.writer import LogWriter

Payload = Literal["weights", "delta", "negative-delta"]


def delta_of(values: AnyArray, payload: Payload, start: AnyArray) -> AnyArray:
    """Return new minus old, from a client's vector and the one that it started from."""
    if payload != "weights":
        return values if payload == "delta" else -values
    with np.errstate(over="ignore", invalid="ignore"):
        exact = np.float64 if values.dtype == np.float64 else np.float32
        delta: AnyArray = np.asarray(values, exact) - np.asarray(start, exact)
    return delta


def _is_parallel(update: Vector, model: Vector) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        return abs(float(update @ model)) > 0.9 * length(update) * length(model)


@dataclass
class Reply:
    """What is known of one client in the round.

    Attributes:
        claim: The weight that it reported, if any; without one it counts as 1.
        scale: What the server's clipping multiplied its update by, if that is not what `clip_norm` gives.
        excerpt: Some of its update's coordinates, enough to check the server's rule.
    """

    status: Literal["aggregated", "rejected", "no-reply"] = "aggregated"
    claim: float | None = None
    scale: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    update: Array | None = None
    length: float = 0.0
    excerpt: Vector | None = None


class OpenRound:
    """Stores each update at once, and works out the weights when the round is committed.

    Attributes:
        replies: In the order of their positions. A client's first is under its id; `add` gives keys to later ones.
        source: The round's provenance. Its `notes` list what an analyst should know.
    """

    def __init__(self, writer: LogWriter, aggregation: Aggregation, number: int) -> None:
        self.number = number
        self.replies: dict[str, Reply] = {}
        self.source: dict[str, JsonValue] = {}
        self._senders: dict[str, str] = {}  # Of the replies whose key is no client's id.
        self._writer, self._aggregation = writer, aggregation
        self._count = writer.layout.parameter_count
        self._common: AnyArray | None = None  # The update, for as long as all are the same.

    def add(self, client: str, reply: Reply) -> str:
        """Note a reply beside the client's earlier ones, or in place of its silence, and return its key."""
        key, known = client, self.replies.get(client)
        if known is not None and reply.status == "no-reply":
            return key
        if known is not None and known.status != "no-reply":
            if self._writer.version == "1.0":
                raise InvalidInputError(f"client {client!r} replied twice, which a log of version 1.0 cannot hold")
            key = uuid.uuid4().hex
            self._senders[key] = client
        self.replies[key] = reply
        return key

    def store(self, key: str, delta: AnyArray) -> None:
        """Store the update of an entry of `replies`."""
        reply = self.replies[key]
        if self._aggregation.secure:
            return
        reply.update = self._writer.put_update(self.number, list(self.replies).index(key), delta)
        reply.length, reply.excerpt = self._length(delta), excerpt(delta[: self._count])
        self._common = (
            delta if len({reply.update.sha256 for reply in self.replies.values() if reply.update}) == 1 else None
        )

    def drop_updates(self) -> None:
        """Remove the round's arrays, and keep who took part."""
        self._writer.discard(self.number)
        self._common = None
        for reply in self.replies.values():
            reply.update = None

    def participants(self) -> list[Participant]:
        """Return everyone with their effective weight: their share of the claims, times any clipping."""
        settings = self._aggregation
        claims = {
            client: 1.0 if reply.claim is None or settings.rule in ("median", "trimmed-mean") else reply.claim
            for client, reply in self.replies.items()
            if reply.status == "aggregated"
        }
        total, participants = sum(claims.values()), []
        for client, reply in self.replies.items():
            clipping = min(1.0, (settings.clip_norm or math.inf) / reply.length) if 0 < reply.length < math.inf else 1.0
            weight = claims.get(client, 0.0) / (total or math.inf) * (clipping if reply.scale is None else reply.scale)
            counts = weight != 0 and math.isfinite(weight)
            participants.append(
                Participant(
                    client=self._sender(client),
                    status="rejected" if reply.status == "aggregated" and not counts else reply.status,
                    weight=weight if counts else None,
                    claimed_weight=reply.claim if math.isfinite(reply.claim or 0) else None,
                    update=reply.update,
                    metrics={name: value for name, value in reply.metrics.items() if math.isfinite(value)} or None,
                )
            )
        return participants

    def commit(self, before: State | None, after: State | None, time: datetime | None, gap: str | None = None) -> None:
        """Finish the round. If nobody was named, who took part is unknown."""
        notes: list[JsonValue] = []
        accepted = {key: reply.update for key, reply in self.replies.items() if reply.status == "aggregated"}
        aggregate = self._common if len(set(map(self._sender, accepted))) > 1 and all(accepted.values()) else None
        if aggregate is not None:
            self.drop_updates()
            notes.append("all clients' updates are the same, as under secure aggregation, so only that one is kept")
        notes += self._update_notes(before, after) + self._model_notes(after)
        self._writer.commit(
            self.number,
            after,
            self.participants() if self.replies else None,
            time=time,
            aggregate=aggregate,
            gap=gap,
            source=self.source | ({"notes": notes} if notes else {}) or None,
        )

    def _sender(self, key: str) -> str:
        return self._senders.get(key, key)

    def _update_notes(self, before: State | None, after: State | None) -> list[str]:
        stored = {client: reply for client, reply in self.replies.items() if reply.update is not None}
        notes = [
            f"the update of {self._sender(name)!r} is not finite"
            for name, reply in stored.items()
            if not reply.length < math.inf
        ]
        if before is None or after is None or sum(reply.status == "aggregated" for reply in stored.values()) < 2:
            return notes
        start = excerpt(before.values[: self._count])
        step = delta_of(excerpt(after.values[: self._count]), "weights", start)
        excerpts = [np.asarray(reply.excerpt) for reply in stored.values()]
        if not self._aggregation.can_replay and all(_is_parallel(sampled, start) for sampled in excerpts):
            notes.append("every update is nearly the global model or its opposite; check the declared payload")
        is_average = self._aggregation.rule in ("mean", "unknown")
        return notes + [
            f"the model of {self._sender(client)!r} is the new global one; "
            "the server may have averaged into that client's tensors"
            for client, reply in stored.items()
            if is_average and step.any() and np.array_equal(step, np.asarray(reply.excerpt))
        ]

    def _model_notes(self, model: State | None) -> list[str]:
        notes = []
        for tensor in self._writer.layout.tensors if model else ():
            if model and tensor.role in ("parameter", "buffer") and tensor.tied_to is None:
                values = model.values[self._writer.layout.spans[tensor.name]]
                if not np.isfinite(values).all():
                    notes.append(f"the global model's {tensor.name!r} is not finite")
                elif tensor.name.endswith("running_var") and (values < 0).any():
                    notes.append(f"the global model's variance {tensor.name!r} is negative")
        return notes[:1]  # One such tensor soon spoils all the others.

    def _length(self, vector: AnyArray) -> float:
        with np.errstate(over="ignore"):
            return length(np.asarray(vector[: self._count], np.float32))
