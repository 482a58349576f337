"""The component under NVFlare's own workflows and aggregators, in one process."""

import copy
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from nvflare import FedJob
from nvflare.apis.client import Client
from nvflare.apis.dxo import DXO, DataKind, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReservedKey
from nvflare.apis.fl_context import FLContext, FLContextManager
from nvflare.apis.impl.wf_comm_server import WFCommServer
from nvflare.apis.server_engine_spec import ServerEngineSpec
from nvflare.apis.utils.event import fire_event_to_components
from nvflare.app_common.abstract.learnable_persistor import LearnablePersistor
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.aggregators import InTimeAccumulateWeightedAggregator
from nvflare.app_common.app_constant import AlgorithmConstants, AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.ccwf import SwarmServerController
from nvflare.app_common.shareablegenerators import FullModelShareableGenerator
from nvflare.app_common.workflows.cyclic import Cyclic
from nvflare.app_common.workflows.cyclic_ctl import CyclicController
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.app_common.workflows.model_controller import ModelController
from nvflare.app_common.workflows.scaffold import Scaffold
from nvflare.app_common.workflows.scatter_and_gather import ScatterAndGather
from nvflare.app_common.workflows.scatter_and_gather_scaffold import ScatterAndGatherScaffold
from nvflare.private.fed.server.server_json_config import WorkFlow
from nvflare.private.fed.server.server_runner import ServerRunner, ServerRunnerConfig

from flaudit.errors import UsageError
from flaudit.inspection.validation import validate
from flaudit.record.nvflare import RoundRecorder, recorded
from flaudit.roundlog import RoundLog


def test_weighted_differences_replay_and_a_late_one_is_rejected(tmp_path):
    component, context = RoundRecorder(str(tmp_path), site_weights={"b": 2.0}), FLContext()
    aggregator = InTimeAccumulateWeightedAggregator(aggregation_weights={"b": 2.0})
    aggregator.handle_event(EventType.START_RUN, context)

    def fire(event, site=None, props=()):
        context.set_peer_context(peer := FLContext())
        peer.set_prop(ReservedKey.IDENTITY_NAME, site)
        for key, value in dict(props).items():
            context.set_prop(key, value)
        component.handle_event(event, context)

    fire(EventType.START_RUN)
    fire(AppEventType.ROUND_STARTED, props={AppConstants.CURRENT_ROUND: 0})
    task = DXO(DataKind.WEIGHTS, {"w": np.ones(3)}).to_shareable()
    task.set_header(AppConstants.CURRENT_ROUND, 0)
    for site in ("a", "b", "late", "silent"):
        fire(AppEventType.BEFORE_TRAIN_TASK, site, {AppConstants.TRAIN_SHAREABLE: task})
    for site, steps, move in zip(("a", "b", "late"), (4, 6, 1), np.eye(3), strict=True):
        meta = {"NUM_STEPS_CURRENT_ROUND": steps, "initial_metrics": {"inference_loss": np.float32(steps / 2)}}
        result = DXO(DataKind.WEIGHT_DIFF, {"w": move}, meta).to_shareable()
        result.set_peer_props({ReservedKey.IDENTITY_NAME: site})
        result.add_cookie(AppConstants.CONTRIBUTION_ROUND, -1 if site == "late" else 0)
        outcome = {AppConstants.AGGREGATION_ACCEPTED: aggregator.accept(result, context)}
        fire(AppEventType.AFTER_CONTRIBUTION_ACCEPT, site, outcome | {AppConstants.TRAINING_RESULT: result})
    model = {"weights": {"w": 1 + from_shareable(aggregator.aggregate(context)).data["w"]}}
    fire(AppEventType.AFTER_SHAREABLE_TO_LEARNABLE, props={AppConstants.GLOBAL_MODEL: model})
    fire(EventType.END_RUN)

    assert [one.round for one in validate(tmp_path).residuals] == [1]
    with RoundLog(tmp_path) as log:
        assert log.rounds[1].participants[1].metrics == {"inference_loss": 3.0}
        assert [(one.status, one.weight) for one in log.rounds[1].participants] == [
            ("aggregated", 0.25),
            ("aggregated", 0.75),
            ("rejected", None),
            ("no-reply", None),
        ]


START = {"body": np.ones(2, np.float32), "head": np.ones(1, np.float32)}
MOVES = {"a": {"body": [4, 0], "head": [8]}, "b": {"body": [0, 4], "head": [-4]}}


class Persistor(LearnablePersistor):
    def load(self, fl_ctx):
        return make_model_learnable(copy.deepcopy(START), {})

    def save(self, learnable, fl_ctx):
        self.saved = learnable["weights"]


def site(steps=(1, 3), kind=DataKind.WEIGHT_DIFF, omitted=None):
    """Return a function that answers a task as one of the two sites."""

    def train(name, task):
        sent = from_shareable(task)
        model = sent.data[AppConstants.MODEL_WEIGHTS].data if sent.data_kind == DataKind.COLLECTION else sent.data
        start = START | model if kind == DataKind.WEIGHTS else dict.fromkeys(START, 0)
        values = {key: start[key] + np.float32(move) for key, move in MOVES[name].items() if (name, key) != omitted}
        controls = {key: np.zeros_like(value) for key, value in START.items()}
        meta = {"NUM_STEPS_CURRENT_ROUND": steps[name == "b"], AlgorithmConstants.SCAFFOLD_CTRL_DIFF: controls}
        result = DXO(kind, values, meta)
        if sent.data_kind == DataKind.COLLECTION:
            parts = {AppConstants.MODEL_WEIGHTS: result, AlgorithmConstants.SCAFFOLD_CTRL_DIFF: DXO(kind, controls)}
            result = DXO(DataKind.COLLECTION, parts)
        return result.to_shareable()

    return train


def serve(workflow, path, train, declared=None, **aggregator):
    """Run a workflow under NVFlare's own runner, with function calls for a network. Return the saved model."""
    parts = {
        "persistor": Persistor(),
        "aggregator": InTimeAccumulateWeightedAggregator(**aggregator),
        "shareable_generator": FullModelShareableGenerator(),
        "recorder": RoundRecorder(str(path), aggregation=declared),
        "workflow": workflow,
    }
    engine, clients = MagicMock(ServerEngineSpec), [Client(name, name) for name in MOVES]
    engine.new_context = FLContextManager(engine, "server", "job").new_context
    engine.fire_event = lambda event, context: fire_event_to_components(event, list(parts.values()), context)
    engine.get_component, engine.get_clients = parts.get, lambda: clients
    workflow.set_communicator(WFCommServer())
    runner = ServerRunner(ServerRunnerConfig(60, 0, [WorkFlow("workflow", workflow)], {}, {}), "job", engine)
    runner.status = "started"

    def context_of(client):
        context = engine.new_context()
        context.set_peer_context(FLContextManager(None, client.name, "job").new_context())
        return context

    engine.fire_event(EventType.START_RUN, engine.new_context())
    server = threading.Thread(target=runner._execute_run, daemon=True)
    server.start()
    while server.is_alive():
        for client in clients:
            name, task_id, task = runner.process_task_request(client, context_of(client))
            if task_id:
                result = train(client.name, task)
                result.set_cookie_jar(task.get_cookie_jar())
                runner.process_submission(client, name, task_id, result, context_of(client))
        server.join(0.002)
    engine.fire_event(EventType.END_RUN, engine.new_context())
    return getattr(parts["persistor"], "saved", None)


QUICK = {"num_rounds": 2, "task_check_period": 0.002}


def gathering(kind=ScatterAndGather):
    return kind(min_clients=2, wait_time_after_min_received=0, persistor_id="persistor", **QUICK)


def check(path, saved, weights, updates=([4, 0, 8], [0, 4, -4]), replayed=2):
    """Check the last of two rounds, and return the sites' claims."""
    result = validate(path)
    assert (len(result.residuals), result.rounds, result.sealed) == (replayed, 2, True)
    with RoundLog(path) as log:
        assert [record.gap for record in log.rounds.values()] == [None] * 3
        np.testing.assert_allclose(log.model(2), np.concatenate(list((START | saved).values())))
        entries = sorted(log.rounds[2].updates, key=lambda pair: pair[1].client)
        assert [entry.weight or 0 for _, entry in entries] == pytest.approx(weights)
        np.testing.assert_allclose([log.update(2, position) for position, _ in entries], updates, atol=1e-5)
        return [entry.claimed_weight for _, entry in entries]


@pytest.mark.parametrize(
    ("build", "kind", "weights"),
    [
        (lambda: FedAvg(aggregation_weights={"a": 9}, **QUICK), DataKind.WEIGHTS, [0.75, 0.25]),
        (lambda: Scaffold(**QUICK), DataKind.WEIGHTS, [0.25, 0.75]),
        (lambda: Cyclic(**QUICK), DataKind.WEIGHTS, [1, 1]),
        (lambda: CyclicController(memory_gc_rounds=0, **QUICK), DataKind.WEIGHTS, [1, 1]),
        (lambda: CyclicController(memory_gc_rounds=0, persist_every_n_rounds=0, **QUICK), DataKind.WEIGHT_DIFF, [1, 1]),
    ],
)
def test_workflow_is_recorded_with_the_weights_that_it_used(build, kind, weights, tmp_path):
    assert check(tmp_path, serve(build(), tmp_path, site(kind=kind)), weights) == [1, 3]


def test_scaffold_that_sends_collections(tmp_path):
    kinds = dict.fromkeys([AppConstants.MODEL_WEIGHTS, AlgorithmConstants.SCAFFOLD_CTRL_DIFF], DataKind.WEIGHT_DIFF)
    saved = serve(gathering(ScatterAndGatherScaffold), tmp_path, site(), expected_data_kind=kinds)
    check(tmp_path, saved, [0.25, 0.75])


@pytest.mark.parametrize(
    ("build", "steps", "options", "weights"),
    [
        (gathering, (10, -100), {}, [-1 / 9, 10 / 9]),
        (gathering, (10, 0), {}, [1, 0]),
        (gathering, (1, 3), {"aggregation_weights": {"a": 3}}, [0.5, 0.5]),
        (gathering, (1, 3), {"weigh_by_local_iter": False}, [0.25, 0.25]),
        (lambda: FedAvg(**QUICK), (10, -100), {}, [10 / 11, 1 / 11]),
    ],
)
def test_claim_is_kept_beside_the_weight_that_it_got(build, steps, options, weights, tmp_path):
    assert check(tmp_path, serve(build(), tmp_path, site(steps), **options), weights) == list(steps)


@pytest.mark.parametrize("kind", [DataKind.WEIGHTS, DataKind.WEIGHT_DIFF])
def test_excluded_tensor_moves_nothing(kind, tmp_path):
    saved = serve(FedAvg(exclude_vars="he.d", **QUICK), tmp_path, site(kind=kind))
    check(tmp_path, saved, [0.25, 0.75], ([4, 0, 0], [0, 4, 0]))


@pytest.mark.parametrize("kind", [DataKind.WEIGHTS, DataKind.WEIGHT_DIFF])
def test_tensor_from_one_site_alone_is_wholly_its_doing(kind, tmp_path):
    saved = serve(gathering(), tmp_path, site(kind=kind, omitted=("b", "head")), expected_data_kind=kind)
    check(tmp_path, saved, [0.25, 0.75], ([4, 0, 32], [0, 4, 0]))


def test_server_optimizer_that_announces_no_model(tmp_path):
    class HalfStep(FedAvg):  # As NVFlare's FedOpt does.
        def update_model(self, model, aggregate):
            model.params = {name: model.params[name] + step / 2 for name, step in aggregate.params.items()}
            return model

    check(tmp_path, serve(HalfStep(**QUICK), tmp_path, site()), [0.25, 0.75], replayed=0)


def test_tensor_from_one_site_alone_replays_under_a_declared_optimizer(tmp_path):
    velocity = dict.fromkeys(START, 0)

    class Momentum(FedAvg):
        def update_model(self, model, aggregate):
            velocity.update({name: 0.9 * velocity[name] + step for name, step in aggregate.params.items()})
            model.params = {name: values + velocity[name] for name, values in model.params.items()}
            return model

    saved = serve(Momentum(**QUICK), tmp_path, site(omitted=("b", "head")), {"optimizer": "momentum", "momentum": 0.9})
    check(tmp_path, saved, [0.25, 0.75], ([4, 0, 32], [0, 4, 0]))


def test_workflow_that_cannot_be_recorded_says_so_before_it_trains(tmp_path, caplog):
    job, swarm = FedJob(), SwarmServerController(num_rounds=1)
    job.to_server(swarm)
    with pytest.raises(UsageError, match="cannot record the workflow SwarmServerController"):
        recorded(SimpleNamespace(_job=job), tmp_path)
    context = FLContextManager(SimpleNamespace(get_component={"swarm": swarm}.get)).new_context()
    context.set_prop(FLContextKey.WORKFLOW, "swarm")
    RoundRecorder(str(tmp_path)).handle_event(EventType.START_WORKFLOW, context)
    assert "cannot record the workflow SwarmServerController" in caplog.text


def test_workflow_without_round_numbers_says_so(tmp_path, caplog):
    class Unnumbered(ModelController):
        def run(self):
            self.send_model_and_wait(data=self.load_model())

    serve(Unnumbered(task_check_period=0.002), tmp_path, site())
    assert "give each round a new `current_round`" in caplog.text
