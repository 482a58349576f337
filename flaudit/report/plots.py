"""`--plot`: a stage's figures in a file of their own. Matplotlib loads only when there is something to draw."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from flaudit.errors import UsageError
from flaudit.evaluation.settings import Evaluation
from flaudit.evaluation.truth import Truth, read_truth
from flaudit.findings import Findings
from flaudit.findings.schema import Edited, Learning, Metric, Repair, RoundFinding, Sample, Similarity
from flaudit.report.blocks import Paragraph
from flaudit.report.figures.loading import load_matplotlib
from flaudit.report.naming import Naming
from flaudit.report.settings import Audit
from flaudit.report.writing import named_files
from flaudit.roundlog import RoundLog
from flaudit.stages.casefile import CaseFile
from flaudit.stages.settings import Inquiry
from flaudit.stages.source import Source, open_log_of
from flaudit.support.outputs import check_outputs, write_whole

if TYPE_CHECKING:
    from flaudit.report.figures.canvas import Panel

_FORMATS = ("svg", "png", "pdf")


def check_plot(output: Path, source: Source, inputs: Iterable[Path | None] = (), *, force: bool) -> None:
    """Refuse, before any work, a file that cannot be drawn or that would replace something.

    Every plot passes here first, so this is also where matplotlib is loaded.
    """
    if _format_of(output) not in _FORMATS:
        raise UsageError(f"--plot writes .svg, .png or .pdf, not {output}")
    named = named_files(source) if isinstance(source, Findings) else [Path(source)]
    check_outputs([output], [*named, *inputs], force=force)
    load_matplotlib()


def write_plot(output: Path, panels: Iterable["Panel"]) -> None:
    """Write panels to a file that `check_plot` has passed."""
    from flaudit.report.figures.canvas import as_sheet

    write_whole(output, as_sheet(list(panels), _format_of(output)))


def plot(
    findings: Findings, output: Path | str, settings: Inquiry | Evaluation = Inquiry(), *, force: bool = False
) -> None:
    """Draw the last stage of some findings, as SVG, PNG or PDF by the file's name.

    Args:
        findings: What `similarity`, `detect_rounds`, `attribute` or `evaluate` returned.
        output: The file.
        settings: Those that the stage was given.
        force: Whether it may replace an existing file.
    """
    output = Path(output)
    check_plot(output, findings, force=force)
    edited = [Paragraph("These findings were edited, and accepted with --accept-edited.")] * bool(findings.of(Edited))
    if isinstance(settings, Evaluation):
        write_plot(output, [*_evaluation(findings, settings), *edited])
    else:
        has_clients = findings.step("attribute") or findings.step("screen")
        write_plot(output, [*(_clients(findings, settings) if has_clients else _rounds(findings)), *edited])


def _format_of(output: Path) -> str:
    return output.suffix.lower().removeprefix(".")


def _rounds(findings: Findings) -> Iterator["Panel"]:
    from flaudit.report.figures.series import round_scores, similarities, timeline

    series, rounds = findings.of(Similarity), findings.of(RoundFinding)
    flagged, step = findings.flagged_spans, findings.step("detect-rounds")
    yield timeline(series, flagged)
    if step is None or step.params.get("method") == "ensemble":
        yield similarities(series, flagged)
    if step is not None:
        yield round_scores(rounds, repr(step.params.get("method")))


def _clients(findings: Findings, inquiry: Inquiry) -> Iterator["Panel"]:
    from flaudit.compliance.facts import Facts
    from flaudit.compliance.manifest import Manifest
    from flaudit.report.figures.charts import charts

    with open_log_of(findings, inquiry.log) as log:
        yield from charts(Facts(log, findings, Manifest(), Audit().day()), Naming())


def _evaluation(findings: Findings, settings: Evaluation) -> Iterator["Panel"]:
    from flaudit.report.figures.scores import metric_bars

    metrics = findings.of(Metric)
    yield metric_bars(metrics)
    if findings.of(Learning):
        from flaudit.report.figures.learning import learning_chart

        yield learning_chart(findings)
    if any(metric.name == "accuracy_before" for metric in metrics):
        with open_log_of(findings, settings.log) as log:
            yield _curve(log, settings)
    if findings.of(Sample) and any(repair.path for repair in findings.of(Repair)):
        from flaudit.report.figures.pictures import pictures

        try:
            log = open_log_of(findings, settings.log)
        except FileNotFoundError:  # Rounds and attackers can be scored without it.
            yield Paragraph("There is no Grad-CAM, because the log has moved; --log says where it is.")
            return
        with log, closing(CaseFile(findings, log, Inquiry(model=settings.model))) as case:
            yield from pictures(case, Naming(), is_backdoor=True)


def _curve(log: RoundLog, settings: Evaluation) -> "Panel":
    from flaudit.datasets import load_dataset
    from flaudit.evaluation.curves import training_curve
    from flaudit.report.figures.scores import curves

    truth = read_truth(settings.truth) if settings.truth else Truth(attackers=(), rounds=())
    folder = settings.data_dir or (Path(truth.data_dir) if truth.data_dir else None)
    test = load_dataset(settings.dataset or truth.dataset or "", folder).test
    return curves({"": (training_curve(log, test, truth.backdoor, settings.model), truth.rounds)})
