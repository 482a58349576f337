"""Published repairs. Each is told whom to forget, and leaves buffers as they are."""

from collections.abc import Collection, Iterator
from itertools import islice

import numpy as np
import torch

from flaudit.aggregation import Vector, weighted_sum
from flaudit.errors import InsufficientEvidenceError
from flaudit.methods.interface import Candidate, Case
from flaudit.methods.removal.accusation import Accusation
from flaudit.methods.removal.checks import Checker
from flaudit.methods.removal.distillation import Lesson
from flaudit.roundlog import RoundLog
from flaudit.roundlog.schema import Round


def rolled_back(case: Case, accusation: Accusation, checker: Checker) -> Iterator[Candidate]:
    """Yield the last stored model before the attack."""
    yield Candidate("rollback", checker.history.before.numpy())


def subtracted(case: Case, accusation: Accusation, checker: Checker, rho: float) -> Iterator[Candidate]:
    """Yield the model of `subtract`."""
    yield Candidate("subtract", subtract(case.log, case.released, accusation.clients, accusation.rounds, rho))


def fast_fedul_corrected(case: Case, accusation: Accusation, checker: Checker, skew: float) -> Iterator[Candidate]:
    """Yield the model of `fast_fedul`."""
    yield Candidate("fast-fedul", fast_fedul(case.log, case.released, accusation.clients, skew))


def distilled(case: Case, accusation: Accusation, checker: Checker) -> Iterator[Candidate]:
    """Yield the model of Wu, Zhu and Mitra (2022), who subtract all of the attackers' updates and use no labels."""
    start = torch.from_numpy(subtract(case.log, case.released, accusation.clients, case.log.rounds, 1.0))
    history, student, inputs = checker.history, checker.student, checker.lesson.inputs
    lesson = Lesson(student, inputs, student.answer(history.released, inputs))
    yield Candidate("distil", lesson.distil(history, start, 1.0, is_aimed=False).numpy())


def subtract(log: RoundLog, released: int, clients: Collection[str], rounds: Collection[int], rho: float) -> Vector:
    """Return rho times the released model less the clients' updates in those rounds.

    This is equation 8 of Zeng et al. (2022), with each update's logged weight for 1 / |S|.
    """
    weights = np.array(log.model(released))
    for record in _rounds_until(log, released):
        if record.round in rounds:
            gain = log.run.aggregation.lasting_gain(released - record.round)
            weights[: log.layout.parameter_count] -= gain * contribution(log, record, clients)
    weights[: log.layout.parameter_count] *= rho
    return weights


def fast_fedul(log: RoundLog, released: int, clients: Collection[str], skew: float) -> Vector:
    """Return the model after Fast-FedUL (Huynh et al., 2024, arXiv 2405.18040).

    A negative `skew` follows the authors' code, where earlier corrections decay by it, times the
    honest clients' share, until the last round with an attacker. A positive one follows the paper's
    Algorithm 2, where they grow by it and the other clients' weights are renormalised.
    """
    count = log.layout.parameter_count
    correction = np.zeros(count, np.float32)
    records = list(_rounds_until(log, released))
    shares = [
        sum(sender.weight or 0.0 for _, sender in record.aggregated if sender.client in clients) for record in records
    ]
    last = max((at for at, share in enumerate(shares) if share), default=-1)
    for record, share in list(zip(records, shares, strict=True))[: last + 1 if skew < 0 else None]:
        correction *= 1 + skew * (1 - share if skew < 0 else 1)
        correction -= contribution(log, record, clients)
        if skew > 0 and 0 < share < 1:
            others = {sender.client for _, sender in record.aggregated} - set(clients)
            correction += share / (1 - share) * contribution(log, record, others)
    weights = np.array(log.model(released))
    weights[:count] += log.run.aggregation.lasting_gain(0) * correction
    return weights


def _rounds_until(log: RoundLog, released: int) -> Iterator[Round]:
    return (record for record in islice(log.rounds.values(), 1, None) if record.round <= released)


def contribution(log: RoundLog, record: Round, clients: Collection[str]) -> Vector:
    """Return these clients' part of a round's aggregate, over the parameters."""
    count = log.layout.parameter_count
    chosen = [(position, sender) for position, sender in record.aggregated if sender.client in clients]
    if any(sender.update is None for _, sender in chosen):
        raise InsufficientEvidenceError(f"this repair needs the accused's updates, which round {record.round} lacks")
    updates = (log.update(record.round, position)[:count] for position, _ in chosen)
    return weighted_sum(updates, [sender.weight or 0.0 for _, sender in chosen], count)
