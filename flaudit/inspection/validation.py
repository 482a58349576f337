"""Checking every byte and every rule of a log."""

from dataclasses import dataclass
from pathlib import Path

from flaudit.errors import RuleError
from flaudit.inspection.cautions import cautions_of
from flaudit.roundlog import RoundLog
from flaudit.roundlog.replay import Residual, check_replay


@dataclass(frozen=True)
class Validation:
    """What was checked in a log that breaks no rule.

    Attributes:
        digest: The log's digest.
        sealed: Whether its writer finished it.
        rounds: How many rounds follow the starting model.
        residuals: One for each round that could be replayed.
        has_architecture: Whether there is a graph; if so, it gave the reference output.
        cautions: What the replay left open, and whatever else an analyst should know before relying on the log.
    """

    digest: str
    sealed: bool
    rounds: int
    residuals: list[Residual]
    has_architecture: bool
    cautions: list[str]


def validate(path: Path | str, *, expect: str | None = None) -> Validation:
    """Check a log against every rule of the specification.

    Args:
        path: The log, in either container.
        expect: A digest kept elsewhere. Only that can show that a log was rewritten as a whole.

    Raises:
        RuleError: For the first rule that the log breaks.
    """
    with RoundLog(path) as log:
        if expect is not None and expect.strip().lower().removeprefix("sha256:") != log.digest.removeprefix("sha256:"):
            raise RuleError("RL-009", f"the log's digest is {log.digest}, not the expected {expect!r}")
        replayed = check_replay(log)
        log.verify()
        if log.run.graph is not None:
            from flaudit.model.network import Network  # Deferred: only a graph needs torch.

            Network(log)
        cautions = list(filter(None, [replayed.caution, *cautions_of(log)]))
        has_graph = log.run.graph is not None
        return Validation(log.digest, log.sealed, len(log.rounds) - 1, replayed.residuals, has_graph, cautions)
