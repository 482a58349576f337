"""A disclosure: what one accused client is shown of the case, and checking a folder that holds one.

Its record is built from a list of allowed facts, so nothing reaches it by being added to the findings or the log.
"""

import hashlib
from collections.abc import Iterator
from decimal import ROUND_CEILING, Context
from pathlib import Path
from statistics import fmean
from typing import Final, Literal

import safetensors
from pydantic import Field, ValidationError

from flaudit.errors import InvalidInputError, UsageError
from flaudit.findings import Findings
from flaudit.findings.answers import tested
from flaudit.findings.omissions import unlisted_cautions
from flaudit.findings.schema import ClientFinding, Edited, Push, Sample, UpdateFinding
from flaudit.findings.stream import pieces_of
from flaudit.roundlog import RoundLog
from flaudit.roundlog.schema import MAX_RECORD_BYTES, Array
from flaudit.stages.source import open_source
from flaudit.support.digests import file_sha256
from flaudit.support.records import ClientId, Record, RoundNumber, Sha256, first_problem

RECORD, SUMS, PAGE = "bundle.json", "SHA256SUMS", "index.html"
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
    """What the method made of one of the client's updates."""

    round: RoundNumber
    flagged: bool
    score: float
    push: float | None = None


class Disclosure(Record):
    """The record of a bundle."""

    format: Literal["flaudit-disclosure"] = "flaudit-disclosure"
    version: str = Field(default="1.0", pattern=r"^1\.[0-9]+$")
    client: ClientId
    log_digest: str
    findings_sha256: Sha256
    is_edited: bool
    method: dict[str, str | float]
    """Its name, which is `analyst` for an analyst's decision, and its settings and versions."""
    is_by_attendance: bool
    behaviour: str
    released: RoundNumber | None = None
    samples: dict[Sha256, str] = Field(default_factory=dict)
    """The names of the sample files in the bundle, by their digests."""
    cautions: tuple[str, ...]
    is_rounded: bool
    """Whether the score and the p-value are rounded up to one digit, since another suspect's score can set them."""
    score: float
    p_value: float | None = None
    rounds: tuple[RoundNumber, ...]
    others: tuple[float, ...]
    """The mean scores of equal groups of the clients that are not accused. Empty if there are too few to hide in."""
    tensors: tuple[str, ...]
    sent: tuple[Sent, ...]
    judged: tuple[Judged, ...]


def findings_sha256(findings: Findings) -> str:
    """Return the digest of a stream's file."""
    digest = hashlib.sha256()
    for piece in pieces_of(findings):
        digest.update(piece)
    return digest.hexdigest()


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
    is_by_attendance = own.evidence.get("basis") == "co-occurrence"
    is_rounded = method["method"] == "default" and not is_by_attendance
    shown = _rounded_up if is_rounded else float
    return Disclosure(
        client=client,
        log_digest=log.digest,
        findings_sha256=findings_sha256(findings),
        is_edited=bool(findings.of(Edited)),
        method={name: value for name, value in method.items() if isinstance(value, str | float)},
        is_by_attendance=is_by_attendance,
        behaviour=tested(samples) + label,
        released=samples[0].released if samples else None,
        samples=_sample_names(samples) if with_sample else {},
        cautions=tuple(unlisted_cautions(findings)),
        is_rounded=is_rounded,
        score=shown(own.score),
        p_value=own.p_value and shown(own.p_value),
        rounds=own.rounds,
        others=() if method["method"] == "analyst" else _grouped(findings),
        tensors=tuple(vector_spans(log)),
        sent=tuple(entry for _, entry in entries_of(log, client)),
        judged=tuple(
            Judged(round=one.round, flagged=one.flagged, score=one.score, push=pushes.get(one.round))
            for one in findings.each(UpdateFinding)
            if one.client == client
        ),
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


def sums_of(folder: Path) -> bytes:
    """Return the digest of every other file in a bundle, as `sha256sum` writes them."""
    lines = []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink() or not (path.is_file() or path.is_dir()):
            raise InvalidInputError(f"the bundle was altered: {name!r} is not a regular file")
        if path.is_file() and name != SUMS and path.name != ".DS_Store":  # A file manager leaves that behind.
            lines.append(f"{file_sha256(path)}  {name}\n")
    return "".join(lines).encode(errors="replace")


def is_bundle(path: Path) -> bool:
    """Return whether a path names a bundle rather than a log."""
    return any((path / name).exists() for name in (RECORD, SUMS)) and not (path / "run.json").exists()


def validate_bundle(
    folder: Path | str, *, expect: str | None = None, log: Path | None = None, findings: Path | None = None
) -> tuple[Disclosure, str]:
    """Check a bundle's files, and return its record and its digest.

    Args:
        folder: The bundle.
        expect: The bundle's digest or the log's, as kept elsewhere. Nothing but the former covers the page.
        log: The log, which must hold exactly these entries of the client.
        findings: The findings, which must give exactly this record. They name the log, unless it has moved.

    Raises:
        InvalidInputError: Something does not match.
    """
    folder = Path(folder)
    sums = sums_of(folder)
    if (listed := _read(folder / SUMS)) != sums:
        first = min({*listed.splitlines()} ^ {*sums.splitlines()}, default=b"").partition(b"  ")[2]
        name = first.decode(errors="replace") or SUMS
        raise InvalidInputError(f"the bundle was altered: {name!r} is changed, missing or not listed in {SUMS}")
    try:
        record = Disclosure.from_json(_read(folder / RECORD))
    except ValidationError as error:
        raise InvalidInputError(f"{folder / RECORD} is malformed: {first_problem(error)}") from error
    _check_files(folder, record, sums)
    digest = f"sha256:{hashlib.sha256(sums).hexdigest()}"
    if expect is not None and f"sha256:{expect.strip().lower().removeprefix('sha256:')}" not in (
        digest,
        record.log_digest,
    ):
        raise InvalidInputError(
            f"{expect!r} is neither the bundle's digest, {digest}, nor its log's, {record.log_digest}"
        )
    if source := findings or log:
        _check_against(record, source, log if findings else None, has_findings=findings is not None)
    return record, digest


def _check_files(folder: Path, record: Disclosure, sums: bytes) -> None:
    """Hold the files against the record, since anyone can write new sums."""
    digests = {line[66:]: line[:64] for line in sums.decode().split("\n")[:-1]}
    updates = [entry.file for entry in record.sent if entry.update and entry.file]
    if odd := digests.keys() ^ {RECORD, PAGE, *updates, *record.samples.values()}:
        raise InvalidInputError(f"the bundle was altered: {min(odd)!r} is missing or does not belong in it")
    for digest, name in record.samples.items():
        if digests[name] != digest or not name.startswith("samples/"):
            raise InvalidInputError(f"the bundle was altered: {name!r} is not the sample")
    files = {path.relative_to(folder).as_posix(): path for path in folder.glob("updates/*.safetensors")}
    for entry in record.sent:
        if entry.update and _vector_sha256(files.get(entry.file or ""), record.tensors) != entry.update.sha256:
            raise InvalidInputError(
                f"the bundle was altered: the update of round {entry.round} does not match its digest"
            )


def _check_against(record: Disclosure, source: Path, moved_log: Path | None, *, has_findings: bool) -> None:
    findings, log = open_source(source, moved_log, accept_edited=False)
    with log:
        if log.digest != record.log_digest:
            raise InvalidInputError(f"{log.path} is not the log that the bundle is about")
        if tuple(entry for _, entry in entries_of(log, record.client)) != record.sent:
            raise InvalidInputError(f"the bundle was altered: {log.path} holds other entries for its client")
        if has_findings and findings_sha256(findings) != record.findings_sha256:
            raise InvalidInputError(f"{source} does not hold the findings that the bundle is about")
        if has_findings and (
            record.client not in findings.flagged_clients
            or disclosure_of(findings, log, record.client, with_sample=bool(record.samples)) != record
        ):
            raise InvalidInputError(f"the bundle was altered: {source} says otherwise of its client")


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


def _grouped(findings: Findings) -> tuple[float, ...]:
    scores = sorted(one.score for one in findings.each(ClientFinding) if not one.flagged)
    count = min(_MAX_GROUPS, len(scores) // GROUP)
    groups = (scores[at * len(scores) // count : (at + 1) * len(scores) // count] for at in range(count))
    return tuple(float(f"{fmean(group):.2g}") for group in groups) if count > 1 else ()


def _read(path: Path) -> bytes:
    if not path.is_file() or path.stat().st_size > MAX_RECORD_BYTES:
        raise InvalidInputError(f"the bundle was altered: {path.name} is missing or too large")
    return path.read_bytes()


def _vector_sha256(path: Path | None, order: tuple[str, ...]) -> str | None:
    try:
        tensors = dict(safetensors.deserialize(path.read_bytes() if path else b""))
    except safetensors.SafetensorError:
        return None
    is_whole = sorted(tensors) == sorted(order)
    return hashlib.sha256(b"".join(tensors[name]["data"] for name in order)).hexdigest() if is_whole else None
