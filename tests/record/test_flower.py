"""Flower's own strategies and loop, with the network replaced by function calls."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as modern
from flwr.supercore.task_identity import TaskIdentity

from flaudit.inspection.summary import info
from flaudit.inspection.validation import validate
from flaudit.record.flower import recorded
from flaudit.roundlog import RoundLog

NODES = [2**64 - 1, 11, 12, 13, 14]
START = [np.ones((3, 4), np.float32), np.array(0)]


def trained(arrays, node, number):
    move = np.random.default_rng([node, number]).normal(size=(3, 4)).astype(np.float32)
    return [arrays[0] + move, np.asarray(arrays[1] + 2)]


class Grid:
    def __init__(self, failing=()):
        self.failing = failing

    def get_node_ids(self):
        return NODES

    def send_and_receive(self, messages, timeout):
        return map(self.reply, sorted(messages, key=lambda one: one.metadata.dst_node_id))

    def reply(self, message):
        node, number = message.metadata.dst_node_id, message.content["config"]["server-round"]
        if node in self.failing:
            return Message(Error(1), reply_to=message)
        arrays = ArrayRecord(trained(message.content["arrays"].to_numpy_ndarrays(), node, number))
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": node % 100})})
        return Message(content, reply_to=message)


class OwnLoop(modern.FedAvg):
    def start(self, grid, arrays, num_rounds):
        return super().start(grid, arrays, num_rounds + 1)


class OwnRule(modern.FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, list(replies)[:2])


@pytest.fixture(autouse=True)
def _as_a_server_task(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def private(noise):
    return modern.DifferentialPrivacyServerSideFixedClipping(modern.FedAvg(fraction_evaluate=0), noise, 1.0, 5)


@pytest.mark.parametrize(
    ("build", "replayed"),
    [
        (lambda: modern.FedAvg(fraction_evaluate=0), 2),
        (lambda: modern.FedProx(fraction_evaluate=0, proximal_mu=0.1), 2),
        (lambda: modern.FedAvgM(fraction_evaluate=0, server_learning_rate=0.7, server_momentum=0.9), 2),
        (lambda: modern.FedMedian(fraction_evaluate=0), 2),
        (lambda: modern.FedTrimmedAvg(fraction_evaluate=0, beta=0.2), 2),
        (lambda: modern.MultiKrum(fraction_evaluate=0, num_malicious_nodes=1, num_nodes_to_select=3), 2),
        (lambda: modern.FedAdam(fraction_evaluate=0), 0),
        (lambda: private(0.0), 2),
        (lambda: OwnLoop(fraction_evaluate=0), 3),
        (lambda: OwnRule(fraction_evaluate=0), 0),
    ],
)
def test_strategy_trains_as_before_and_its_log_replays(build, replayed, tmp_path):
    plain, watched = (
        one.start(Grid(), ArrayRecord(START), num_rounds=2).arrays for one in (build(), recorded(build(), tmp_path))
    )
    assert [one.data for one in watched.values()] == [one.data for one in plain.values()]
    result = validate(tmp_path)
    assert (len(result.residuals), result.sealed, info(tmp_path).updates) == (replayed, True, 5 * result.rounds)


def test_update_is_stored_before_clipping_and_noise_is_declared(tmp_path):
    recorded(private(0.5), tmp_path).start(Grid(), ArrayRecord(START), num_rounds=1)
    with RoundLog(tmp_path) as log:
        position, one = next(pair for pair in log.rounds[1].updates if pair[1].client == "11")
        move = trained(START, 11, 1)[0] - START[0]
        np.testing.assert_array_equal(log.update(1, position), move.ravel())
        assert one.weight == pytest.approx(11 / 65 / np.hypot(np.linalg.norm(move), 2))
        assert log.run.aggregation.noise_std == pytest.approx(0.1)


@pytest.mark.parametrize("failing", [NODES[1:], NODES])
def test_round_with_one_reply_or_none_is_valid(failing, tmp_path):
    recorded(modern.FedAvg(fraction_evaluate=0), tmp_path).start(Grid(failing), ArrayRecord(START), num_rounds=1)
    with RoundLog(tmp_path) as log:
        statuses = {one.client: one.status for one in log.rounds[1].participants}
    assert statuses == {str(node): "no-reply" if node in failing else "aggregated" for node in NODES}
    assert len(validate(tmp_path).residuals) == 1


MOVES = dict(enumerate(np.float32([[10, 0], [20, 0], [30, 0], [0, 0.5], [0, -0.5]]), 1))
SPREAD = dict(enumerate(np.float32([[0, 0], [1, 0], [0, 1.1], [1.2, 1.2], [0.5, 0.4], [90, 0], [0, 70]]), 1))


def weights_in(path, number=1):
    with RoundLog(path) as log:
        return {int(entry.client): entry.weight for _, entry in log.rounds[number].aggregated}


def step_of(path):
    """Return a round's logged step, and what its logged weights and updates add up to."""
    with RoundLog(path) as log:
        total = sum(entry.weight * log.update(1, at) for at, entry in log.rounds[1].aggregated)
        return log.model(1) - log.model(0), total


class MovingGrid(Grid):
    """Node N claims N examples, and moves each tensor that it shares."""

    def __init__(self, moves, local=()):
        self.moves, self.local = moves, local

    def get_node_ids(self):
        return list(self.moves)

    def reply(self, message):
        node, sent = message.metadata.dst_node_id, message.content["arrays"]
        arrays = {name: Array(sent[name].numpy() + self.moves[node]) for name in sent if name not in self.local}
        metrics = MetricRecord({"num-examples": node, "train_loss": node / 2})
        return Message(RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics}), reply_to=message)


def serve(strategy, moves, path, rounds=1):
    """Record a strategy of either API under Flower's own loop."""
    start = [np.zeros(2, np.float32)]
    if hasattr(recorded(strategy, path), "start"):
        strategy.start(MovingGrid(moves), ArrayRecord(start), num_rounds=rounds)
        return

    def proxy(node):
        def fit(instructions, **_):
            moved = [parameters_to_ndarrays(instructions.parameters)[0] + moves[node]]
            return FitRes(Status(Code.OK, ""), ndarrays_to_parameters(moved), node, {})

        return SimpleNamespace(cid=str(node), fit=fit)

    manager = SimpleClientManager()
    for node in moves:
        manager.register(proxy(node))
    strategy.initialize_parameters = lambda **_: ndarrays_to_parameters(start)
    strategy.configure_evaluate = lambda **_: []
    Server(client_manager=manager, strategy=strategy).fit(rounds, None)


class SavingKrum(modern.Krum):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


class Choosy(legacy.FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        return super().aggregate_fit(server_round, [pair for pair in results if pair[0].cid > "3"], failures)


def multikrum():
    return modern.MultiKrum(fraction_evaluate=0, num_malicious_nodes=1, num_nodes_to_select=3)


def legacy_multikrum():
    return legacy.Krum(num_malicious_clients=1, num_clients_to_keep=3)


CLIPPED = {1: 1 / 6 / 10, 2: 2 / 6 / 20, 3: 3 / 6 / 30}


@pytest.mark.parametrize(
    ("build", "weights", "replayed"),
    [
        (multikrum, {2: 2 / 11, 4: 4 / 11, 5: 5 / 11}, 1),
        (legacy_multikrum, {2: 2 / 11, 4: 4 / 11, 5: 5 / 11}, 1),
        (lambda: modern.DifferentialPrivacyServerSideFixedClipping(multikrum(), 0.0, 1.0, 5), CLIPPED, 1),
        (lambda: legacy.DifferentialPrivacyServerSideFixedClipping(legacy_multikrum(), 0.0, 1.0, 5), CLIPPED, 1),
        (lambda: modern.DifferentialPrivacyServerSideAdaptiveClipping(multikrum(), 0.0, 5, 1.0), CLIPPED, 0),
        (lambda: legacy.DifferentialPrivacyServerSideAdaptiveClipping(legacy_multikrum(), 0.0, 5, 1.0), CLIPPED, 0),
        (lambda: legacy.DPFedAvgFixed(legacy.FedAvg(), 5, 1.0, 0), dict.fromkeys(MOVES, 0.2), 0),
        (lambda: OwnRule(fraction_evaluate=0), {1: 1 / 3, 2: 2 / 3}, 0),
        (Choosy, {4: 4 / 9, 5: 5 / 9}, 0),
    ],
)
def test_log_names_whom_the_server_kept_and_at_what_weight(build, weights, replayed, tmp_path):
    serve(build(), MOVES, tmp_path)
    assert weights_in(tmp_path) == pytest.approx(weights)
    np.testing.assert_allclose(*step_of(tmp_path), atol=1e-5)
    assert (len(validate(tmp_path).residuals), info(tmp_path).updates) == (replayed, 5)


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: legacy.Krum(num_malicious_clients=2), 1),
        (lambda: SavingKrum(fraction_evaluate=0, num_malicious_nodes=2), 1),
        (lambda: legacy.Bulyan(num_malicious_clients=1, to_keep=0), 5),
        (lambda: modern.Bulyan(fraction_evaluate=0, num_malicious_nodes=1), 5),
    ],
)
def test_outliers_that_a_robust_rule_drops_are_rejected(build, count, tmp_path):
    serve(build(), SPREAD, tmp_path)
    weights = weights_in(tmp_path)
    assert (5 in weights, 6 in weights, list(weights.values())) == (True, False, [1 / count] * count)
    assert validate(tmp_path).rounds == 1


def test_fairness_weights_replay(tmp_path):
    serve(modern.QFedAvg(0.5, q=2.0, fraction_evaluate=0), MOVES, tmp_path)
    assert len(validate(tmp_path).residuals) == 1


def test_median_of_clipped_replies_is_not_declared_a_median_of_the_stored_ones(tmp_path):
    median = modern.FedMedian(fraction_evaluate=0)
    serve(modern.DifferentialPrivacyServerSideFixedClipping(median, 0.0, 1.0, 5), MOVES, tmp_path)
    assert len(validate(tmp_path).residuals) == 0


def test_legacy_round_without_training_is_no_gap(tmp_path):
    class Pausing(legacy.FedAvgM):
        def configure_fit(self, server_round, parameters, client_manager):
            return [] if server_round == 2 else super().configure_fit(server_round, parameters, client_manager)

    start = ndarrays_to_parameters([np.zeros(2, np.float32)])
    serve(Pausing(initial_parameters=start, server_momentum=0.5), MOVES, tmp_path, 3)
    with RoundLog(tmp_path) as log:
        assert (log.rounds[2].participants, [record.gap for record in log.rounds.values()]) == ((), [None] * 4)
    assert [residual.round for residual in validate(tmp_path).residuals] == [1, 2, 3]


@pytest.mark.parametrize("is_start_whole", [True, False])
def test_batch_norm_that_stays_with_the_clients(is_start_whole, tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    local = [name for name in module.state_dict() if name.startswith("1.")]
    start = {name: values for name, values in module.state_dict().items() if is_start_whole or name not in local}
    strategy = recorded(modern.FedAvg(fraction_evaluate=0), tmp_path, model=module, example=torch.eye(2))
    strategy.start(MovingGrid(MOVES, local), ArrayRecord(start), num_rounds=2)
    result = validate(tmp_path)
    assert (len(result.residuals), result.has_architecture, info(tmp_path).updates) == (2, True, 10)


def test_legacy_lists_without_batch_norm(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
    state = {name: values.numpy() for name, values in module.state_dict().items()}
    shared = [values for name, values in state.items() if not name.startswith("1.")]
    strategy = recorded(legacy.FedAvg(), tmp_path, model=module, example=torch.eye(2))
    run_legacy(strategy, lambda node: ndarrays_to_parameters([part + node % 7 for part in shared]), [*state.values()])
    with RoundLog(tmp_path) as log:
        moved = {name for name, span in log.layout.spans.items() if (log.model(1) != log.model(0))[span].all()}
    assert moved - {"1.num_batches_tracked"} == {"0.weight", "0.bias", "2.weight", "2.bias"}
    assert len(validate(tmp_path).residuals) == 1


def run_legacy(strategy, reply, start=START[:1]):
    manager, parameters = SimpleClientManager(), ndarrays_to_parameters(start)
    for node in NODES:
        manager.register(SimpleNamespace(cid=str(node)))
    sampled = [proxy for proxy, _ in strategy.configure_fit(1, parameters, manager)]
    results = [(one, FitRes(Status(Code.OK, ""), reply(int(one.cid)), int(one.cid) % 100, {})) for one in sampled]
    strategy.aggregate_fit(1, results, [])


@pytest.mark.parametrize(
    "build",
    [
        legacy.FedAvg,
        legacy.FedMedian,
        legacy.FedTrimmedAvg,
        lambda: legacy.FedAvgM(initial_parameters=ndarrays_to_parameters(START[:1]), server_learning_rate=0.5),
        lambda: legacy.DifferentialPrivacyServerSideFixedClipping(legacy.FedAvg(), 0.0, 1.0, 5),
    ],
)
def test_legacy_strategy_replays(build, tmp_path):
    run_legacy(recorded(build(), tmp_path), lambda node: ndarrays_to_parameters(trained(START, node, 1)[:1]))
    assert (len(validate(tmp_path).residuals), info(tmp_path).updates) == (1, 5)


def test_secure_aggregate_in_every_result_is_not_taken_for_updates(tmp_path):
    run_legacy(recorded(legacy.FedAvg(), tmp_path), lambda _: ndarrays_to_parameters([START[0] + 2]))
    with RoundLog(tmp_path) as log:
        assert (len(log.rounds[1].aggregated), log.rounds[1].updates) == (5, [])
        assert log.aggregate(1).tolist() == [2] * 12
    assert list(tmp_path.rglob("update-*")) == []
