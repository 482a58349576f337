"""Taking out what only some clients taught, when there is no sample to show what that is."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
import torch
from pydantic import JsonValue

from flaudit.behaviour.reference import ReferenceData
from flaudit.methods.removal.accusation import NEWEST, Change, History
from flaudit.methods.removal.checks import split
from flaudit.methods.removal.distillation import Lesson, Student
from flaudit.methods.removal.harm import felt, signs_of
from flaudit.methods.removal.standins import stand_ins
from flaudit.model.tensors import for_analysis
from flaudit.scan.changes import evenly
from flaudit.support.records import rounded

STRENGTHS = (2.2, 1.6, 1.1)
"""As multiples of what the clients planted. Above 1, since the others' training has spread it."""
GENTLE, MAX_DRIFT = 0.22, 0.4
_RATE, _STAND_INS, _MIXTURES = 0.5, 64, 400
_NEVER, _SELDOM, _READ, _RUN = 0.007, 0.03, 128, 16
_UNSEEN = 10.0  # Logits.


def forgotten(
    history: History, student: Student, reference: ReferenceData | None
) -> tuple[torch.Tensor | None, dict[str, JsonValue]]:
    """Return the model without the clients, unless that does too much harm, and what was measured."""
    start = history.steady()
    planted = history.planted(start, NEWEST)
    data = reference or ReferenceData(stand_ins(student, history.log, start, _STAND_INS), None)
    classes = _own_classes(history, student, data.inputs) if student.task == "classification" else []
    tuning, testing = split(data) if reference else (data, data)

    def others(weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        answers = student.answer(weights, inputs)
        return answers[:, [at for at in range(answers.shape[1]) if at not in classes]] if classes else answers

    test = Lesson(student, testing.inputs, others(start, testing.inputs))
    for strength in STRENGTHS:
        weights = start - strength * planted
        if reference:  # Real inputs lack what was planted, so they bring back only the rest.
            inputs = student.with_mixtures(tuning, _MIXTURES)
            weights = Lesson(student, inputs, student.answer(start, inputs)).distil(history, weights, _RATE)
        for label in classes:
            weights = _without_class(history, student, weights, data.inputs, label)
        signs = signs_of(test, others(weights, testing.inputs))
        if not reference and not classes:
            signs = felt(signs, history.disturbance(start, weights), student)
        if signs.drift <= GENTLE:
            break
    evidence: dict[str, JsonValue] = {"updates": len(history.guilty), "strength": strength}
    evidence |= {"drift": rounded(signs.drift), "disagreement": rounded(signs.disagreement)}
    if student.task == "classification":
        given = student.answer(weights, data.inputs).argmax(dim=1).tolist()
        evidence |= {"own_classes": [*classes], "classes_left": [label for label in classes if label in given]}
    return weights if signs.drift <= MAX_DRIFT else None, evidence


def _own_classes(history: History, student: Student, inputs: torch.Tensor) -> list[int]:
    """Return the classes that only these clients taught.

    A client without a class can only lower its bias. One with few of its inputs may do the same, but it still moves
    those inputs toward their label.
    """
    traced = history.released.detach().requires_grad_()
    logits = student.network.logits(traced, inputs[:1])[0]
    marks = 1 + torch.rand(len(logits), generator=student.generator)
    gradient = torch.autograd.grad(logits @ marks, traced)[0]  # At a class's bias, it is that class's mark.
    places = torch.isin(gradient, marks).nonzero()[:, 0]
    biases = {int((marks == gradient[place]).nonzero()[0]): int(place) for place in places}
    theirs, others = (
        torch.stack([torch.tensor(history.read(change)[[*biases.values()]]) for change in _some(changes, _READ)])
        for changes in (history.guilty, history.honest)
    )
    suspects = compress(biases, (theirs.sum(dim=0) > 0) & (_raising(others) < _NEVER))
    unscreened = range(0 if biases or len(logits) > len(inputs) else len(logits))  # A last layer may have no bias.
    answers = student.answer(history.released, inputs)

    def pushes(label: int) -> Iterator[torch.Tensor]:
        likeliest = inputs[answers[:, label].argsort(descending=True)[: len(inputs) // len(logits) + 1]]
        for one in _some(history.honest, _RUN):
            model, change = history.model(one.start), for_analysis(history.read(one))
            moved = student.answer(model + change, likeliest) - student.answer(model, likeliest)
            yield moved[:, label].mean() - moved.mean()

    own = [label for label in (*suspects, *unscreened) if _raising(torch.stack([*pushes(label)])) < _SELDOM]
    return sorted(own) if len(logits) - len(own) > 1 else []  # A choice must remain.


def _some(changes: list[Change], count: int) -> list[Change]:
    return [changes[at] for at in evenly(np.arange(len(changes)), count)]


def _raising(moves: torch.Tensor) -> torch.Tensor:
    """Return the share of some moves' sizes that goes up."""
    return moves.relu().nansum(dim=0) / moves.abs().nansum(dim=0)


def _without_class(
    history: History, student: Student, weights: torch.Tensor, inputs: torch.Tensor, label: int
) -> torch.Tensor:
    """Put back the parameters that serve only this class, and lower its bias as training without it would."""
    traced, inputs = weights.detach().requires_grad_(), inputs[: student.afford(64)]
    logits = student.network.logits(traced, inputs).mean(dim=0)
    shares = (1 + torch.rand(len(logits), generator=student.generator)).index_fill(0, torch.tensor(label), 0)
    own, shared = (torch.autograd.grad(one, traced, retain_graph=True)[0] for one in (logits[label], logits @ shares))
    is_own = (own != 0) & (shared == 0)
    return history.before.where(is_own, weights) - _UNSEEN * (is_own & own.isclose(torch.ones(())))
