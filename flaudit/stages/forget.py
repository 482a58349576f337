"""Taking some clients' contribution out of the model, because they leave or ask for it. Nobody is accused."""

from dataclasses import asdict
from pathlib import Path

from pydantic import JsonValue

from flaudit.behaviour.probe import Probe
from flaudit.behaviour.recognition import is_classifier
from flaudit.behaviour.reference import load_reference
from flaudit.errors import InsufficientEvidenceError, UsageError
from flaudit.findings import Findings
from flaudit.findings.schema import Erasure
from flaudit.methods.removal.accusation import Accusation, History
from flaudit.methods.removal.distillation import Student
from flaudit.methods.removal.forgetting import forgotten
from flaudit.methods.removal.standins import example_in
from flaudit.model.network import Network
from flaudit.model.workers import threads_per_operation
from flaudit.roundlog import RoundLog
from flaudit.roundlog.attendance import attendance_of
from flaudit.stages.analyst import check_clients
from flaudit.stages.departure import Departure
from flaudit.stages.repair import check_model_out, write_model
from flaudit.support.cpus import usable_cpus
from flaudit.support.digests import file_sha256
from flaudit.support.wording import counted, listed

_START = "The new model starts from a mix of the last rounds' models."
_NO_PROOF = "This is no proof of erasure: only retraining without them removes all of their influence."


def forget(log: Path | str, model_out: Path | str, departure: Departure, *, force: bool = False) -> Findings:
    """Write the released model without what only these clients taught it.

    The last record says what ran and what was measured. Nothing is written if its status is `failed`.

    Args:
        log: The round log, with every update.
        model_out: As for `repair`.
        departure: Who leaves.
        force: Whether the model may replace an existing file.
    """
    path, model_out, clients = Path(log), Path(model_out), tuple(dict.fromkeys(departure.clients or ()))
    if not clients:
        raise UsageError("--clients must name those who are to be forgotten")
    with RoundLog(path) as opened, threads_per_operation(usable_cpus()):
        check_model_out(model_out, opened, [path, departure.reference], force=force)
        released = opened.checkpoints[-1] if departure.released is None else departure.released
        history = _history(opened, released, clients)
        stated = departure.task or opened.run.task
        if opened.run.task not in (None, stated):
            raise UsageError(f"--task says {stated}, but the log says that its task is {opened.run.task}")
        task = stated or "classification"
        network = Network(opened, departure.model, departure.device, departure.base)
        if (example := example_in(opened, task)) is None:
            raise InsufficientEvidenceError(f"{path} does not show what the model takes; convert it with --example")
        reference = None
        if departure.reference is not None:
            reference = load_reference(
                departure.reference, opened, network, task, example, released, departure.trust_scale
            )
        if stated is None and not is_classifier(opened, Probe(opened, network, example.numpy(), released), released):
            raise InsufficientEvidenceError("nothing shows that the model is a classifier; say what it is with --task")
        weights, evidence = forgotten(history, Student(network, task, example, history.released), reference)
        record = Erasure(
            status="failed" if weights is None else "measured" if reference else "estimated",
            clients=clients,
            released=released,
            reason=_account(evidence, is_real=reference is not None, is_safe=weights is not None),
            evidence=evidence,
        )
        if weights is not None:
            record = record.model_copy(update=write_model(model_out, opened, released, weights.numpy(), departure.base))
        digest = departure.reference and file_sha256(departure.reference)
        params = asdict(departure) | {"clients": clients, "released": released, "reference": digest}
        return Findings.about(path, opened.digest).then("forget", params, [record])


def _history(log: RoundLog, released: int, clients: tuple[str, ...]) -> History:
    if released not in log.checkpoints:
        raise InsufficientEvidenceError(f"the log holds no global model for round {released}")
    attendance = attendance_of(log, released)
    check_clients(clients, attendance.sent, released)
    rounds = {client: set(attendance.aggregated[client]) for client in clients if client in attendance.aggregated}
    if not rounds:
        raise UsageError(f"no update of these clients went into the model of round {released}, so none can be removed")
    history = History(log, released, Accusation.of(rounds, ()))
    if lacking := next((change for change in history.guilty if change.position is None), None):
        raise InsufficientEvidenceError(
            f"the log lacks single updates up to round {lacking.round}, so theirs cannot be told from the others'"
        )
    if not history.honest:
        raise InsufficientEvidenceError("no other client trained this model; go back to the one before they joined")
    return history


def _account(evidence: dict[str, JsonValue], *, is_real: bool, is_safe: bool) -> str:
    inputs = "held-out reference inputs" if is_real else "made-up inputs"
    moved = f"On {inputs}, the other outputs differ from the mix's by {evidence['drift']:.0%} of their usual spread."
    if not is_safe:
        advice = "Retrain without them." if is_real else "About 200 ordinary inputs (--reference) may allow it."
        return f"{_START} Removing their contribution would harm it too much. {moved} {advice}"
    own, left = (
        found if isinstance(found := evidence.get(key), list) else [] for key in ("own_classes", "classes_left")
    )
    sentences = [
        _START,
        f"What their {counted(int(str(evidence['updates'])), 'update')} added along directions that the other clients "
        "hardly use was taken out.",
        is_real and "The model then relearned the mix's answers to reference inputs.",
        own and f"No other client seems to have taught class {listed([*map(str, own)], 10)}, so its output was reset.",
        left and f"The model still gives class {listed([*map(str, left)], 10)}.",
        moved,
        _NO_PROOF,
    ]
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str))
