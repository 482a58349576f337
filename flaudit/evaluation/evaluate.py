"""Scoring a case against what really happened."""

from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from flaudit.datasets import Examples, load_dataset
from flaudit.datasets.catalogue import IN_FOLDERS
from flaudit.errors import InvalidInputError, UsageError
from flaudit.evaluation.encoding import as_taken
from flaudit.evaluation.models import load_weights, repaired_file
from flaudit.evaluation.performance import accuracy, attack_success, spot_check
from flaudit.evaluation.settings import Evaluation
from flaudit.evaluation.tasks import Task, task_of
from flaudit.evaluation.tasks.interface import Logits
from flaudit.evaluation.truth import Backdoor, Truth, read_truth
from flaudit.findings import Findings, read_findings
from flaudit.findings.schema import Finding, Metric, Sample, Skipped
from flaudit.roundlog import RoundLog
from flaudit.roundlog.arrays import AnyArray
from flaudit.stages.doubts import missing_seal, recorded_doubts
from flaudit.stages.source import Source, is_log, open_log_of
from flaudit.support.digests import file_sha256
from flaudit.support.records import rounded

if TYPE_CHECKING:
    from flaudit.model.network import Network


def evaluate(source: Source, settings: Evaluation, *, by_round: bool = False) -> Findings:
    """Add precision, recall and F1 of rounds and attackers, and accuracy and attack success before and after.

    Another task gets its own measure in place of accuracy.
    A recommender gets Recall@20 and MRR@20 in place of accuracy and, with `by_round`, its learning curve.
    With members and non-members, also add how much each model leaks.
    Whatever the stream, the truth or the data do not allow is left out. Given a log rather than
    findings, only its model is measured.
    """
    if settings.truth is None and settings.dataset is None and settings.members is None:
        raise UsageError("there is nothing to evaluate against; pass --truth, --dataset or --members")
    findings = _findings(source, settings)
    truth = None if settings.truth is None else read_truth(settings.truth)
    name = settings.dataset or (truth and truth.dataset) or ""
    if settings.data_dir and name.lower() not in IN_FOLDERS:
        raise UsageError(f"--data-dir needs one of the data sets {', '.join(IN_FOLDERS)}, from --dataset or the truth")
    if (settings.model or settings.base) and not (name or settings.members):
        flag = "--model" if settings.model else "--base"
        raise UsageError(f"{flag} does nothing without data to run it on; pass --dataset or --members")
    results: list[Finding] = []
    if truth is not None and findings.step("detect-rounds") is not None:
        results += _overlap("round", findings.flagged_rounds, truth.rounds)
    if truth is not None and findings.step("attribute") is not None:
        results += _overlap("attacker", findings.flagged_clients, truth.attackers)
    params: dict[str, object] = {"truth": settings.truth, "dataset": settings.dataset}
    if settings.truth or settings.dataset:
        results += _performance(findings, name, truth, settings, by_round)
    if settings.members and settings.non_members:
        params |= {"members": file_sha256(settings.members), "non_members": file_sha256(settings.non_members)}
        if params["members"] == params["non_members"]:
            raise UsageError("--members and --non-members hold the same data, which could show no leakage")
        results += _leakage(findings, (settings.members, settings.non_members), settings)
    return findings.then("evaluate", params, results)


def _findings(source: Source, settings: Evaluation) -> Findings:
    if isinstance(source, Findings):
        return source
    if not is_log(Path(source)):
        return read_findings(source, accept_edited=settings.accept_edited)
    if settings.log or settings.accept_edited:
        raise UsageError(f"--log and --accept-edited are for a stream of findings, and {source} is a log")
    with RoundLog(source) as log:
        return Findings.about(Path(source), log.digest)


def precision_recall_f1(found: Collection[object], true: Collection[object]) -> tuple[float, float, float]:
    """Return the three scores. All are 1 if nothing was found and there was nothing to find."""
    found, true = set(found), set(true)
    hits = len(found & true)
    return (
        hits / len(found) if found else float(not true),
        hits / len(true) if true else 1.0,
        2 * hits / (len(found) + len(true)) if found or true else 1.0,
    )


def _overlap(subject: str, found: Collection[object], true: Collection[object]) -> Iterator[Metric]:
    for name, value in zip(("precision", "recall", "f1"), precision_recall_f1(found, true), strict=True):
        yield Metric(name=f"{subject}_{name}", value=value)


def _performance(
    findings: Findings, name: str, truth: Truth | None, settings: Evaluation, by_round: bool
) -> Iterator[Finding]:
    folder = settings.data_dir or (Path(truth.data_dir) if truth and truth.data_dir else None)
    try:
        if not name:
            raise UsageError("the truth names no data set")
        dataset = load_dataset(name, folder)
    except (UsageError, FileNotFoundError) as error:
        if settings.dataset or settings.data_dir:
            raise
        yield Skipped(
            reason="no-test-data", detail=f"Accuracy and attack success need --dataset or --data-dir: {error}"
        )
        return

    from flaudit.evaluation import recommender  # Deferred: comparing sets needs no torch.
    from flaudit.model.network import Network

    with open_log_of(findings, settings.log) as log:
        if not findings.of(Sample):  # No earlier stage has said that the last model may not be the released one.
            yield from (doubt for doubt in recorded_doubts(log, max(log.rounds)) if doubt.reason == "gap")
            yield from missing_seal(log)
        if dataset.is_sessions:
            if cut := recommender.cut_of(log):
                dataset = load_dataset(name, folder, **cut)
            recommender.check_catalogue(log, dataset, name)
        task, test = task_of(dataset, log.run), spot_check(dataset, is_pretrained=log.run.pretrained is not None)
        backdoor, models = truth.backdoor if truth else None, _models(findings, log, settings, dataset.task, name)
        test = as_taken(test, log.run, f"the data set {name}")
        if backdoor and not backdoor.fits(dataset):
            raise InvalidInputError(f"the trigger in {settings.truth} does not fit the data set {name}")
        if not dataset.is_sessions:
            yield from _task_metrics(models, test, backdoor, task)
            return
        yield from recommender.ranking_metrics(models, dataset, backdoor)
        if by_round:
            yield from recommender.learning_curve(log, Network(log, settings.model), dataset)


def _task_metrics(models: dict[str, Logits], test: Examples, backdoor: Backdoor | None, task: Task) -> Iterator[Metric]:
    for moment, model in models.items():
        yield Metric(name=f"{task.measure}_{moment}", value=rounded(accuracy(model, test, task)))
        if backdoor and (success := attack_success(model, test, backdoor, task)) is not None:
            yield Metric(name=f"attack_success_{moment}", value=rounded(success))


def _leakage(findings: Findings, files: tuple[Path, Path], settings: Evaluation) -> Iterator[Metric]:
    from flaudit.evaluation.leakage import confidence, load_examples, membership_metrics  # Deferred: it needs torch.

    with open_log_of(findings, settings.log) as log:
        members, others = (load_examples(path, log.run.input) for path in files)
        for moment, model in _models(findings, log, settings, "classification", "--members").items():
            for name, value in membership_metrics(confidence(model, members), confidence(model, others)):
                yield Metric(name=f"{name}_{moment}", value=rounded(value))


def _models(findings: Findings, log: RoundLog, settings: Evaluation, task: str, data: str) -> dict[str, Logits]:
    """Return the released model as `before` and, if there is one, the repaired model as `after`."""
    from flaudit.model.network import Network  # Deferred: it needs torch.

    stated = next((sample.task for sample in findings.of(Sample)), None) or log.run.task
    if stated not in (None, task):
        raise UsageError(f"{data} is for {task}, and the model's task is {stated}")
    network = Network(log, settings.model, base=settings.base)
    weights = {"before": log.model(next((sample.released for sample in findings.of(Sample)), log.checkpoints[-1]))}
    if path := repaired_file(findings):
        weights["after"] = load_weights(path, log)
    run = network.evaluate if task in ("classification", "multi-label") else partial(_outputs, network)
    return {moment: partial(run, vector) for moment, vector in weights.items()}


def _outputs(network: "Network", weights: AnyArray, inputs: AnyArray) -> AnyArray:
    from flaudit.model.tensors import for_analysis

    return network.outputs(for_analysis(weights))(for_analysis(inputs)).detach().numpy()
