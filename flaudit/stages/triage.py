"""Many unrelated samples: a verdict for each, from as few passes over the log as memory allows."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, TypeVar

from flaudit.errors import FlauditError, InsufficientEvidenceError, InvalidInputError, RuleError, UsageError
from flaudit.findings import Findings
from flaudit.stages.attribution import ensure_attribution
from flaudit.stages.casefile import CaseFile, open_case
from flaudit.stages.settings import DEFAULT_ALPHA, MAX_SAMPLES, Inquiry, Judgement
from flaudit.stages.similarity import check_label, samples_of
from flaudit.stages.source import is_log
from flaudit.support.options import refuse_idle

Result = TypeVar("Result")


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


def triage(
    log: Path | str,
    inquiry: Inquiry,
    judgement: Judgement = Judgement(),
    *,
    label: Sequence[str] = (),
    expected: Sequence[str] = (),
    answer: Sequence[str] = (),
) -> Triage:
    """Judge each file of `inquiry.sample` on its own. The rest of the inquiry holds for all of them.

    A sample that cannot be judged does not stop the others. A missing file, or a fault of the log, does.
    `label`, `expected` and `answer` take the place of the inquiry's: one for each sample, in order, or one for all.
    """
    refuse_idle(inquiry, judgement)
    if judgement.rounds is not None or judgement.clients is not None:
        raise UsageError("--rounds and --clients are for one incident; give them to attribute")
    if not 0 < len(inquiry.sample) <= MAX_SAMPLES:
        raise UsageError(f"triage takes 1 to {MAX_SAMPLES} samples, each with --sample, not {len(inquiry.sample)}")
    if not is_log(Path(log)) and Path(log).exists():
        raise UsageError(f"triage takes a log, and {log} is none")
    inquiries = _one_each(inquiry, {"label": label, "expected": expected, "answer": answer})
    with closing(scanned_cases(Path(log), inquiries)) as cases:
        outcomes = [
            _attempt(partial(_findings_of, case, judgement)) if isinstance(case, CaseFile) else case for case in cases
        ]
    return Triage(inquiry.sample, outcomes, judgement.alpha or DEFAULT_ALPHA)


def _one_each(inquiry: Inquiry, claims: Mapping[str, Sequence[str]]) -> list[Inquiry]:
    each: list[dict[str, Any]] = [{"sample": [path]} for path in inquiry.sample]
    for name, given in claims.items():
        texts = [given] if isinstance(given, str) else given
        if len(texts) not in (0, 1, len(each)):
            raise UsageError(f"give --{name} once, or once for each of the {len(each)} samples, not {len(texts)} times")
        for own, text in zip(each, cycle(texts), strict=False):
            own[name] = text
    return [replace(inquiry, **own) for own in each]


def scanned_cases(
    path: Path, inquiries: Sequence[Inquiry], *, with_pushes: bool = True
) -> Generator[CaseFile | FlauditError, None, None]:
    """Yield each inquiry's case with a finished scan, or else the fault of its sample.

    The inquiries may differ only in their samples, and in what is said of those. A case is closed when the next one
    is asked for. Without `with_pushes`, not even a small model is run for each update.
    """
    with open_case(path, inquiries[0]) as first:
        cases = [CaseFile(first.findings, first.log, inquiry, first) for inquiry in inquiries]
        scanning, _ = first.scanning, first.network
        scanning.has_pushes &= with_pushes
        while cases:
            with ExitStack() as stack:
                group = [stack.enter_context(closing(case)) for case in cases[: scanning.at_once]]
                del cases[: len(group)]  # A case holds the model's outputs, which can be large.
                checked = [_attempt(partial(_checked, case)) for case in group]
                # Equal files with the same claim share one scan.
                ready = {case.scan_file.name: case for case in checked if isinstance(case, CaseFile)}
                if unfinished := [case for case in ready.values() if not scanning.is_finished(case.scan_file)]:
                    scanning.fill([(case.probe, case.scan_file) for case in unfinished])
                if ready:
                    _ = scanning.replayed  # Its errors are the log's, whatever their class.
                for case, outcome in zip(group, checked, strict=True):
                    yield outcome
                    case.close()


def _checked(case: CaseFile) -> CaseFile:
    try:
        check_label(case, list(samples_of(case)))
    except UsageError as error:  # It stops the command, and may hold for just one of hundreds.
        raise UsageError(f"for {', '.join(map(str, case.inquiry.sample))}: {error}") from error
    return case


def _findings_of(case: CaseFile, judgement: Judgement) -> Findings:
    ensure_attribution(case, judgement)
    return case.findings


def _attempt(work: Callable[[], Result]) -> Result | FlauditError:
    try:
        return work()
    except RuleError:  # The log's fault, and so every sample's.
        raise
    except (InsufficientEvidenceError, InvalidInputError) as error:
        return error
