"""Many unrelated samples: a verdict for each, from as few passes over the log as memory allows."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from flaudit.errors import FlauditError, InsufficientEvidenceError, InvalidInputError, RuleError, UsageError
from flaudit.findings import Findings
from flaudit.stages.attribution import ensure_attribution
from flaudit.stages.casefile import CaseFile
from flaudit.stages.settings import DEFAULT_ALPHA, MAX_SAMPLES, Inquiry, Judgement
from flaudit.stages.similarity import check_label, samples_of
from flaudit.stages.source import is_log, open_source
from flaudit.support.options import refuse_idle


@dataclass(frozen=True)
class Triage:
    """The outcome for each sample, in the order given.

    Attributes:
        samples: The files.
        outcomes: For each, what `attribute` gives for it alone, or why it could not be judged.
        alpha: The chance, for each sample, that an innocent client is named.
    """

    samples: Sequence[Path]
    outcomes: Sequence[Findings | FlauditError]
    alpha: float

    @property
    def expected_false_accusations(self) -> float:
        """How many samples would name an innocent client by chance, on average and at most."""
        return self.alpha * sum(isinstance(outcome, Findings) for outcome in self.outcomes)

    @property
    def groups(self) -> list[tuple[list[str], list[Path]]]:
        """The accused clients, with the samples that point to them. Samples that share a client are one group."""
        groups: list[tuple[set[str], set[int]]] = []
        for at, outcome in enumerate(self.outcomes):
            if isinstance(outcome, Findings) and (clients := set(outcome.flagged_clients)):
                joined = [group for group in groups if group[0] & clients]
                groups = [group for group in groups if group not in joined]
                groups.append(
                    (clients.union(*(group[0] for group in joined)), {at}.union(*(group[1] for group in joined)))
                )
        groups.sort(key=lambda group: (-len(group[1]), min(group[1])))
        return [(sorted(clients), [self.samples[at] for at in sorted(places)]) for clients, places in groups]


def triage(log: Path | str, inquiry: Inquiry, judgement: Judgement = Judgement()) -> Triage:
    """Judge each file of `inquiry.sample` on its own. The rest of the inquiry holds for all of them.

    A sample that cannot be judged does not stop the others. A fault of the log or of the options does.
    """
    refuse_idle(inquiry, judgement)
    if judgement.rounds is not None or judgement.clients is not None:
        raise UsageError("--rounds and --clients are for one incident; give them to attribute")
    if not 0 < len(inquiry.sample) <= MAX_SAMPLES:
        raise UsageError(f"triage takes 1 to {MAX_SAMPLES} samples, each with --sample, not {len(inquiry.sample)}")
    if not is_log(Path(log)) and Path(log).exists():
        raise UsageError(f"triage takes a log, and {log} is none")
    outcomes: list[Findings | FlauditError] = []
    with open_cases(Path(log), [replace(inquiry, sample=[path]) for path in inquiry.sample]) as cases:
        for case in scanned(cases):
            if isinstance(case, CaseFile):
                ensure_attribution(case, judgement)
            outcomes.append(case.findings if isinstance(case, CaseFile) else case)
    return Triage(inquiry.sample, outcomes, judgement.alpha or DEFAULT_ALPHA)


@contextmanager
def open_cases(path: Path, inquiries: Sequence[Inquiry]) -> Iterator[list[CaseFile]]:
    """Yield a case for each inquiry. They may differ only in their samples, and in what is said of those."""
    findings, log = open_source(path, inquiries[0].log, accept_edited=inquiries[0].accept_edited)
    with log, ExitStack() as stack:
        first = stack.enter_context(closing(CaseFile(findings, log, inquiries[0])))
        yield [first, *(stack.enter_context(closing(CaseFile(findings, log, other, first))) for other in inquiries[1:])]


def scanned(cases: Sequence[CaseFile]) -> Iterator[CaseFile | FlauditError]:
    """Yield each case once its scan is finished, or else the fault of its sample."""
    scanning, _ = cases[0].scanning, cases[0].network
    for at in range(0, len(cases), scanning.at_once):
        checked = list(map(_checked, cases[at : at + scanning.at_once]))
        # Equal files with the same claim share one scan.
        ready = {(*case.samples, *case.claim.key): case for case in checked if isinstance(case, CaseFile)}
        unfinished = [case for case in ready.values() if not scanning.is_finished(case.scan_file)]
        if unfinished:
            scanning.fill([(case.probe, case.scan_file) for case in unfinished])
        yield from checked


def _checked(case: CaseFile) -> CaseFile | FlauditError:
    try:
        check_label(case, list(samples_of(case)))
    except RuleError:
        raise
    except (InsufficientEvidenceError, InvalidInputError) as error:
        return error
    return case
