"""The record of a bundle.

It is built from a list of allowed facts, so nothing reaches it by being added to the findings or the log.
"""

from collections.abc import Iterator
from decimal import ROUND_CEILING, Context
from pathlib import Path
from statistics import fmean, median
from typing import Final, Literal

from pydantic import Field

from flaudit import __version__
from flaudit.errors import UsageError
from flaudit.findings import Findings
from flaudit.findings.answers import quoted, said, tested
from flaudit.findings.omissions import unlisted_cautions
from flaudit.findings.schema import ClientFinding, Edited, Push, Sample, UpdateFinding
from flaudit.report.outcome import Outcome, findings_sha256, method_of, named_by_analyst, outcome_of
from flaudit.report.yardstick import Yardstick, is_by_attendance, outdated, score_alone, yardstick_of
from flaudit.roundlog import RoundLog
from flaudit.roundlog.schema import Array
from flaudit.support.records import ClientId, Record, RoundNumber, Sha256

GROUP: Final = 5
"""Other clients' scores are given only as the means of two or more groups of at least so many."""
_MAX_GROUPS = 10


class Sent(Record):
    """One of the client's entries in the log. Its weight would show how much data the others have."""

    round: RoundNumber
    status: str
    claimed_weight: float | None = None
    update: Array | None = None
    file: str | None = None
    """In the bundle. Its tensors, flattened and joined in the order of `tensors`, are the update."""


class Judged(Record):
    """What a method made of one of the client's updates."""

    round: RoundNumber
    flagged: bool
    score: float
    push: float | None = None


class Disclosure(Record):
    """The record of a bundle."""

    format: Literal["flaudit-disclosure"] = "flaudit-disclosure"
    version: str = Field(default="1.0", pattern=r"^1\.[0-9]+$")
    written_by: str
    """The version of flaudit, which decides the page's wording."""
    client: ClientId
    log_digest: str
    findings_sha256: Sha256
    is_edited: bool
    method: dict[str, str | float]
    """Its name, which is `analyst` for an analyst's decision, and its settings and versions."""
    outcome: Outcome
    named_by_analyst: tuple[str, ...]
    is_by_attendance: bool
    behaviour: str
    released: RoundNumber | None = None
    samples: dict[Sha256, str] = Field(default_factory=dict)
    """The names of the sample files in the bundle, by their digests."""
    answers: tuple[str, ...] = ()
    """What the model said to each of them."""
    cautions: tuple[str, ...]
    is_rounded: bool
    """Whether the score and the p-value are rounded up to one digit, since another suspect's score can set them."""
    score: float
    own_score: float | None = None
    """What its own updates score, if resemblance to another suspect's raised its score above that."""
    p_value: float | None = None
    rounds: tuple[RoundNumber, ...]
    others: tuple[float, ...]
    """The mean scores of equal groups of the clients that are not accused. Empty if there are too few to hide in."""
    threshold: float | None = None
    usual: float | None = None
    """The median of the highest score in each ordinary error of the calibration, if the scores compare with those."""
    tensors: tuple[str, ...]
    sent: tuple[Sent, ...]
    judged: tuple[Judged, ...]
    judged_by: str | None = None
    """The method that scored single updates, which need not be the one that named the client."""


def disclosure_of(findings: Findings, log: RoundLog, client: str, *, with_sample: bool) -> Disclosure:
    """Return the record for one client, or refuse if the findings do not accuse it."""
    is_attack = findings.verdict is not None and findings.verdict.verdict == "backdoor"
    own = next((one for one in findings.accused if one.client == client), None)
    if own is None or not is_attack:
        raise UsageError(f"the findings do not accuse client {client!r}, so there is nothing to disclose to it")
    step, samples = findings.step("attribute"), findings.of(Sample)
    params = {**step.params, "flaudit": step.tool_version} if step else {}
    method = {name: params.get(name) for name in ("method", "alpha", "calibration", "flaudit")}
    pushes = {one.round: one.push for one in findings.each(Push) if one.client == client}
    label = f" That label is {samples[0].class_name or samples[0].label}." if samples and not samples[0].task else ""
    by_attendance = is_by_attendance(own)
    # Release 0.1.0 gave no p-values, and scored each client alone.
    is_rounded = method["method"] == "default" and not by_attendance and own.p_value is not None
    shown = _rounded_up if is_rounded else float
    given = samples * with_sample
    names, (errors, threshold) = _sample_names(given), Yardstick() if by_attendance else yardstick_of(findings)
    return Disclosure(
        written_by=__version__,
        client=client,
        log_digest=log.digest,
        findings_sha256=findings_sha256(findings),
        is_edited=bool(findings.of(Edited)),
        method={name: value for name, value in method.items() if isinstance(value, str | float)},
        outcome=outcome_of(findings),
        named_by_analyst=tuple(named_by_analyst(findings)),
        is_by_attendance=by_attendance,
        behaviour=tested(samples) + label,
        released=samples[0].released if samples else None,
        samples=names,
        answers=tuple(
            f"Given {names[one.sha256]}{f', {quoted(one.text)}' if one.text else ''}, it {said(one)}." for one in given
        ),
        cautions=(*outdated(findings), *unlisted_cautions(findings)),
        is_rounded=is_rounded,
        score=shown(own.score),
        own_score=score_alone(own),
        p_value=own.p_value and shown(own.p_value),
        rounds=own.rounds,
        others=() if method["method"] == "analyst" else _grouped(findings, own),
        threshold=threshold,
        usual=median(errors) if errors else None,
        tensors=tuple(vector_spans(log)),
        sent=tuple(entry for _, entry in entries_of(log, client)),
        judged=tuple(
            Judged(round=one.round, flagged=one.flagged, score=one.score, push=pushes.get(one.round))
            for one in findings.each(UpdateFinding)
            if one.client == client
        ),
        judged_by=method_of(findings, "detect-rounds"),
    )


def vector_spans(log: RoundLog) -> dict[str, slice]:
    """Return each tensor's place in an update, in order."""
    counters = {tensor.name for tensor in log.run.tensors if tensor.role == "counter"}
    return {name: span for name, span in log.layout.spans.items() if name not in counters}


def entries_of(log: RoundLog, client: str) -> Iterator[tuple[int, Sent]]:
    """Yield the client's entries, each with its position in its round, which is not disclosed."""
    for number, record in log.rounds.items():
        own = [(at, entry) for at, entry in enumerate(record.participants or ()) if entry.client == client]
        for reply, (at, entry) in enumerate(own):
            file = f"updates/round-{number}{f'-{reply + 1}' * bool(reply)}.safetensors" if entry.update else None
            update = entry.update and Array(**entry.update.model_dump(include=set(Array.model_fields)))
            yield (
                at,
                Sent(round=number, status=entry.status, claimed_weight=entry.claimed_weight, update=update, file=file),
            )


def _rounded_up(value: float) -> float:
    """Up, so that a score stays above the threshold and a p-value stays a bound."""
    return float(Context(prec=1, rounding=ROUND_CEILING).create_decimal(str(value)))


def _sample_names(samples: list[Sample]) -> dict[str, str]:
    """A sample's own name may say where it came from."""
    suffixes = {one.sha256: Path(one.path).suffix for one in samples}
    return {
        digest: f"samples/{number}{suffix * suffix[1:].isalnum()}"
        for number, (digest, suffix) in enumerate(suffixes.items(), 1)
    }


def _grouped(findings: Findings, own: ClientFinding) -> tuple[float, ...]:
    alike = (one for one in findings.each(ClientFinding) if is_by_attendance(one) == is_by_attendance(own))
    scores = sorted(one.score for one in alike if not one.flagged)
    count = min(_MAX_GROUPS, len(scores) // GROUP)
    groups = (scores[at * len(scores) // count : (at + 1) * len(scores) // count] for at in range(count))
    return tuple(float(f"{fmean(group):.2g}") for group in groups) if count > 1 else ()
