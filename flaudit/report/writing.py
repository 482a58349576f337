"""`compliance-report`, as Python functions."""

import json
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from pydantic_core import to_jsonable_python

from flaudit.compliance.facts import Facts
from flaudit.compliance.manifest import Manifest
from flaudit.compliance.reading import Declaration, read_manifest
from flaudit.compliance.starter import starter_manifest
from flaudit.errors import UsageError
from flaudit.findings import Findings
from flaudit.findings.schema import Erasure, Repair, Sample
from flaudit.report.blocks import Block, Paragraph
from flaudit.report.content import Report
from flaudit.report.custody import custody, signature
from flaudit.report.evidence import evidence_part
from flaudit.report.figures.loading import load_matplotlib
from flaudit.report.gathering import gather
from flaudit.report.legal import legal_part
from flaudit.report.markup import lay_out
from flaudit.report.naming import Naming, discreet_errors, natural_order
from flaudit.report.ocsf import ocsf_events
from flaudit.report.opening import opening
from flaudit.report.outcome import outcome_of
from flaudit.report.settings import Audit, Format
from flaudit.roundlog import RoundLog
from flaudit.stages.attribution import ensure_attribution
from flaudit.stages.casefile import CaseFile
from flaudit.stages.settings import Inquiry, Judgement
from flaudit.stages.source import Source, open_source, path_of
from flaudit.support.options import flag_of
from flaudit.support.outputs import check_outputs, together, write_whole
from flaudit.support.wording import counted

_TITLES = {
    "not-investigated": "Audit report",
    "removal": "Removal report",
    "leads": "Screening report",
    "quiet": "Screening report",
}
_NO_FIGURES = "The HTML report has the figures."
_SUFFIXES: dict[Format, tuple[str, ...]] = {
    "html": (".html", ".htm", ""),
    "markdown": (".md", ".markdown"),
    "json": (".json",),
    "ocsf": (".ocsf", ".json"),
}


@dataclass(frozen=True)
class Written:
    """A report's content, and its bytes in the format that was asked for."""

    report: Report
    raw: bytes


def compliance_report(
    source: Source,
    output: Path | str | None = None,
    audit: Audit = Audit(),
    inquiry: Inquiry = Inquiry(),
    *,
    format: Format | None = None,
    key_out: Path | str | None = None,
    force: bool = False,
) -> Written:
    """Report on findings or, given a log and no sample, audit it.

    Args:
        source: A log, or findings. If there are samples, the stages up to `attribute` run first as needed.
        output: Where to write the report, if anywhere.
        audit: The manifest, the day, and whether to pseudonymise.
        inquiry: The question, or where its evidence has moved.
        format: By default the one that the output's suffix names; without a suffix, HTML.
        key_out: Where to write which client each pseudonym stands for, as JSON.
        force: Whether outputs may replace existing files.
    """
    target, key = (None if path is None else Path(path) for path in (output, key_out))
    if key and not audit.pseudonymise:
        raise UsageError("--key-out needs --pseudonymise")
    format = _format_for(target, format)
    with discreet_errors(pseudonymise=audit.pseudonymise), together(target, key), ExitStack() as held:
        findings, log = open_source(source, inquiry.log, accept_edited=inquiry.accept_edited)
        held.enter_context(log)
        declaration = declaration_of(audit, log)
        inputs = [*inputs_of(source, findings, log), *inquiry.sample, inquiry.reference, *declaration.files]
        check_outputs([target, key], inputs, force=force)
        case = None
        if inquiry.sample or findings.of(Sample):
            case = held.enter_context(closing(CaseFile(findings, log, inquiry)))
            ensure_attribution(case, Judgement())
        else:
            _refuse_question(inquiry, "without --sample")
            log.verify()  # No scan has read this log, and a report must not vouch for one that was altered.
        facts = Facts(log, case.findings if case else findings, declaration.manifest, audit.day())
        written = render(facts, case, declaration, audit, format)
        if key:
            naming = Naming.of(log, pseudonymise=True)
            clients = {*facts.attendance.sampled, *facts.manifest.clients}
            write_whole(key, _as_json(dict(sorted((naming.client(client), client) for client in clients))), mode=0o600)
        if target:
            write_whole(target, written.raw)
    return written


def _format_for(target: Path | None, asked: Format | None) -> Format:
    """Return the format, unless the file's name promises another."""
    suffix = target.suffix.lower() if target else ""
    named = [format for format, suffixes in _SUFFIXES.items() if suffix in suffixes]
    if asked is not None and asked not in _SUFFIXES:
        raise UsageError(f"--format must be one of {', '.join(_SUFFIXES)}, not {asked!r}")
    if asked is not None and suffix in ("", ".txt", *_SUFFIXES[asked]):
        return asked
    if not named:
        advice = "; print report.html from a browser" * (suffix == ".pdf")
        raise UsageError(f"a report is written as .html, .md, .json or .ocsf, not as {suffix}{advice}")
    if asked is not None:
        raise UsageError(f"--format {asked} does not fit the name {target}; end it in {_SUFFIXES[asked][0]}")
    return named[0]


def _refuse_question(inquiry: Inquiry, when: str) -> None:
    if idle := [name for name in inquiry.changed() if name not in ("log", "accept_edited")]:
        raise UsageError(f"{flag_of(idle[0])} does nothing {when}")


def init_manifest(
    source: Source, output: Path | str | None = None, inquiry: Inquiry = Inquiry(), *, force: bool = False
) -> bytes:
    """Return a commented manifest that lists a log's clients, and write it if there is an output."""
    _refuse_question(inquiry, "with --init")
    if output is not None and Path(output).suffix.lower() not in (".toml", ""):
        raise UsageError(f"a manifest is written as .toml, not as {Path(output).suffix}")
    findings, log = open_source(source, inquiry.log, accept_edited=inquiry.accept_edited)
    with log:
        raw = starter_manifest(sorted(log.clients(), key=natural_order)).encode()
    if output is not None:
        check_outputs([Path(output)], inputs_of(source, findings, log), force=force)
        write_whole(Path(output), raw)
    return raw


def declaration_of(audit: Audit, log: RoundLog) -> Declaration:
    """Read the manifest, and check the day, so that a mistake in either shows before any long work."""
    audit.day()
    return read_manifest(audit.manifest, log.clients()) if audit.manifest else Declaration(Manifest(), ())


def render(facts: Facts, case: CaseFile | None, declaration: Declaration, audit: Audit, format: Format) -> Written:
    """Return the report on an open log, and on its case if there are samples."""
    naming = Naming.of(facts.log, pseudonymise=audit.pseudonymise)
    report = gather(facts, declaration.files, naming)
    if format in ("json", "ocsf"):
        return Written(report, _as_json(report if format == "json" else list(ocsf_events(report))))
    shown, figures = _figures(facts, case, naming) if format == "html" else ([], [Paragraph(_NO_FIGURES)])
    blocks = chain(
        opening(report, shown),
        evidence_part(report.incident, figures),
        custody(report),
        legal_part(report),
        signature(report),
    )
    return Written(
        report, lay_out(_TITLES.get(report.incident.outcome, "Incident report"), _byline(report), blocks, format)
    )


def _byline(report: Report) -> str:
    size = f"{counted(report.rounds, 'round')}, {counted(report.clients, 'client')}"
    parts = [f"For {report.operator['name']}"] if "name" in report.operator else []
    parts += [
        f"As of {report.as_of}",
        size + ", under pseudonyms" * report.is_pseudonymous,
        "A draft until it is signed",
    ]
    return " \N{MIDDLE DOT} ".join(parts)


def _figures(facts: Facts, case: CaseFile | None, naming: Naming) -> tuple[list[Block], list[Block]]:
    """Return what shows the first sample, for the first page, and the other figures."""
    load_matplotlib()
    from flaudit.report.figures.canvas import Chart  # Deferred: they import matplotlib.
    from flaudit.report.figures.charts import charts
    from flaudit.report.figures.pictures import pictures

    of_sample = [] if case is None else [*pictures(case, naming, is_backdoor=outcome_of(facts.findings) == "backdoor")]
    panels = [*of_sample[:1], *charts(facts, naming), *of_sample[1:]]
    blocks: list[Block] = [panel.picture() if isinstance(panel, Chart) else panel for panel in panels]
    return blocks[: len(of_sample[:1])], blocks[len(of_sample[:1]) :]


def named_files(findings: Findings) -> list[Path]:
    """Return the log, the samples and the models that a stream names."""
    records: list[Sample | Repair | Erasure] = [*findings.ever(Sample), *findings.ever(Repair), *findings.ever(Erasure)]
    named = [record.path for record in records]
    return [Path(path) for path in (findings.header.log.path, *named) if path]


def inputs_of(source: Source, findings: Findings, log: RoundLog) -> list[Path | None]:
    """Return the evidence, which no output may replace."""
    return [log.path, path_of(source), *named_files(findings)]


def _as_json(value: object) -> bytes:
    """Return ASCII, so that no id can steer a terminal."""
    return json.dumps(to_jsonable_python(value), allow_nan=False).encode() + b"\n"
