"""What a log holds, from its records alone."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from flaudit.aggregation import Aggregation
from flaudit.inspection.cautions import cautions_of
from flaudit.roundlog import RoundLog
from flaudit.roundlog.arrays import byte_count
from flaudit.roundlog.schema import NO_GRAPH


@dataclass(frozen=True)
class Summary:
    """A log in numbers.

    Attributes:
        checkpoints: How many global models are stored.
        gaps: The first and last round of each stretch that has no record.
        clients: How many different clients were sampled.
        updates: How many single updates are stored.
        array_bytes: The size of all stored arrays.
        can_answer: What this evidence supports, in plain words.
        cannot_answer: What it does not.
        cautions: Gaps, odd claims and whatever else the writer noticed.
    """

    digest: str
    version: str
    sealed: bool
    first_round: int
    last_round: int
    checkpoints: int
    gaps: list[tuple[int, int]]
    clients: int
    updates: int
    parameters: int
    array_bytes: int
    aggregation: Aggregation
    input_shape: tuple[int, ...] | None
    has_architecture: bool
    why_no_architecture: str | None
    can_answer: list[str]
    cannot_answer: list[str]
    cautions: list[str]


def info(path: Path | str) -> Summary:
    """Summarise a log. Its records and their chain are checked; its arrays are not read."""
    with RoundLog(path) as log:
        clients = log.clients()
        updates = log.rounds.stored_until(max(log.rounds))
        can_answer, cannot_answer = _questions(log, has_clients=bool(clients), has_updates=bool(updates))
        return Summary(
            digest=log.digest,
            version=log.run.version,
            sealed=log.sealed,
            first_round=min(log.rounds),
            last_round=max(log.rounds),
            checkpoints=len(log.checkpoints),
            gaps=[(before + 1, after - 1) for before, after in pairwise(log.rounds) if after > before + 1],
            clients=len(clients),
            updates=updates,
            parameters=log.layout.parameter_count,
            array_bytes=sum(byte_count(stored.array) for stored in log.arrays()),
            aggregation=log.run.aggregation,
            input_shape=log.run.input.shape if log.run.input else None,
            has_architecture=log.run.graph is not None or log.run.pretrained is not None,
            why_no_architecture=str(log.run.source.get(NO_GRAPH, "")) or None,
            can_answer=can_answer,
            cannot_answer=cannot_answer,
            cautions=cautions_of(log),
        )


def _questions(log: RoundLog, *, has_clients: bool, has_updates: bool) -> tuple[list[str], list[str]]:
    """Return what the log can say, and what it cannot."""
    can, cannot = ["what the model says of a sample"], []
    if len(log.checkpoints) < 2:
        return can, ["when a backdoor came, who sent it or how to repair the model (there is one global model)"]
    is_dense = all(after == before + 1 for before, after in pairwise(log.checkpoints))
    can.append("in which rounds a backdoor came" if is_dense else "between which checkpoints a backdoor came")
    if has_clients:
        can.append("who sent it" if has_updates else "who took part in those rounds too often for chance")
    if not has_updates:
        cannot.append("which client's update carried it (there are no single updates)")
    return [*can, "how to repair the model"], cannot
