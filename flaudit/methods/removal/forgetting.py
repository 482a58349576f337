"""Taking out what only some clients taught, when there is no sample to show what that is."""

import torch
from pydantic import JsonValue

from flaudit.behaviour.reference import ReferenceData
from flaudit.methods.removal.accusation import Change, History
from flaudit.methods.removal.checks import split
from flaudit.methods.removal.distillation import Lesson, Student
from flaudit.methods.removal.harm import signs_of
from flaudit.methods.removal.standins import stand_ins
from flaudit.model.tensors import for_analysis
from flaudit.support.records import rounded

STRENGTHS = (2.0, 1.5, 1.0)
"""As multiples of what the clients planted. Above 1, since the others' training has spread it."""
GENTLE, MAX_DRIFT = 0.22, 0.4
_DAMPING, _RATE, _MIXTURES = 0.03, 0.5, 400
_UNTAUGHT, _FEW, _OWN_CHANGES = 0.03, 3, 8
_UNSEEN = 10.0  # Logits.


def forgotten(
    history: History, student: Student, reference: ReferenceData | None
) -> tuple[torch.Tensor | None, dict[str, JsonValue]]:
    """Return the model without the clients, unless that does too much harm, and what was measured."""
    start, planted = history.without_last(), history.planted(_DAMPING)
    planted *= (planted @ (start - history.before) / (planted @ planted)).nan_to_num().clamp(0, 1)  # What is left.
    data = reference or ReferenceData(stand_ins(student, history.log, [start, start - planted]), None)
    classes = _own_classes(history, student, data.inputs) if student.task == "classification" else []
    tuning, testing = split(data) if reference else (data, data)

    def others(weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        answers = student.answer(weights, inputs)
        return answers[:, [at for at in range(answers.shape[1]) if at not in classes]] if classes else answers

    test = Lesson(student, testing.inputs, others(start, testing.inputs))
    released = others(history.released, testing.inputs)
    for strength in STRENGTHS:
        weights = start - strength * planted
        if reference:  # Real inputs lack what was planted, so they bring back only the rest.
            inputs = student.with_mixtures(tuning, _MIXTURES)
            weights = Lesson(student, inputs, student.answer(start, inputs)).distil(history, weights, _RATE)
        for label in classes:
            weights = _without_class(history, student, weights, data.inputs, label)
        signs = signs_of(test, others(weights, testing.inputs), released)
        if signs.drift <= GENTLE:
            break
    evidence: dict[str, JsonValue] = {"updates": len(history.guilty), "strength": strength}
    evidence |= {name: rounded(sign) for name, sign in signs._asdict().items()}
    if student.task == "classification":
        given = student.answer(weights, data.inputs).argmax(dim=1).tolist()
        evidence |= {"own_classes": [*classes], "classes_left": [label for label in classes if label in given]}
    return weights if signs.drift <= MAX_DRIFT else None, evidence


@torch.no_grad()
def _own_classes(history: History, student: Student, inputs: torch.Tensor) -> list[int]:
    """Return the classes whose inputs these clients moved toward their label, and all others moved away from it."""
    answers = student.answer(history.released, inputs)
    labels, count = answers.argmax(dim=1), answers.shape[1]

    def margins(weights: torch.Tensor) -> torch.Tensor:
        logits = student.answer(weights, inputs)
        return torch.zeros(count).index_add(0, labels, logits[torch.arange(len(labels)), labels] - logits.mean(dim=1))

    def raising(changes: list[Change]) -> torch.Tensor:
        moved = ((history.model(change.start), for_analysis(history.read(change))) for change in changes)
        pushes = torch.stack([margins(model + change) - margins(model) for model, change in moved]).nan_to_num()
        return pushes.relu().sum(dim=0) / pushes.abs().sum(dim=0)

    own = history.guilty[:: 1 + len(history.guilty) // _OWN_CHANGES]
    is_own = (raising(history.usual) < _UNTAUGHT) & (raising(own) > 0.5) & (labels.bincount(minlength=count) >= _FEW)
    return [int(label) for label in is_own.nonzero()] if count - is_own.sum() > 1 else []  # A choice must remain.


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
