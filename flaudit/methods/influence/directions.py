"""What the method asks of the scan: each change's influence, and each update's resemblance to the leading suspect's."""

from dataclasses import replace

import numpy as np

from flaudit.aggregation import Vector, length, weighted_sum
from flaudit.methods.influence.calibration import MAX_ALPHA, calibration
from flaudit.methods.influence.statistic import (
    DAMPING,
    MIN_CHANGES,
    STRONGEST,
    Measurements,
    least_helping,
    standardised,
)
from flaudit.methods.influence.tracing import measurements_of
from flaudit.model.workers import worker_pool
from flaudit.roundlog import Layout
from flaudit.scan.cache import RowFile
from flaudit.scan.changes import Changes, Indices, Numbers, evenly, steps_of, updates_of
from flaudit.scan.rows import COMPARED, Scan
from flaudit.scan.sketch import layers_of, matrices_of
from flaudit.scan.whitening import REFERENCE_SIZE, Whitening

_COMPARED = 256
"""So many of the most suspect updates are read again for their resemblance, and as many others for its scale."""


class Directions:
    """Derives one question's directions, for which a survey of the log shows what is usual.

    Args:
        survey: Some stretches of the scan. Their rows need not be filled until a direction is asked for.
        file: The question's rows.
        layout: Where the model's matrices lie.
        threads: How many to use.
        has_room: Whether there is room to keep what is usual until the resemblance needs it.
    """

    def __init__(self, survey: Scan, file: RowFile, layout: Layout, threads: int | None, *, has_room: bool) -> None:
        self._file = file
        self._survey, self._layout, self._threads, self._has_room = survey, layout, threads, has_room
        self._kept: Whitening | None = None

    def whitened(self, gradient: Vector) -> Vector:
        """Return the whitened gradient. A direction of average use keeps about its length."""
        whitening = self._whitening()
        self._kept = whitening if self._has_room else None
        direction = whitening.new_part(gradient, DAMPING) / np.float32(DAMPING)
        for span in layers_of(self._layout)[-1]:  # Biases and scales have no inputs that could be rare.
            direction[span] = gradient[span]
        head = self._file.rows[:1].copy()
        head["chance"] = self._chance(direction)
        self._file.put(0, head)
        return direction

    def _chance(self, direction: Vector) -> float:
        """Return the deviation of the influence of pure noise of length 1, which all matrices share alike."""
        weights = self._survey.log.model(self._survey.released)
        spans = [span for span, _ in matrices_of(self._layout)] or [slice(0, self._layout.parameter_count)]
        variances = [(length(direction[at]) * length(weights[at])) ** 2 / (at.stop - at.start) for at in spans]
        return float(np.sqrt(np.mean(variances)))

    def add_resemblance(self, scan: Scan) -> None:
        """Finish a scan in which every change has its influence. Without a suspect, there is nobody to resemble."""
        updates, file, scale = updates_of(scan), self._file, calibration().updates
        if len(updates) >= MIN_CHANGES:
            strengths = scale.formula.strengths(measured := measurements_of(updates))
            if scale.p_values(strengths).min() <= MAX_ALPHA:
                places, values = self._resemblance(updates, measured, int(strengths.argmax()))
                for number, value in zip(updates.rows[places].tolist(), values.tolist(), strict=True):
                    row = file.rows[number : number + 1].copy()
                    row["resemblance"] = value
                    file.put(number, row)
        head = file.rows[:1].copy()
        head["progress"] = COMPARED
        file.put(0, head)

    def _resemblance(self, updates: Changes, measured: Measurements, leader: int) -> tuple[Indices, Numbers]:
        size, lengths = updates.scan.log.layout.parameter_count, measured.lengths
        ranking = np.argsort(-measured.z, kind="stable")
        shots = ranking[measured.senders[ranking] == leader][:STRONGEST]
        shares = (measured.z[shots] / max(measured.z[shots[0]], 1e-30)).clip(min=0) / lengths[shots]
        peers = evenly(ranking[np.argsort(measured.rounds[ranking], kind="stable")], _COMPARED)
        places = np.union1d(peers, ranking[:_COMPARED])
        with np.errstate(all="ignore"):
            template = weighted_sum(map(updates.vector, shots.tolist()), shares, size)
            signature = (self._kept or self._whitening()).new_part(template, DAMPING, is_change=True)
            with worker_pool(self._threads) as pool:
                chunks = np.array_split(places, min(len(places), max(1, size // 2**18)))
                products = pool.map(lambda chunk: _products(updates, chunk, signature), chunks)
                values = np.nan_to_num(np.concatenate(list(products)) / lengths[places], posinf=0, neginf=0)
        return places, standardised(values, values[np.isin(places, peers)], 1e-30)

    def _whitening(self) -> Whitening:
        changes = updates_of(self._survey)
        changes = changes if len(changes) >= MIN_CHANGES else steps_of(self._survey)
        reference = np.arange(0)
        if len(changes):
            effects = replace(measurements_of(changes), influence=changes.column("effect")[:, None], chance=0.0)
            order = np.lexsort((effects.z, changes.rounds))  # Not the order in which the clients happen to be listed.
            reference = evenly(order[least_helping(effects)[order]], REFERENCE_SIZE)
        return Whitening(self._layout, map(changes.vector, reference.tolist()), self._threads)


def _products(updates: Changes, places: Indices, direction: Vector) -> Numbers:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array([np.dot(updates.vector(at), direction) for at in places.tolist()], np.float64)
