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
_ENOUGH = 100  # Labelled inputs. Fewer teach a model less than they make it forget, and can verify nothing.


def restored(case: Case, history: History) -> tuple[Repair, Vector | None]:
    """Return the model toward which the other clients were training, after it has learned any labelled data."""
    if (settled := history.settled()) is history.released:
        reason = "The damage has no target, and the other clients' last updates are missing or not finite."
        return Repair(status="failed", reason=f"{reason} Retrain without these clients."), None
    reason = "The damage has no target, so the model was rebuilt from the other clients' last updates"
    advice = (
        f"That does not make up for the learning that the damage prevented. With {_ENOUGH} labelled inputs that cover "
        "every class (--reference), flaudit could make up for some, and verify the result. Test it on real data."
    )
    if (data := case.reference) is None or (labels := data.labels) is None:
        return Repair(status="unverified", reason=f"{reason}. {advice}"), settled.numpy()
    student = Student(case.probe.network, case.probe.task, data.inputs, settled)
    answers, held = student.answer(settled, data.inputs), len(split(data)[0].inputs)

    def hits(model: torch.Tensor) -> torch.Tensor:
        return (student.answer(model, data.inputs).argmax(dim=1) == labels).float()

    is_enough = len(labels) >= _ENOUGH and len(labels[:held].unique()) == answers.shape[1]
    repaired, tested = settled, slice(None)
    if is_enough:
        answers += _LEAD * torch.nn.functional.one_hot(labels, answers.shape[1])
        taught = Lesson(student, data.inputs[:held], answers[:held]).distil(history, settled, _RATE, is_aimed=False)
        gains = (hits(taught) - hits(settled))[held:]
        if gains.sum() > gains.norm() and taught.isfinite().all():  # A gain of over one standard error.
            repaired, tested = taught, slice(held, None)
            reason += ", and trained on three quarters of the reference data"
    was, now = (hits(model)[tested] for model in (history.released, repaired))
    reason += f". On {len(now)} reference inputs that it did not learn from, accuracy goes from {was.mean():.1%}"
    reason, evidence = f"{reason} to {now.mean():.1%}.", {"accuracy_lost": rounded(float((was - now).mean()))}
    if (was - now).sum() > 1 + len(now) / 100:
        return Repair(status="failed", reason=f"{reason} Retrain without these clients.", evidence=evidence), None
    if not is_enough:
        return Repair(status="unverified", reason=f"{reason} {advice}", evidence=evidence), repaired.numpy()
    return Repair(status="verified", reason=reason, evidence=evidence), repaired.numpy()
