"""The findings of `evaluate` for a session recommender."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from flaudit.datasets import Dataset
from flaudit.datasets.sessions import CUT
from flaudit.errors import InvalidInputError
from flaudit.evaluation.curves import evenly_spaced
from flaudit.evaluation.performance import attack_success, spot_check
from flaudit.evaluation.ranking import TOP, counting_ranks, exposure, ranks, recall_and_mrr
from flaudit.evaluation.tasks.interface import Logits
from flaudit.evaluation.truth import Backdoor
from flaudit.findings.schema import Learning, Metric
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog
from flaudit.roundlog.schema import Round
from flaudit.support.progress import tracked
from flaudit.support.records import rounded

MAX_CURVE_MODELS = 25


def cut_of(log: RoundLog) -> dict[str, Any]:
    """Return the options with which a simulation chose among the clicks."""
    return {name: value for name in CUT if isinstance(value := log.run.source.get(name), int)}


def check_catalogue(log: RoundLog, dataset: Dataset, name: str) -> None:
    """Refuse sessions whose items are numbered otherwise than the model's, which would score as chance does."""
    known, stated = log.run.class_names, log.run.input and log.run.input.vocabulary
    if known not in (None, dataset.class_names) or stated not in (None, len(dataset.class_names) + 1):
        raise InvalidInputError(f"the items of the data set {name} are not those of the model in {log.path}")


def ranking_metrics(models: Mapping[str, Logits], dataset: Dataset, backdoor: Backdoor | None) -> Iterator[Metric]:
    """Yield Recall@20 and MRR@20 of the models `before` and `after` a repair and of the baseline, and the attack's."""
    values: dict[str, float | None] = {}
    for moment, model in models.items():
        ending = "" if moment == "before" else f"_{moment}"
        values[f"recall@{TOP}{ending}"], values[f"mrr@{TOP}{ending}"] = recall_and_mrr(ranks(model, dataset.test))
        if backdoor:
            values[f"attack_success_{moment}"] = attack_success(model, spot_check(dataset), backdoor)
            values[f"exposure@{TOP}_{moment}"] = exposure(model, spot_check(dataset), backdoor)
    values[f"baseline_recall@{TOP}"], values[f"baseline_mrr@{TOP}"] = recall_and_mrr(counting_ranks(dataset))
    return (Metric(name=name, value=rounded(value)) for name, value in values.items() if value is not None)


def learning_curve(log: RoundLog, network: Network, dataset: Dataset) -> Iterator[Learning]:
    """Yield each round's mean client loss and, for evenly spaced models, Recall@20 and MRR@20 on a spot check."""
    chosen, test = evenly_spaced(log, MAX_CURVE_MODELS), spot_check(dataset)
    for number, record in tracked(log.rounds.items(), "measuring rounds", len(log.rounds)):
        recall = mrr = None
        if number in chosen:
            recall, mrr = map(rounded, recall_and_mrr(ranks(partial(network.evaluate, log.model(number)), test)))
        yield Learning(round=number, loss=_mean_loss(record), recall=recall, mrr=mrr)


def _mean_loss(record: Round) -> float | None:
    reports = [participant.metrics or {} for participant in record.participants or ()]
    losses = [report["loss"] for report in reports if "loss" in report]
    return rounded(sum(loss / len(losses) for loss in losses)) if losses else None
