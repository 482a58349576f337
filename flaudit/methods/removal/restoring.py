"""The repair of damage that has no target. Nothing was planted, and the released model is no teacher."""

import torch

from flaudit.aggregation import Vector
from flaudit.findings.schema import Repair
from flaudit.methods.interface import Case
from flaudit.methods.removal.accusation import History
from flaudit.methods.removal.checks import split
from flaudit.methods.removal.distillation import Lesson, Student
from flaudit.support.records import rounded

_LEAD, _RATE = 4.0, 0.3
"""How many logits a label is taught to gain, and the size of a step."""


def restored(case: Case, history: History) -> tuple[Repair, Vector | None]:
    """Return the model toward which the other clients were training, after it has learned any labelled data."""
    if (settled := history.settled()) is history.released:
        reason = "The damage has no target, and the other clients' last updates are missing or not finite."
        return Repair(status="failed", reason=f"{reason} Retrain without these clients."), None
    done = "The damage has no target, so the model was rebuilt from the other clients' last updates"
    if (data := case.reference) is None or data.labels is None:
        reason = (
            f"{done}. That does not make up for the learning that the damage prevented. Labelled inputs (--reference) "
            "would make up for some, and test the result. Test it on real data before release."
        )
        return Repair(status="unverified", reason=reason), settled.numpy()
    (tuning, testing), student = split(data), Student(case.probe.network, case.probe.task, data.inputs, settled)
    answers = student.answer(settled, tuning.inputs)
    labels, expected = data.labels[: len(answers)], data.labels[len(answers) :]
    answers += _LEAD * torch.nn.functional.one_hot(labels, answers.shape[1])
    taught = Lesson(student, tuning.inputs, answers).distil(history, settled, _RATE, is_aimed=False)
    was, now = (
        float(student.answer(model, testing.inputs).argmax(dim=1).eq(expected).float().mean())
        for model in (history.released, taught)
    )
    reason = f"{done}, and trained on three quarters of the reference data."
    reason += f" Accuracy on the rest goes from {was:.1%} to {now:.1%}."
    is_kept = now >= was - 0.01 - 1 / len(testing.inputs) and bool(taught.isfinite().all())
    record = Repair(
        status="verified" if is_kept else "failed",
        reason=reason if is_kept else f"{reason} Retrain without these clients.",
        evidence={"accuracy_lost": rounded(was - now)},
    )
    return record, taught.numpy() if is_kept else None
