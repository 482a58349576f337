"""`disclose`: the bundle for one accused client, with its page."""

from collections.abc import Iterator
from pathlib import Path

from safetensors.numpy import save_file

from flaudit.errors import InvalidInputError, UsageError
from flaudit.findings import Findings
from flaudit.findings.answers import quoted, said
from flaudit.findings.schema import Sample
from flaudit.inspection import bundle
from flaudit.inspection.bundle import Disclosure
from flaudit.methods.influence.meanings import SUMMARY
from flaudit.report.blocks import Banner, Block, Cell, Code, Heading, Items, Paragraph, Table
from flaudit.report.figures.loading import load_matplotlib
from flaudit.report.markup import lay_out
from flaudit.report.outcome import MAX_ROWS, how_often, named_by_analyst, outcome_of, plain_score
from flaudit.report.settings import Disclosing
from flaudit.report.writing import named_files
from flaudit.report.yardstick import STANDING, innocent_scores, threshold_of
from flaudit.roundlog import RoundLog
from flaudit.roundlog.stored import update_of
from flaudit.stages.source import Source, open_source, path_of
from flaudit.support.digests import file_sha256
from flaudit.support.outputs import check_outputs, publishing
from flaudit.support.wording import spans

_MAX_LISTED = 200
_CAN_CHECK = [
    "That no file here was changed. Get the bundle's digest from the operator, separately from this folder, and give "
    "it to the command below. Only that digest covers this page: whoever changes a file can also rewrite SHA256SUMS.",
    "That the log holds what you sent. Each file in updates/ should equal the model that you sent in that round minus "
    "the model that you had received, up to rounding. A server that weighted a tensor apart from the rest stores it "
    "scaled, and one that ignored it stores zeros.",
    "Each update's push, if you are given the sample: run it on the model that you received, with and without it.",
]
_NEEDS_AN_EXPERT = [
    "That these updates are in the log with this digest, and that none of yours is left out. The log's digest covers "
    "every client's entries, so it cannot be recomputed from yours alone.",
    "Your scores and the p-value, since they compare your updates with everyone else's. The command below checks "
    "bundle.json against the operator's files, but not this page. The expert then runs the commands in the report.",
]
_RESEMBLANCE = (
    "Resemblance to another suspect can set a score. If a client's updates are like the leading suspect's, its score "
    "can rise as far as that suspect's, even if they are weaker. So that no such score is given away, every bundle "
    "has its score and its p-value rounded up to one significant digit."
)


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
        record = bundle.disclosure_of(findings, log, str(settings.client), with_sample=settings.with_sample)
        check_outputs([Path(output)], [log.path, path_of(source), *named_files(findings)], force=force)
        with publishing(Path(output)) as folder:
            (folder / "updates").mkdir(parents=True)
            _write_updates(folder, log, record.client)
            samples = findings.of(Sample) * settings.with_sample
            _copy_samples(folder, samples, record.samples)
            page = _page(record, findings, [(record.samples[sample.sha256], sample) for sample in samples])
            byline = f"For client {record.client} \N{MIDDLE DOT} Log {record.log_digest}"
            (folder / bundle.PAGE).write_bytes(lay_out("The evidence about your updates", byline, page, "html"))
            (folder / bundle.RECORD).write_text(record.model_dump_json(exclude_none=True, indent=1) + "\n", "utf-8")
            (folder / bundle.SUMS).write_bytes(bundle.sums_of(folder))
            return f"sha256:{file_sha256(folder / bundle.SUMS)}"


def _write_updates(folder: Path, log: RoundLog, client: str) -> None:
    shapes, places = {tensor.name: tensor.shape for tensor in log.run.tensors}, bundle.vector_spans(log)
    for position, entry in bundle.entries_of(log, client):
        if entry.file and (stored := update_of(log.rounds[entry.round], position)):
            vector = log.read(stored)
            save_file({name: vector[span].reshape(shapes[name]) for name, span in places.items()}, folder / entry.file)


def _copy_samples(folder: Path, samples: list[Sample], files: dict[str, str]) -> None:
    for digest, path in {one.sha256: Path(one.path) for one in samples}.items():
        if not path.is_file() or file_sha256(path) != digest:
            raise InvalidInputError(f"the sample {path} has moved or changed since the findings were made")
        (folder / "samples").mkdir(exist_ok=True)
        (folder / files[digest]).write_bytes(path.read_bytes())


def _page(record: Disclosure, findings: Findings, samples: list[tuple[str, Sample]]) -> Iterator[Block]:
    rounds, is_analysts = spans(record.rounds, MAX_ROWS), "clients" in named_by_analyst(findings)
    if is_analysts:
        text = f"That concerns your rounds {rounds}. It is the analyst's decision, and not a finding of flaudit."
        yield Banner("The operator's analyst has named your account", text, "analyst")
    else:
        deed = (
            "damaging the model" if outcome_of(findings) == "damage" else "an answer of the model that is under inquiry"
        )
        what = "attendance" if record.is_by_attendance else "updates"
        what += f" in rounds {rounds}" * bool(rounds)
        text = f"An analysis links your {what} to {deed}. That is statistical evidence."
        text += " It does not show intent: wrong labels, a bug or a hijacked account can look the same."
        yield Banner("Your account stands out in an investigation", text, "inconclusive")
    notes = ["An analyst chose the rounds that were searched."] * ("rounds" in named_by_analyst(findings))
    notes += ["The findings were edited after they were made."] * record.is_edited
    yield from (Paragraph(note, "warning") for note in [*notes, *record.cautions])
    yield Heading("What was investigated")
    withheld = " The input itself is withheld, since it may be somebody's personal data. You can ask for it."
    yield Paragraph(
        f"The model of round {record.released} was questioned. {record.behaviour}{withheld * (not samples)}"
    )
    for name, sample in samples[:MAX_ROWS]:
        yield Paragraph(f"Given {name}{f', {quoted(sample.text)}' if sample.text else ''}, it {said(sample)}.")
    if not is_analysts:
        yield from _standing(record, findings)
    yield from _updates(record)
    yield Heading("What you can check yourself")
    yield Items(_CAN_CHECK)
    yield Paragraph("In this folder:")
    yield Code(["flaudit validate . --expect BUNDLE_DIGEST"])
    yield Heading("What needs a neutral expert with the whole log")
    yield Items(_NEEDS_AN_EXPERT)
    yield Paragraph(f"The findings have the SHA-256 digest {record.findings_sha256}.")
    yield Code(["flaudit validate . --log LOG --findings FINDINGS"])


def _standing(record: Disclosure, findings: Findings) -> Iterator[Block]:
    load_matplotlib()
    from flaudit.report.figures.standing import standing  # Deferred: it imports matplotlib.

    yield Heading("How you were scored")
    errors, rarity = innocent_scores(findings), "No rate of error is recorded for it."
    if record.p_value is not None:
        rarity = f"An innocent client scored as high in {how_often(record.p_value)} simulated investigations."
        rarity += " That is not the probability that you are innocent."
    yield Paragraph(f"Your score is {'at most ' * record.is_rounded}{plain_score(record.score)}. {rarity}")
    yield from [Paragraph(_RESEMBLANCE)] * record.is_rounded
    note = f"Each grey dot is the mean score of {bundle.GROUP} or more clients who are not accused."
    note = note if record.others else "Too few other clients took part for their scores to be shown anonymously."
    chart = standing({"You": record.score}, record.others, errors, threshold_of(findings), note)
    yield chart._replace(title="Where your score stands").picture()
    yield from [Paragraph(SUMMARY), Paragraph(STANDING, "note")] * bool(errors)
    yield Paragraph("; ".join(f"{name}: {value}" for name, value in record.method.items()), "note")


def _updates(record: Disclosure) -> Iterator[Block]:
    judged = {one.round: one for one in sorted(record.judged, key=lambda one: (one.flagged, one.score))}
    rows: list[list[str | Cell]] = []
    for entry in sorted(record.sent, key=lambda entry: entry.round not in record.rounds)[:_MAX_LISTED]:
        one = judged.get(entry.round)
        rows.append(
            [
                Cell(str(entry.round), style="gap" if entry.round in record.rounds else ""),
                entry.status,
                plain_score(one.score) if one else "",
                f"{one.push:.2f}" if one and one.push is not None else "not run",
                Cell(entry.update.sha256, style="digest") if entry.update else "not stored",
            ]
        )
    yield Heading("Your updates")
    yield Table({"Round": 7, "Status": 12, "Score": 8, "Push": 8, "SHA-256 of the values": 65}, rows)
    note = "The rounds in question are red. " * bool(record.rounds) + (
        "An update's score says how far it stands out from the others; near 0 is usual. Its push is how far it moves "
        "the model toward the answer, in logits or the like. "
    ) * bool(judged)
    yield Paragraph(f"{note}All of your rounds are in {bundle.RECORD}.", "note")
