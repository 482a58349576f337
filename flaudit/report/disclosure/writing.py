"""`disclose`: writing a bundle."""

from pathlib import Path

from safetensors.numpy import save_file

from flaudit.errors import InvalidInputError, UsageError
from flaudit.findings.schema import Sample
from flaudit.report.disclosure.files import PAGE, RECORD, SUMS, digest_of, sums_of
from flaudit.report.disclosure.page import page_of
from flaudit.report.disclosure.record import disclosure_of, entries_of, vector_spans
from flaudit.report.settings import Disclosing
from flaudit.report.writing import inputs_of
from flaudit.roundlog import RoundLog
from flaudit.roundlog.stored import update_of
from flaudit.stages.source import Source, open_source
from flaudit.support.digests import file_sha256
from flaudit.support.outputs import check_outputs, publishing


def disclose(source: Source, output: Path | str, settings: Disclosing, *, force: bool = False) -> str:
    """Write one accused client's bundle, and return its digest.

    Args:
        source: Findings that accuse the client.
        output: The folder.
        settings: The client, and whether it gets the samples.
        force: Whether to replace an earlier bundle.
    """
    if settings.client is None:
        raise UsageError("--client must name the accused client")
    findings, log = open_source(source, settings.log, accept_edited=settings.accept_edited)
    with log:
        record = disclosure_of(findings, log, str(settings.client), with_sample=settings.with_sample)
        check_outputs([Path(output)], inputs_of(source, findings, log), force=force)
        with publishing(Path(output)) as folder:
            (folder / "updates").mkdir(parents=True)
            _write_updates(folder, log, record.client)
            _copy_samples(folder, findings.of(Sample) * settings.with_sample, record.samples)
            (folder / PAGE).write_bytes(page_of(record))
            (folder / RECORD).write_text(record.model_dump_json(exclude_none=True, indent=1) + "\n", "utf-8")
            (folder / SUMS).write_bytes(sums_of(folder))
            return digest_of(folder)


def _write_updates(folder: Path, log: RoundLog, client: str) -> None:
    shapes, places = {tensor.name: tensor.shape for tensor in log.run.tensors}, vector_spans(log)
    for position, entry in entries_of(log, client):
        if entry.file and (stored := update_of(log.rounds[entry.round], position)):
            vector = log.read(stored)
            save_file({name: vector[span].reshape(shapes[name]) for name, span in places.items()}, folder / entry.file)


def _copy_samples(folder: Path, samples: list[Sample], files: dict[str, str]) -> None:
    for digest, path in {one.sha256: Path(one.path) for one in samples}.items():
        if not path.is_file() or file_sha256(path) != digest:
            raise InvalidInputError(f"the sample {path} has moved or changed since the findings were made")
        (folder / "samples").mkdir(exist_ok=True)
        (folder / files[digest]).write_bytes(path.read_bytes())
