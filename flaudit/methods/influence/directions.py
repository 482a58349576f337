"""What the method asks of the scan: each change's influence, and each update's resemblance to the leading suspect's."""

from functools import cached_property, lru_cache

import numpy as np

from flaudit.aggregation import Vector, weighted_sum
from flaudit.methods.influence.calibration import calibration
from flaudit.methods.influence.statistic import DAMPING, MIN_CHANGES, STRONGEST, least_pushing, standardised
from flaudit.methods.influence.tracing import measurements_of
from flaudit.model.workers import worker_pool
from flaudit.scan.cache import ScanFile
from flaudit.scan.changes import Changes, Indices, Numbers, evenly, steps_of, updates_of
from flaudit.scan.rows import COMPARED, Scan
from flaudit.scan.whitening import REFERENCE_SIZE, Whitening

_COMPARED = 256
"""So many of the most suspect updates are read again for their resemblance, and as many others for its scale."""


class Directions:
    """Derives the method's directions, for which a survey of the log shows what is usual.

    Args:
        survey: Some stretches of the scan. Their rows need not be filled until a direction is asked for.
        threads: How many to use.
    """

    def __init__(self, survey: Scan, threads: int | None) -> None:
        self._survey, self._threads = survey, threads
        self._whitening = lru_cache(1)(self._whitening_for)

    def whitened(self, gradients: Vector) -> Vector:
        """Whiten each question's gradient, in place. A direction of average use keeps about its length."""
        for question, gradient in enumerate(gradients):
            gradient[:] = self._whitening(question).new_part(gradient, DAMPING) / DAMPING
        return gradients

    def add_resemblance(self, file: ScanFile, scan: Scan) -> None:
        """Finish a scan in which every change has its influence."""
        updates, head = updates_of(scan), scan.rows[:1].copy()
        for question in range(scan.questions if len(updates) >= MIN_CHANGES else 0):
            places, values = self._resemblance(updates, question)
            for number, value in zip(updates.rows[places].tolist(), values.tolist(), strict=True):
                row = scan.rows[number : number + 1].copy()
                row["resemblance"][0, question] = value
                file.put(number, row)
        head["progress"] = COMPARED
        file.put(0, head)

    @cached_property
    def _surveyed(self) -> Changes:
        updates = updates_of(self._survey)
        return updates if len(updates) >= MIN_CHANGES else steps_of(self._survey)

    def _resemblance(self, updates: Changes, question: int) -> tuple[Indices, Numbers]:
        measured, size = measurements_of(updates, question), updates.scan.log.layout.parameter_count
        lengths, ranking = measured.lengths.clip(1e-30, 1e30), np.argsort(-measured.z, kind="stable")
        leader = calibration().updates.formula.strengths(measured).argmax()
        shots = ranking[measured.senders[ranking] == leader][:STRONGEST]
        shares = (measured.z[shots] / max(measured.z[shots[0]], 1e-30)).clip(min=0) / lengths[shots]
        peers = evenly(ranking[np.argsort(measured.rounds[ranking], kind="stable")], _COMPARED)
        places = np.union1d(peers, ranking[:_COMPARED])
        with np.errstate(all="ignore"):
            template = weighted_sum(map(updates.vector, shots.tolist()), shares, size)
            signature = self._whitening(question).new_part(template, DAMPING, is_change=True)
            with worker_pool(self._threads) as pool:
                chunks = np.array_split(places, min(len(places), max(1, size // 2**18)))
                products = pool.map(lambda chunk: _products(updates, chunk, signature), chunks)
                values = np.nan_to_num(np.concatenate(list(products)) / lengths[places], posinf=0, neginf=0)
        return places, standardised(values, values[np.isin(places, peers)], 1e-30)

    def _whitening_for(self, question: int) -> Whitening:
        changes = self._surveyed
        push = changes.column("push", question)
        order = np.lexsort((push, changes.rounds))  # Not the order in which the clients happen to be listed.
        reference = evenly(order[least_pushing(push, changes.senders)[order]], REFERENCE_SIZE) if len(push) else order
        return Whitening(changes.scan.log.layout, map(changes.vector, reference.tolist()), self._threads)


def _products(updates: Changes, places: Indices, direction: Vector) -> Numbers:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array([np.dot(updates.vector(at), direction) for at in places.tolist()], np.float64)
