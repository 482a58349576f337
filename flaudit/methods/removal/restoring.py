"""The repair of damage that has no target. Nothing was planted, and the released model is no teacher."""

import numpy as np

from flaudit.aggregation import Vector
from flaudit.findings.schema import Repair
from flaudit.methods.interface import Case
from flaudit.methods.removal.accusation import History
from flaudit.support.records import rounded


def restored(case: Case, history: History) -> tuple[Repair, Vector | None]:
    """Return the model toward which the other clients were training, unless labelled data shows it to be worse."""
    if (settled := history.settled()) is history.released:
        reason = "The damage has no target, and the other clients' last updates are missing or not finite."
        return Repair(status="failed", reason=f"{reason} Retrain without these clients."), None
    weights, data = settled.numpy(), case.reference
    done = "The damage has no target, so the model was rebuilt from the other clients' last updates."
    done += " That does not make up for the learning that the damage prevented."
    if data is None or data.labels is None:
        reason = f"{done} Only labelled inputs (--reference) can test that; test it on real data before release."
        return Repair(status="unverified", reason=reason), weights
    was, now = (
        float(np.mean(case.probe.network.evaluate(model, data.inputs.numpy()).argmax(axis=1) == data.labels.numpy()))
        for model in (history.released.numpy(), weights)
    )
    reason, is_kept = f"{done} Accuracy on the reference data goes from {was:.1%} to {now:.1%}.", now >= was - 0.01
    record = Repair(
        status="verified" if is_kept else "failed",
        reason=reason if is_kept else f"{reason} Retrain without these clients.",
        evidence={"accuracy_lost": rounded(was - now)},
    )
    return record, weights if is_kept else None
