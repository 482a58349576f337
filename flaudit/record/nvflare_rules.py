"""What NVFlare's own workflows do with the results, in the log's terms."""

import math
from collections.abc import Mapping
from typing import Any

from nvflare.apis.dxo import DataKind
from nvflare.app_common.aggregators import InTimeAccumulateWeightedAggregator
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.ccwf.cse_server_ctl import CrossSiteEvalServerController
from nvflare.app_common.shareablegenerators import FullModelShareableGenerator
from nvflare.app_common.workflows.base_fedavg import BaseFedAvg
from nvflare.app_common.workflows.cross_site_eval import CrossSiteEval
from nvflare.app_common.workflows.cross_site_model_eval import CrossSiteModelEval
from nvflare.app_common.workflows.cyclic import Cyclic
from nvflare.app_common.workflows.cyclic_ctl import CyclicController
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.app_common.workflows.initialize_global_weights import InitializeGlobalWeights
from nvflare.app_common.workflows.lr.fedavg import FedAvgLR
from nvflare.app_common.workflows.model_controller import ModelController
from nvflare.app_common.workflows.scaffold import Scaffold
from nvflare.app_common.workflows.scatter_and_gather import ScatterAndGather
from nvflare.app_common.workflows.statistics_controller import StatisticsController

from flaudit.aggregation import Aggregation

RELAYS = (Cyclic, CyclicController)
NOT_TRAINING = (
    CrossSiteEval,
    CrossSiteEvalServerController,
    CrossSiteModelEval,
    InitializeGlobalWeights,
    StatisticsController,
)


def refusal_of(workflow: Any) -> str | None:
    """Return why a workflow's training cannot be recorded, or None if it can or there is none."""
    known = (*NOT_TRAINING, ModelController, ScatterAndGather, CyclicController)
    if isinstance(workflow, known) and not isinstance(workflow, FedAvgLR):
        return None
    return (
        f"flaudit cannot record the workflow {type(workflow).__name__}; it records those in which the server "
        "exchanges models with the sites through ModelController, ScatterAndGather or CyclicController"
    )


def aggregation_of(workflow: Any) -> Aggregation:
    """Return a workflow's rule, which is `unknown` unless NVFlare's own code takes a weighted sum."""
    is_sum = workflow is None or isinstance(workflow, RELAYS)
    if isinstance(workflow, ScatterAndGather):
        averager = averager_of(workflow)
        is_sum = (
            averager is not None
            and (averager.aggregation_helper.weigh_by_local_iter or averager.expected_data_kind != DataKind.WEIGHTS)
            and _inherits(workflow.shareable_gen, FullModelShareableGenerator, "shareable_to_learnable")
        )
    elif isinstance(workflow, BaseFedAvg):
        is_sum = (
            getattr(workflow, "aggregator", None) is None
            and any(_inherits(workflow, known, "run") for known in (FedAvg, Scaffold))
            and _inherits(workflow, BaseFedAvg, "aggregate", "aggregate_fn", "update_model")
        )
    return Aggregation(rule="mean" if is_sum else "unknown")


def averager_of(workflow: Any) -> Any:
    """Return the `DXOAggregator` that averages a workflow's weights, if it has one."""
    aggregator = getattr(workflow, "aggregator", None)
    if not _inherits(aggregator, InTimeAccumulateWeightedAggregator, "accept", "aggregate"):
        return None
    by_key = aggregator.dxo_aggregators  # type: ignore[union-attr]
    return by_key.get(AppConstants.MODEL_WEIGHTS) or next(iter(by_key.values()))


def weight_of(workflow: Any, site: str, claim: Any, site_weights: Mapping[str, float]) -> float:
    """Return a site's weight before the round's are scaled to sum to 1."""
    steps = steps_of(claim)
    if isinstance(workflow, ModelController) and (isinstance(claim, bool) or not 0 < (steps or 0) < math.inf):
        steps = None  # Only these workflows distrust a claim.
    configured = getattr(averager_of(workflow) or workflow, "aggregation_weights", None) or site_weights
    site_weight = configured.get(site)
    return (1.0 if site_weight is None else site_weight) * (1.0 if steps is None else steps)


def steps_of(claim: Any) -> float | None:
    """Return the steps that a site claims, if they are a number."""
    try:
        return float(claim)
    except (TypeError, ValueError, OverflowError):
        return None


def _inherits(component: Any, owner: type, *methods: str) -> bool:
    return all(getattr(type(component), method, None) is getattr(owner, method) for method in methods)
