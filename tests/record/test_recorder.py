import errno
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from flaudit.aggregation import ServerOptimizer, combine
from flaudit.convert.run import convert
from flaudit.convert.settings import Conversion
from flaudit.errors import RuleError, UsageError
from flaudit.inspection.summary import info
from flaudit.inspection.validation import validate
from flaudit.model.network import Network
from flaudit.record import Aggregation, Recorder
from flaudit.roundlog import RoundLog

CLAIMS = {"a": 1, "b": 3}
KILLED = """
import os, signal, sys
import numpy as np
from flaudit.record import Recorder

steps, flush = iter(range(int(sys.argv[1]), -1, -1)), os.fsync
os.fsync = lambda descriptor: flush(descriptor) if next(steps) else os.kill(os.getpid(), signal.SIGKILL)
recorder, model = Recorder("log"), np.zeros(4)
while True:
    recorder.begin_round(model)
    recorder.add_update("a", model + 1)
    recorder.end_round(model := model + 1)
    assert "torch" not in sys.modules
    print(int(model[0]), flush=True)
"""


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(recorder, rounds, model=None, rate=1.0):
    """Run FedAvg on one vector, counting from 1 as Flower does."""
    model = np.ones(50, np.float32) if model is None else model
    for number in range(1, rounds + 1):
        recorder.begin_round(model, number)
        moves = np.random.default_rng(number).normal(size=(2, len(model))).astype(np.float32)
        for (client, claim), move in zip(CLAIMS.items(), moves, strict=True):
            recorder.add_update(client, model + move, claim)
        model = model + rate * (moves[0] + 3 * moves[1]) / 4
        recorder.end_round(model)
    return model


def replayed(path="log"):
    return [one.round for one in validate(path).residuals]


def test_rounds_replay_with_their_weights(caplog):
    with Recorder("log", aliases={"a": "north"}) as recorder:
        final = train(recorder, 3)
    with RoundLog("log") as log:
        found = [(one.client, one.weight, one.claimed_weight) for one in log.rounds[2].participants]
        assert found == [("north", 0.25, 1), ("b", 0.75, 3)]
        np.testing.assert_array_equal(log.model(3), final)
        assert log.sealed
    assert (replayed(), caplog.text) == ([1, 2, 3], "")


@pytest.mark.parametrize("flushes", [1, 5, 13, 16, 19, 26])
def test_kill_keeps_every_committed_round_and_the_log_goes_on(flushes):
    result = subprocess.run([sys.executable, "-c", KILLED, str(flushes)], capture_output=True, text=True, check=False)
    assert result.returncode == -signal.SIGKILL, result.stderr
    ended = list(map(int, result.stdout.split()))
    committed = max(len(list(Path("log").glob("rounds/*/round.json"))) - 1, 0)
    with Recorder("log") as recorder:
        train(recorder, 1, np.full(4, float(committed)))
    assert recorder.path.name == "log"
    assert replayed()[: len(ended)] == ended
    assert replayed()[-1] == info("log").last_round


def test_restart_goes_on_counting_and_marks_a_return_to_an_earlier_model():
    with Recorder("log") as recorder:
        model = train(recorder, 2)
    for _ in range(2):
        with Recorder("log") as recorder:
            train(recorder, 1, model)
    assert replayed() == [1, 2, 3, 5]
    with RoundLog("log") as log:
        assert (log.rounds[4].participants, log.rounds[5].source) == (None, {"server_round": 1})
        assert "restarted" in log.rounds[4].gap


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("is_sealed", [True, False])
@pytest.mark.parametrize("start", [1.0, 2.0], ids=["same start", "other start"])
def test_fresh_run_gets_its_own_log_and_its_restart_finds_it(start, is_sealed):
    with Recorder("log") as recorder:
        train(recorder, 2)
    if not is_sealed:
        Path("log/seal.json").unlink()
    before = contents("log")
    with Recorder("log") as recorder:
        model = train(recorder, 3, np.full(50, start, np.float32))
    with Recorder("log") as recorder:
        train(recorder, 1, model)
    assert (contents("log"), recorder.path.name, replayed("log-2")) == (before, "log-2", [1, 2, 3, 4])


def test_runs_that_share_a_recorder_do_not_share_a_log():
    with Recorder("log") as recorder:
        for rounds in (1, 2, 3):
            train(recorder, rounds)
    assert [replayed(path) for path in ("log", "log-2", "log-3")] == [[1], [1, 2], [1, 2, 3]]


def test_tensor_that_a_client_smuggles_into_the_model_hides_no_round():
    with Recorder("log") as recorder:
        model = {"body": [0.0]}
        for value in (1.0, 2.0):
            recorder.begin_round(model)
            recorder.add_update("a", model := {"body": [value], "stray": [7.0]})
            recorder.end_round(model)
    assert replayed() == [1, 2]
    assert "tensors that it did not start with" in " ".join(info("log").cautions)


def test_both_replies_of_one_client_are_kept():
    with Recorder("log") as recorder:
        recorder.begin_round(np.zeros(2))
        recorder.add_sampled(["caf\u00e9"])
        recorder.add_update("caf\u00e9", np.array([4.0, 0]), 1, payload="delta")
        recorder.add_update("cafe\u0301", np.array([0, 4.0]), 3)
        recorder.end_round(np.array([1.0, 3]))
    with RoundLog("log") as log:
        found = [(entry.client, entry.weight, log.update(1, at).tolist()) for at, entry in log.rounds[1].updates]
    assert (found, replayed()) == ([("caf\u00e9", 0.25, [4, 0]), ("caf\u00e9", 0.75, [0, 4])], [1])


@pytest.mark.parametrize(
    ("result", "stored", "gains"),
    [
        ({"head": [2.0]}, 4, None),
        ({"head": [5.0]}, 16, {"head": 4}),
        ({"head": [1.0]}, 0, {"head": 0}),
        ({}, 0, {"head": 0}),
    ],
    ids=["as unchanged", "over its senders", "ignored", "dropped from the model"],
)
def test_tensor_that_one_client_omits_is_logged_as_the_server_took_it(result, stored, gains, caplog):
    with Recorder("log") as recorder:
        recorder.begin_round({"body": [1.0], "head": [1.0]})
        recorder.add_update("a", {"body": [5.0], "head": [5.0]}, 1)
        recorder.add_update("b", {"body": [9.0], "own": [7.0]}, 3)
        recorder.end_round({"body": [8.0]} | result)
    with RoundLog("log") as log:
        assert [log.update(1, position).tolist() for position in (0, 1)] == [[4, stored], [8, 0]]
        assert (log.rounds[1].source or {}).get("tensor_gains") == gains
    assert (replayed(), caplog.text) == ([1], "")


@pytest.mark.parametrize(
    ("server", "is_excluded"),
    [
        (Aggregation(optimizer="momentum", momentum=0.9, learning_rate=0.5), False),
        (Aggregation(optimizer="adam", momentum=0.9, learning_rate=0.1), False),
        (Aggregation(optimizer="adam", momentum=0.9, learning_rate=0.1), True),
        (Aggregation(rule="median"), True),
        (Aggregation(rule="trimmed-mean", trim=0.25), True),
    ],
)
def test_tensor_that_is_weighted_apart_replays_under_any_rule(server, is_excluded, caplog):
    rng, model = np.random.default_rng(0), {"body": np.ones(6, np.float32), "head": np.ones(3, np.float32)}
    optimizers = {name: ServerOptimizer(server, len(values)) for name, values in model.items()}
    with Recorder("log", aggregation=server) as recorder:
        for omitting in (0, 2, 0, 1):
            recorder.begin_round(model)
            sent = [{name: rng.standard_normal(len(model[name]), np.float32) for name in model} for _ in range(4)]
            for client, delta in enumerate(sent):
                if client < omitting and not is_excluded:
                    del delta["head"]
                recorder.add_update(client, delta, payload="delta")
            for name in ["body"] if is_excluded else model:
                parts = [delta[name] for delta in sent if name in delta]
                aggregate = combine(server, parts, [1 / len(parts)] * len(parts), len(parts[0]))
                model[name] = model[name] + optimizers[name].step(aggregate)
            recorder.end_round(model)
    assert (replayed(), caplog.text) == ([1, 2, 3, 4], "")
    with RoundLog("log") as log:
        assert log.rounds[2].source["tensor_gains"] == {"head": 0 if is_excluded else 2}
        np.testing.assert_array_equal(log.update(4, 3)[:6], sent[3]["body"])


@pytest.mark.parametrize("result", [{"body": [1.0], "head": [1.0]}, {"body": [7.0], "head": [50.0]}])
def test_updates_stay_as_sent_if_no_gain_explains_the_model(result, caplog):
    with Recorder("log") as recorder:
        recorder.begin_round({"body": [1.0], "head": [1.0]})
        recorder.add_update("a", {"body": [5.0], "head": [5.0]})
        recorder.add_update("b", {"body": [9.0]})
        recorder.end_round(result)
    with RoundLog("log") as log:
        assert log.update(1, 0).tolist() == [4, 4]
    assert "do not give the new global model" in caplog.text


@pytest.mark.parametrize(
    ("refused", "rounds"), [("update-1", [1, 3]), (".safetensors", [1]), ("", [1])], ids=["updates", "arrays", "all"]
)
def test_full_disk_leaves_a_marked_gap(monkeypatch, refused, rounds):
    open_file = Path.open

    def fail_in_round_2(path, mode="r", *args, **kwargs):
        if mode == "wb" and "000002" in str(path) and refused in path.name:
            path.touch()
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_file(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", fail_in_round_2)
    with Recorder("log") as recorder:
        train(recorder, 3)
    assert replayed() == rounds
    assert "No space left" in " ".join(info("log").cautions)
    with RoundLog("log") as log:
        assert log.rounds[3].has_all_updates


def test_nothing_after_the_constructor_raises(caplog):
    Path("file").touch()
    with Recorder("file/log") as recorder:
        train(recorder, 1)
    assert "could not record" in caplog.text
    with Recorder("log") as recorder:
        recorder.begin_round([np.ones(2)])
        recorder.add_update("odd", [np.ones(3)], 1)
        recorder.add_update("", [np.zeros(2)], float("nan"), accepted=False)
        recorder.add_update("fine", [np.zeros(2)], 1)
        recorder.end_round([np.zeros(2)])
    with RoundLog("log") as log:
        assert [one.client for _, one in log.rounds[1].updates] == ["fine"]
        assert "has shape [3], not [2]" in log.rounds[1].gap
    with pytest.raises(UsageError, match="directory"):
        Recorder("log.h5")


def test_model_that_no_log_can_hold_leaves_no_folder(caplog):
    with Recorder("log") as recorder:
        recorder.begin_round([np.arange(3)])
    assert ("no parameters" in caplog.text, list(Path().iterdir())) == (True, [])


def test_model_that_cannot_be_stored_does_not_shift_later_rounds():
    with Recorder("log") as recorder:
        recorder.begin_round(np.ones(2))
        recorder.end_round(np.ones(3))
        recorder.begin_round(np.zeros(2))
        recorder.end_round(np.ones(2))
    with RoundLog("log") as log:
        assert (list(log.rounds), log.checkpoints) == ([0, 1, 2], [0, 2])


def test_each_lost_round_is_a_gap_that_lists_its_clients():
    with Recorder("log") as recorder:
        train(recorder, 1)
        for number in (2, 3, 4):
            recorder.begin_round(np.ones(3), number)
            recorder.add_sampled(CLAIMS)
            recorder.end_round(np.ones(3))
    assert info("log").cautions[0].startswith("round 2: a round's start was not recorded")
    with RoundLog("log") as log:
        assert all(log.rounds[number].gap and len(log.rounds[number].participants) == 2 for number in (2, 3, 4))


def test_other_files_another_model_and_a_busy_log_are_left_alone():
    Path("own").mkdir()
    Path("own/run.json").write_text("mine")
    with Recorder("own") as recorder, Recorder("own") as rival:
        train(recorder, 1)
        train(rival, 1)
    digest = info("own-2").digest
    with Recorder("own-2") as other:
        train(other, 1, np.ones(3))
    assert [one.path.name for one in (recorder, rival, other)] == ["own-2", "own-3", "own-2-2"]
    assert (Path("own/run.json").read_text(), info("own-2").digest) == ("mine", digest)


def test_secure_aggregation_stores_no_update():
    with Recorder("log", aggregation=Aggregation(secure=True)) as recorder:
        train(recorder, 2)
    assert (info("log").updates, info("log").clients, list(Path().rglob("update-*"))) == (0, 2, [])


def test_arrays_are_stored_before_the_server_averages_into_them():
    with Recorder("log") as recorder:
        recorder.begin_round(np.zeros(2))
        first, second = np.array([2.0, 0]), np.array([0, 2.0])
        recorder.add_update("a", first)
        recorder.add_update("b", second)
        first[:] = (first + second) / 2
        recorder.end_round(first)
    with RoundLog("log") as log:
        assert log.update(1, 0).tolist() == [2, 0]


def test_memory_does_not_grow_with_the_clients():
    def peak(clients):
        with Recorder(f"log{clients}") as recorder:
            recorder.begin_round(model)
            tracemalloc.start()
            for client in range(clients):
                recorder.add_update(client, model + client)
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return most

    model = np.zeros(2**20, np.float32)
    assert peak(12) < peak(2) + model.nbytes


def test_wrong_rule_is_reported_at_once_and_can_be_corrected(caplog):
    with Recorder("log") as recorder:
        train(recorder, 2, rate=0.5)
    assert "do not give the new global model" in caplog.text
    with pytest.raises(RuleError, match="RL-016"):
        convert("log", "wrong.h5", Conversion(server_lr=0.7))
    convert("log", "right.h5", Conversion(server_lr=0.5))
    assert replayed("right.h5") == [1, 2]
    with RoundLog("right.h5") as log:
        assert log.run.source["restated_from"] == info("log").digest


def test_module_and_random_state_are_left_as_they_are():
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    before, seed = {name: one.clone() for name, one in module.state_dict().items()}, torch.get_rng_state()
    with Recorder("log", model=module, example=torch.zeros(1, 3)) as recorder:
        recorder.begin_round([one + 1 for one in before.values()])
        recorder.end_round(None)
    torch.testing.assert_close(dict(module.state_dict()), before)
    assert (module.training, torch.equal(seed, torch.get_rng_state())) == (True, True)
    assert validate("log").has_architecture


def test_frozen_base_is_stored_once_and_must_stay_frozen(caplog):
    module = nn.Sequential(nn.Linear(30, 4).requires_grad_(False), nn.Linear(4, 2))
    adapter = {name: one for name, one in module.state_dict().items() if name.startswith("1.")}
    with Recorder("log", model=module, example=torch.zeros(1, 30)) as recorder:
        recorder.begin_round(adapter)
        recorder.end_round(adapter | {"0.bias": torch.ones(4)})
    assert "declares it frozen" in caplog.text
    with RoundLog("log") as log:
        assert (log.layout.size, log.checkpoints) == (10, [0])
        found = Network(log).evaluate(log.model(0), np.ones((1, 30), np.float32))
    np.testing.assert_allclose(found, module(torch.ones(1, 30)).detach(), atol=1e-6)


def train_module(recorder, module, rounds=1, *, is_whole=True):
    """Run rounds in which one client moves every trained parameter."""
    for _ in range(rounds):
        state = {name: one for name, one in module.named_parameters() if is_whole or one.requires_grad}
        recorder.begin_round(state)
        for one in state.values():
            one.data += one.requires_grad
        recorder.add_update("a", state)
        recorder.end_round(state)


@pytest.mark.parametrize(
    ("is_whole", "logs"), [(True, {"log": [1, 2, 3, 4]}), (False, {"log": [1, 2], "log-2": [3, 4]})]
)
def test_unfreezing_a_layer_loses_no_round(is_whole, logs):
    module = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))
    with Recorder("log", model=module, example=torch.zeros(1, 4)) as recorder:
        train_module(recorder, module, 2, is_whole=is_whole)
        train_module(recorder, module.requires_grad_(), 2, is_whole=is_whole)
    assert {path.name: replayed(path) for path in Path().iterdir()} == logs
    assert ("another log" in " ".join(info("log").cautions)) != is_whole


@pytest.mark.parametrize("classes", [[0, 1], np.array(["0", "1"])])
def test_class_names_and_aliases_become_strings(classes):
    with Recorder("log", class_names=classes, aliases={"a": 1}) as recorder:
        train(recorder, 1)
    with RoundLog("log") as log:
        assert (log.run.class_names, log.participant(1, 0).client) == (("0", "1"), "1")


def test_module_that_cannot_be_copied_costs_only_the_architecture():
    module = nn.Linear(4, 2)
    module.lock = threading.Lock()
    with Recorder("log", model=module, example=torch.zeros(1, 4)) as recorder:
        train_module(recorder, module)
    assert (replayed(), validate("log").has_architecture) == ([1], False)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_module_with_weight_norm_can_be_recorded_and_run(monkeypatch):
    module = nn.utils.weight_norm(nn.Linear(4, 2))
    with Recorder("log", model=module, example=torch.zeros(1, 4)) as recorder:
        train_module(recorder, module)
    monkeypatch.setattr("flaudit.model.network.build_module", lambda _: module)
    with RoundLog("log") as log:
        found = Network(log, "any").evaluate(log.model(1), np.ones((1, 4), np.float32))
    np.testing.assert_allclose(found, module(torch.ones(1, 4)).detach(), atol=1e-5)
