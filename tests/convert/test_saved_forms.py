"""One small federation, saved in each form that scripts use, must always give the same log."""

import argparse
import json
import unicodedata
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from flaudit.convert.contents import checkpoint_in
from flaudit.convert.formats import load_checkpoint
from flaudit.convert.run import convert, plan
from flaudit.convert.settings import Conversion
from flaudit.errors import InvalidInputError
from flaudit.inspection.summary import info
from flaudit.inspection.validation import validate
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog

FACTORY = f"{__name__}:build"
WITH_MODEL = {"model": FACTORY, "example": "x.npy"}
EXAMPLES = {"a": 10, "b": 30, "c": 60}
EQUAL = dict.fromkeys(EXAMPLES, 1)
INPUTS = torch.linspace(-1, 1, 20).reshape(5, 4)
either_way = pytest.mark.parametrize("options", [WITH_MODEL, {}], ids=["model", "bare"])


def build():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


def wrapped():
    return nn.DataParallel(build())


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", INPUTS)


def whole(state, client=None):
    return state


def save_run(form=whole, reply=None, write=torch.save, weights=EQUAL, shares=lambda client, name: True):
    """Save two rounds, in which the server averages each tensor over the clients that share it."""
    torch.manual_seed(0)
    models, sent = [dict(build().state_dict())], {}
    for number in (1, 2):
        start = models[-1]
        for client in weights:
            sent[number, client] = {
                name: values + (torch.rand(values.shape) / 4 if values.ndim else 1) for name, values in start.items()
            }
        models.append(dict(start))
        for name, values in start.items():
            if senders := {client: weight for client, weight in weights.items() if shares(client, name)}:
                total = sum(weight * sent[number, client][name] for client, weight in senders.items())
                models[-1][name] = (total / sum(senders.values())).to(values.dtype)
    Path("in").mkdir(exist_ok=True)
    for number, state in enumerate(models):
        write(form(state), f"in/g{number}")
    for (number, client), state in sent.items():
        write((reply or form)(state, client), f"in/r{number}_{client}")
    return models, sent


def converted(**options):
    layout = {"global_": "g{round}", "client": "r{round}_{client}", "payload": "weights"}
    convert("in", "log.h5", Conversion(**layout | options), force=True)
    assert len(validate("log.h5").residuals) == 2
    return RoundLog("log.h5")


def logits(state):
    module = build().eval()
    module.load_state_dict(state, strict=False)
    return module(INPUTS).detach().numpy()


def assert_is_run(log, models, sent, tolerance=1e-5):
    """Compare what the log's last model, and the model of its last client, compute."""
    network = Network(log, None if log.run.graph else FACTORY)
    for vector, state in ((log.model(2), models[2]), (log.model(1) + log.update(2, 2), sent[2, "c"])):
        np.testing.assert_allclose(network.evaluate(vector, INPUTS.numpy()), logits(state), atol=tolerance)


def flat(state, client=None):
    return torch.cat([values.flatten().double() for values in state.values()])


def listed(state, client=None):
    return [values.numpy() for values in state.values()]


def prefixed(prefix):
    return lambda state, client=None: {prefix + name: values for name, values in state.items()}


def without(*parts):
    return lambda state, client=None: {
        name: values for name, values in state.items() if not any(part in name for part in parts)
    }


def lightning(state, client=None):
    return {
        "epoch": 3,
        "state_dict": prefixed("model._orig_mod.")(state) | {"criterion.weight": torch.ones(3)},
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5), "dirpath": Path("runs")}},
        "optimizer_states": [{"state": {0: {"momentum_buffer": torch.ones(6, 4)}}, "param_groups": [{"lr": 0.1}]}],
    }


@either_way
@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (flat, None),
        (lambda state, client=None: flat(without("num_batches")(state)).numpy(), None),
        (whole, lambda state, client: {"weights": flat(state)}),
        (whole, listed),
        (listed, flat),
        (lightning, None),
        (lightning, whole),
        (prefixed("net."), prefixed("module.model.")),
        (whole, lambda state, client: (client, state, {"loss": 0.3})),
        (whole, lambda state, client: state | {"round": torch.tensor(1), "site": client}),
        (lambda state: {"accuracy": np.float64(0.9), "args": argparse.Namespace(lr=0.1), "net": state}, whole),
        (lambda state: {"losses": torch.ones(3), "model_state_dict": state, "ema": state}, whole),
    ],
)
def test_each_form_gives_the_same_run(form, reply, options):
    models, sent = save_run(form, reply)
    log = converted(**options)
    assert_is_run(log, models, sent)
    assert {log.rounds[2].model.dtype, log.participant(2, 0).update.dtype} == {"float32"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("halved", ["all", "global models", "clients"])
def test_half_precision_files_of_a_float32_model(dtype, halved):
    def half(state, client=None):
        return {name: values.to(dtype) for name, values in state.items()}

    models, sent = save_run(whole if halved == "clients" else half, whole if halved == "global models" else half)
    assert_is_run(converted(**WITH_MODEL), models, sent, tolerance=0.05)


def test_half_precision_uploads_are_kept_exactly():
    Path("in").mkdir()
    start, sent = torch.tensor([0.1, 0.7]), torch.tensor([0.3, -0.9]).bfloat16()
    for name, values in {"g0": start, "r1_a": sent, "g1": sent.float(), "r2_a": sent, "g2": sent.float()}.items():
        torch.save({"w": values}, f"in/{name}")
    assert converted().update(1, 0).tolist() == (sent.float() - start).tolist()


def test_vector_in_another_order_is_refused():
    save_run(lambda state, client=None: flat(dict(sorted(state.items(), key=lambda item: "running" in item[0]))))
    with pytest.raises(InvalidInputError, match="negative variances"):
        converted(**WITH_MODEL)


def test_true_float64_is_kept():
    Path("in").mkdir()
    torch.save({"w": torch.tensor([0.1], dtype=torch.float64)}, "in/g0")
    convert("in", "log.h5", Conversion(global_="g{round}"))
    assert RoundLog("log.h5").state(0).values.tolist() == [0.1]


@pytest.mark.parametrize(
    "reply",
    [
        lambda state, client: (EXAMPLES[client], state),
        lambda state, client: [flat(state), float(EXAMPLES[client])],
        lambda state, client: (listed(state), np.int64(EXAMPLES[client]), 0.25, {"accuracy": 0.5}),
        lambda state, client: {"round": 7, "num_examples": EXAMPLES[client], "model": state},
        lambda state, client: state | {"n_samples": torch.tensor(EXAMPLES[client])},
    ],
)
def test_count_is_the_weight_only_if_replay_confirms_it(reply):
    save_run(reply=reply, weights=EXAMPLES)
    claims = [(entry.claimed_weight, entry.weight) for entry in converted().rounds[2].participants]
    assert claims == [(10, 0.1), (30, 0.3), (60, 0.6)]
    save_run(reply=reply)
    assert {(entry.claimed_weight, entry.weight) for entry in converted().rounds[2].participants} == {(None, 1 / 3)}


def test_two_whole_numbers_are_no_count():
    save_run(reply=lambda state, client: (1, EXAMPLES[client], state), weights=EXAMPLES)
    with pytest.raises(InvalidInputError, match=r"'a' 0.1000.*--participation"):
        converted()


def lacks_norm(name):
    return not name.startswith("1.")


no_norm = without("1.")


@either_way
@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (whole, no_norm),
        (no_norm, no_norm),
        (no_norm, whole),
        (whole, lambda state, client: listed(no_norm(state))),
        (lambda state, client=None: listed(no_norm(state)), None),
        (lambda state, client=None: flat(no_norm(state)), None),
        (lambda state: no_norm(state) if state["0.bias"].mean() > 0 else state, no_norm),
    ],
)
def test_fedbn(form, reply, options):
    models, sent = save_run(form, reply, shares=lambda client, name: lacks_norm(name))
    assert_is_run(converted(**options), models, {key: no_norm(state) for key, state in sent.items()})


def test_what_the_files_lack_is_a_caution():
    save_run(lambda state, client=None: flat(without("running", "num_batches")(state)))
    log = converted(**WITH_MODEL)
    assert (log.layout.size, log.run.source["local_tensors"]) == (63, ["1.running_mean", "1.running_var"])
    assert "lack the tensor '1.running_mean' and 1 more, taken from --model" in info("log.h5").cautions[0]


@pytest.mark.parametrize("weights", [EQUAL, EXAMPLES])
def test_tensor_averaged_over_its_senders_is_theirs_alone(weights):
    def reply(state, client):
        return weights[client], without("3.")(state) if client == "a" else state

    models, sent = save_run(reply=reply, weights=weights, shares=lambda client, name: client != "a" or name < "3")
    log = converted()
    span, gain = log.layout.spans["3.bias"], sum(weights.values()) / (weights["b"] + weights["c"])
    assert not log.update(2, 0)[span].any()
    np.testing.assert_allclose(log.update(2, 1)[span], gain * (sent[2, "b"]["3.bias"] - models[1]["3.bias"]), 1e-5)


def test_trained_layer_is_never_taken_from_the_factory():
    save_run(without("3."))
    with pytest.raises(InvalidInputError, match=r"'3.weight' is missing"):
        converted(**WITH_MODEL)
    with pytest.raises(InvalidInputError, match=r"'3.weight' is missing"):
        Network(converted(), FACTORY)


def test_factory_may_have_a_wrapper_of_its_own():
    models, _ = save_run(lambda state, client=None: prefixed("model.")(without("running")(state)))
    factory, expected = f"{__name__}:wrapped", logits(without("running")(models[2]))
    for options, later in (({}, factory), (WITH_MODEL | {"model": factory}, None)):
        log = converted(**options)
        np.testing.assert_allclose(Network(log, later).evaluate(log.model(2), INPUTS.numpy()), expected, atol=1e-5)


def test_key_picks_one_of_two_networks_in_a_state():
    models, sent = save_run(lambda state: {"state_dict": prefixed("net.")(state) | prefixed("ema.")(state)}, whole)
    with pytest.raises(InvalidInputError, match="not part of the model"):
        converted(**WITH_MODEL)
    assert_is_run(converted(**WITH_MODEL, key="net"), models, sent)


def pretrained(name="model.safetensors", count=2):
    def write(state, folder):
        Path(folder).mkdir()
        Path(folder, "config.json").write_text("{}")
        torch.save(argparse.Namespace(), f"{folder}/training_args.bin")
        stem, suffix = name.split(".")
        files = [f"{stem}-{at + 1:05}-of-{count:05}.{suffix}" for at in range(count)] or [name]
        shards = {tensor: files[at % len(files)] for at, tensor in enumerate(state)}
        for file in files:
            part = {tensor: values for tensor, values in state.items() if shards[tensor] == file}
            (torch.save if suffix == "bin" else safetensors.torch.save_file)(part, f"{folder}/{file}")
        if count:
            Path(folder, f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))

    return write


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(("count", "options"), [(0, {}), (3, WITH_MODEL)])
def test_hugging_face_folder(name, count, options):
    models, sent = save_run(write=pretrained(name, count))
    assert_is_run(converted(global_="g{round}/", **options), models, sent)
    assert plan("in", Conversion(global_="g{round}", client="r{round}_{client}", payload="weights")).unused == []


def test_incomplete_shards_are_refused_by_name():
    save_run(write=pretrained())
    index, second = Path("in/g0/model.safetensors.index.json"), "model-00002-of-00002.safetensors"
    shards = json.loads(index.read_text())["weight_map"]
    with pytest.raises(InvalidInputError, match=f"{second} is only one shard"):
        converted(global_=f"g{{round}}/{second}")
    index.write_text(json.dumps({"weight_map": shards | {"extra": "config.json"}}))
    with pytest.raises(InvalidInputError, match=r"config\.json is only one shard"):
        converted(global_="g{round}/config.json")
    for change, cause in (
        ({"0.bias": f"../g1/{second}"}, "disagree|not a file in the same folder"),
        (dict.fromkeys(shards, str(Path("in/g1", second).absolute())), "not a file in the same folder"),
        ({"extra": second}, "disagree about the tensor 'extra'"),
        ({"0.bias": 7}, "must hold a weight_map"),
    ):
        index.write_text(json.dumps({"weight_map": shards | change}))
        with pytest.raises(InvalidInputError, match=cause):
            converted()
    index.write_text(json.dumps({"weight_map": shards}))
    index.with_name(second).unlink()
    with pytest.raises(InvalidInputError, match=f"the shard '{second}'"):
        converted()
    index.unlink()
    with pytest.raises(InvalidInputError, match=r"00001-of-00002.safetensors is only one shard"):
        converted()


def test_other_frameworks_files_are_named():
    with h5py.File("a.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = np.ones(2)
    with zipfile.ZipFile("a.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.write("a.weights.h5", "model.weights.h5")
    with zipfile.ZipFile("script.pt", "w") as archive:
        archive.writestr("script/data.pkl", "")
        archive.writestr("script/constants.pkl", "")
    Path("round_3").write_bytes(b"\x08\x07\x12\x07pytorch")
    for name, kind in {"a.weights.h5": "Keras", "a.keras": "Keras", "round_3": "ONNX", "script.pt": "Script"}.items():
        with pytest.raises(InvalidInputError, match=rf"{kind}.*state_dict\(\) with torch.save"):
            load_checkpoint(Path(name))


def test_pickled_arrays_keep_their_layout_and_objects_are_refused():
    values = np.arange(6.0).reshape(2, 3)
    loop = [np.asfortranarray(values), values.astype(">f4")]
    loop.append(loop)
    torch.save(loop, "a.pt")
    np.testing.assert_equal(load_checkpoint(Path("a.pt")).arrays, {"arr_0": values, "arr_1": values})
    torch.save([np.array([1, None])], "a.pt")
    with pytest.raises(InvalidInputError, match=r"a\.pt"):
        load_checkpoint(Path("a.pt"))


def test_ids_in_another_normal_form_are_one_client():
    composed, decomposed = (unicodedata.normalize(form, "Zürich") for form in ("NFC", "NFD"))
    save_run(weights={composed: 1, "b": 1})
    Path(f"in/r2_{composed}").rename(f"in/r2_{decomposed}")
    rows = [f"{number},{client},1,177494790{number}" for number in (1, 2) for client in (decomposed, "b")]
    Path("table.csv").write_text("\n".join(["round,client,weight,timestamp", *rows]))
    log = converted(participation="table.csv")
    assert {entry.client for number in (1, 2) for entry in log.rounds[number].participants} == {composed, "b"}
    assert log.rounds[2].time.isoformat() == "2026-03-31T09:05:02+00:00"


def test_parts_of_one_model_are_joined(tmp_path):
    parts = {"encoder": torch.nn.Linear(4, 3).state_dict(), "head": torch.nn.Linear(3, 2).state_dict()}
    joined = checkpoint_in(tmp_path, parts, None).arrays
    assert list(joined) == ["encoder.weight", "encoder.bias", "head.weight", "head.bias"]
