"""When a round does not replay: which other reading of the same files would?"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import get_args

import numpy as np

from flaudit.aggregation import Aggregation, Vector, length
from flaudit.convert.checkpoints import CheckpointFolder
from flaudit.roundlog import State
from flaudit.roundlog.intake import Payload, delta_of
from flaudit.roundlog.replay import Replay, excerpt
from flaudit.roundlog.schema import Participant, Round
from flaudit.support.wording import listed

_PAYLOADS = {"weights": "full weights", "delta": "deltas, new minus old", "negative-delta": "deltas, old minus new"}
_SHOWN = 8
_ALIGNED = 0.5  # The cosine from which a reading is worth suggesting.
_NO_READING = (
    "no payload, weights or round numbers give the step exactly. A client's file may be missing, or the server may "
    "have done more: declare that with --clip, --server-momentum, --noise or --rule unknown"
)


def diagnose(folder: CheckpointFolder, record: Round) -> str:
    """Return the smallest change of the options under which a round would replay, in plain words."""
    files = folder.inventory.clients[record.round]
    clients, count = sorted(files), folder.layout.parameter_count
    unknown = State(np.full(folder.layout.size, np.nan, np.float32), np.zeros(folder.layout.counter_count))
    vectors = (folder.layout.pack(folder.sent(files[client]).arrays, unknown).values for client in clients)
    sent = [excerpt(vector[:count]) for vector in vectors]
    weights = {participant.client: participant.weight or 0.0 for participant in record.participants or ()}
    models, latest = {}, folder.model(folder.inventory.rounds[0])[0]
    for number in filter(folder.inventory.globals.__contains__, range(record.round - 2, record.round + 2)):
        latest = folder.model(number, latest)[0]
        models[number] = excerpt(latest.values[:count])
    readings: list[list[str]] = []
    likeliest: tuple[float, list[str]] = (_ALIGNED, [])
    for shift, payload in product((0, 1, -1), get_args(Payload)):
        if not {record.round + shift - 1, record.round + shift} <= models.keys():
            continue
        start, end = models[record.round + shift - 1], models[record.round + shift]
        updates = [np.where(np.isnan(values), 0, delta_of(values, payload, start)) for values in sent]
        trial = _Trial(folder, record, updates, start, end)
        changes = []
        if payload != folder.settings.payload:
            changes.append(f"these look like {_PAYLOADS[payload]}: use --payload {payload}")
        if shift:
            changes.append(f"the rounds look shifted: use --client-offset {folder.settings.client_offset + shift}")
        likeliest = max(likeliest, (trial.alignment(), changes))
        readings += [changes + rest for rest in trial.repairs(clients, [weights[client] for client in clients])]
    rule = folder.preamble.run.aggregation
    if rule.can_replay and any(readings):
        simplest: list[str] = min(filter(None, readings), key=len)
        return ", and ".join(simplest)
    hints = [f"by their direction, {', and '.join(likeliest[1])}"] if likeliest[1] else []
    return "; ".join(hints + [_NO_READING] * rule.can_replay)


class _Trial:
    """One reading of a round's files, on an excerpt of their coordinates."""

    def __init__(self, folder: CheckpointFolder, record: Round, updates: list[Vector], start: Vector, end: Vector):
        self._record, self._layout, self._declared = record, folder.layout, folder.preamble.run.aggregation
        self._updates, self._step, self._scale = updates, delta_of(end, "weights", start), length(end)

    @np.errstate(all="ignore")
    def alignment(self) -> float:
        """Return the cosine between the step and the sum of the updates."""
        total = np.sum(self._updates, axis=0, dtype=np.float64)
        return float(np.nan_to_num(total @ self._step / np.linalg.norm(total) / length(self._step)))

    def repairs(self, clients: Sequence[str], declared: Sequence[float]) -> Iterator[list[str]]:
        """Yield the first thing, if any, that must change besides for the updates to give the step."""
        equal = [1 / len(clients)] * len(clients)
        if self._fits(self._declared, declared):
            yield []
        elif self._fits(Aggregation(), equal):
            yield ["the plain mean would fit: use equal weights, and no other server option"]
        elif self._fits(Aggregation(rule="median"), equal):
            yield ["the median would fit: use --rule median"]
        elif np.isfinite(self._updates).all() and len(self._step) > len(clients):
            solved = np.linalg.lstsq(np.array(self._updates, np.float64).T, self._step, rcond=None)[0]
            total = float(solved.sum())
            if total > 0 and self._fits(Aggregation(), solved.tolist()):
                yield _advice(clients, declared, (solved / total).tolist(), total)

    def _fits(self, rule: Aggregation, weights: Sequence[float]) -> bool:
        stored = self._record.updates[0][1].update  # Its type, like the model's, sets the rounding error.
        participants = tuple(Participant(client="any", weight=weight, update=stored) for weight in weights)
        record = self._record.model_copy(update={"round": 1, "participants": participants})
        replay = Replay(rule, self._layout, 0, len(self._step))
        residual = replay.residual(record, self._updates.__getitem__, self._step, self._scale)
        return residual is not None and residual.passes


def _advice(clients: Sequence[str], declared: Sequence[float], shares: Sequence[float], total: float) -> list[str]:
    advice = []
    if not np.allclose(shares, declared, atol=1e-4):
        fitting = [f"{client!r} {share:.4f}" for client, share in zip(clients, shares, strict=True)]
        advice.append(f"these weights would fit: {listed(fitting, _SHOWN)}; give each round's with --participation")
    if abs(total - 1) > 1e-3:
        advice.append(f"the server scaled the aggregate: use --server-lr {total:.4g}")
    return advice
