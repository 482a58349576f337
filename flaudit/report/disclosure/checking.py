"""`validate` for a bundle: its files against its record, and its record against the operator's log and findings."""

import hashlib
from pathlib import Path

import safetensors
from pydantic import ValidationError

from flaudit import __version__
from flaudit.errors import FlauditError, InsufficientEvidenceError, InvalidInputError
from flaudit.report.disclosure.files import DIGEST_PREFIX, PAGE, RECORD, SUMS, digest_of, sums_of
from flaudit.report.disclosure.page import page_of
from flaudit.report.disclosure.record import Disclosure, disclosure_of, entries_of
from flaudit.report.outcome import findings_sha256
from flaudit.roundlog.schema import MAX_RECORD_BYTES
from flaudit.stages.source import open_source
from flaudit.support.records import first_problem


def validate_bundle(
    folder: Path | str, *, expect: str | None = None, log: Path | None = None, findings: Path | None = None
) -> tuple[Disclosure, str]:
    """Check a bundle's files, and return its record and its digest.

    Args:
        folder: The bundle.
        expect: The bundle's digest, as kept elsewhere. A log's digest shows only that the bundle names that log.
        log: The log, which must hold exactly these entries of the client.
        findings: The findings, which must give exactly this record. They name the log, unless it has moved.

    Raises:
        InvalidInputError: Something does not match.
        InsufficientEvidenceError: Another version of flaudit wrote the bundle, and words it differently.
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
    digest = digest_of(folder)
    wanted = digest if expect is None else expect.strip().lower()
    found = digest if wanted.startswith(DIGEST_PREFIX) else record.log_digest
    if wanted.removeprefix("sha256:") != found.removeprefix("sha256:"):
        raise InvalidInputError(
            f"{expect!r} is neither the bundle's digest, {digest}, nor its log's, {record.log_digest}"
        )
    if source := findings or log:
        _check_against(record, source, log if findings else None, has_findings=findings is not None)
    if _read(folder / PAGE) != page_of(record):
        raise _mismatch(record, f"{PAGE} is not the page that {RECORD} gives")
    return record, digest


def _mismatch(record: Disclosure, fault: str) -> FlauditError:
    if record.written_by == __version__:
        return InvalidInputError(f"the bundle was altered: {fault}")
    return InsufficientEvidenceError(
        f"{fault} in this version of flaudit; check the bundle with the one that wrote it, {record.written_by!r}"
    )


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
        if not has_findings:
            return
        if findings_sha256(findings) != record.findings_sha256:
            raise InvalidInputError(f"{source} does not hold the findings that the bundle is about")
        is_accused = record.client in findings.flagged_clients
        again = is_accused and disclosure_of(findings, log, record.client, with_sample=bool(record.samples))
        if again != record.model_copy(update={"written_by": __version__}):
            raise _mismatch(record, f"{source} says otherwise of its client")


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
