"""Folders as Flower, NVFlare, OpenFL and research scripts leave them, with the faults that their users report."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from flaudit.convert.run import convert, plan
from flaudit.convert.settings import Conversion
from flaudit.errors import InsufficientEvidenceError, InvalidInputError, UsageError
from flaudit.inspection.summary import info
from flaudit.inspection.validation import validate
from flaudit.model.arrayfiles import load_arrays, save_arrays
from flaudit.model.factory import build_module
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog

NETS = """
import torch
from torch import nn

def normed():
    return nn.Sequential(*(layer for _ in range(2) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4))))

def tied():
    net = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    net[1].weight = net[0].weight
    return net

def random_base():
    return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))

def known_base():
    torch.manual_seed(0)
    return random_base()

class Sorting(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        return super().forward(x).sort().values

def images():
    return nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
"""
CLIENTS = {"global_": "g{round}.pt", "client": "r{round}_{client}.pt", "payload": "weights"}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("in").mkdir()
    Path("folder_nets.py").write_text(NETS)
    np.save("x.npy", np.zeros((1, 4), np.float32))


def net(name):
    return build_module(f"folder_nets:{name}")


def with_model(name):
    return {"model": f"folder_nets:{name}", "example": "x.npy"}


def save(**files):
    """Save each state, or each list of numbers as a state of one tensor."""
    for name, state in files.items():
        torch.save({"w": torch.tensor(state).float()} if isinstance(state, list) else state, f"in/{name}.pt")


def table(*rows):
    Path("table.csv").write_text("\n".join(["round,client,weight", *rows]))
    return {"participation": "table.csv"}


def converted(**options):
    convert("in", "log.h5", Conversion(**options or {"global_": "g{round}.pt"}), force=True)
    return RoundLog("log.h5")


def state(log, number):
    return log.layout.unpack(log.state(number), log.frozen())


def cautions():
    return "\n".join(info("log.h5").cautions)


def save_round(end, payload="weights"):
    """Save round 1 with three clients; `end` gives the step from their deltas."""
    start, *deltas = np.random.default_rng(0).normal(size=(4, 20))
    sent = {"weights": start + deltas, "delta": deltas, "negative-delta": -np.array(deltas)}[payload]
    save(
        g0=list(start),
        g1=list(start + end(np.array(deltas))),
        **{f"r1_{c}": list(sent[at]) for at, c in enumerate("abc")},
    )


@pytest.mark.parametrize(
    ("end", "held", "declared", "advice", "remedy"),
    [
        (lambda d: d.mean(0), "weights", "delta", "look like full weights", {}),
        (lambda d: d.mean(0), "delta", "weights", "use --payload delta$", {}),
        (lambda d: d.mean(0), "negative-delta", "delta", "use --payload negative-delta", {}),
        (lambda d: np.median(d, 0), "weights", "weights", "use --rule median", {"rule": "median"}),
        (lambda d: 0.5 * d.mean(0), "delta", "delta", "step; the server .* --server-lr 0.5$", {"server_lr": 0.5}),
        (
            lambda d: [0.2, 0.3, 0.5] @ d,
            "weights",
            "delta",
            "full weights.*'a' 0.2000, 'b' 0.3000",
            {"rule": "unknown"},
        ),
        (lambda d: d.mean(0) + np.arange(20) / 50, "delta", "delta", "--noise", {"noise": 0.1}),
    ],
)
def test_failed_replay_says_what_would_fit(end, held, declared, advice, remedy):
    save_round(end, held)
    with pytest.raises(InvalidInputError) as failure:
        converted(**CLIENTS | {"payload": declared})
    assert re.search(advice, failure.value.message), failure.value.message
    assert len(converted(**CLIENTS | {"payload": held} | remedy).rounds[1].updates) == 3


def test_wrong_payload_is_pointed_out_where_nothing_is_replayed():
    save(g0=[9, 5], g1=[9, 6], r1_a=[10, 6], r1_b=[8, 6])
    converted(**CLIENTS | {"payload": "delta"}, noise=0.1)
    assert "check the declared payload" in cautions()


@pytest.mark.parametrize("rule", ["unknown", "mean"])
@pytest.mark.parametrize(
    ("sign", "declared", "held"), [(-1, "delta", "negative-delta"), (1, "negative-delta", "delta")]
)
def test_reversed_sign_is_explained_under_any_rule(sign, declared, held, rule):
    start, *deltas = np.random.default_rng(0).normal(size=(3, 200))
    end = start + np.tanh(np.mean(deltas, axis=0))
    save(g0=list(start), g1=list(end), r1_a=list(sign * deltas[0]), r1_b=list(sign * deltas[1]))
    with pytest.raises(InvalidInputError, match=f"by their direction, .*use --payload {held}"):
        converted(**CLIENTS | {"payload": declared}, rule=rule)
    assert len(converted(**CLIENTS | {"payload": held}, rule="unknown").rounds[1].updates) == 2


def test_shifted_rounds_are_recognised():
    save(g0=[0, 0], g1=[5, 1], g2=[7, 4], r1_a=[6, 4], r1_b=[8, 4])
    with pytest.raises(InvalidInputError, match="--client-offset 1"):
        converted(**CLIENTS)
    assert converted(**CLIENTS, client_offset=1).update(2, 0).tolist() == [1, 3]


def test_clipping_is_in_the_weights_and_the_raw_update_is_kept():
    save(g0=[0, 0], g1=[0.5, 0.25], r1_a=[10, 0], r1_b=[0, 0.5])
    log = converted(**CLIENTS, clip=1.0)
    assert (log.participant(1, 0).weight, log.update(1, 0).tolist()) == (0.05, [10, 0])


@pytest.mark.parametrize(
    ("preset", "name", "write"),
    [
        ("flower", "model_{}.pt", torch.save),
        ("flower", "global_model_round_{}", torch.save),
        ("flower", "model_state_acc_0.9{0}_round_{0}.pth", torch.save),
        ("flower", "round-{}-weights.npz", lambda one, path: np.savez(path, one["w"])),
        ("flower", "peft_{}/adapter_model.safetensors", safetensors.torch.save_file),
        (
            "nvflare",
            "round_{}/FL_global_model.pt",
            lambda one, path: torch.save({"model": one, "train_conf": {}}, path),
        ),
        ("research", "model_last.pt.tar.epoch_{}", lambda one, path: torch.save({"state_dict": one, "lr": 1}, path)),
    ],
)
def test_presets(preset, name, write):
    for number in (2, 10):
        path = Path("in", name.format(number))
        path.parent.mkdir(exist_ok=True)
        write({"w": torch.full((2,), float(number))}, path)
    log = converted(preset=preset)
    assert [log.model(number).tolist() for number in log.checkpoints] == [[2, 2], [10, 10]]


def test_initial_model_can_have_any_name():
    save(start=[0], g1=[2], r1_a=[2])
    assert converted(**CLIENTS, initial="in/start.pt").update(1, 0).tolist() == [2]


def test_dry_run_shows_the_mapping_and_the_size_and_writes_nothing(shell):
    save_round(lambda deltas: deltas.mean(0))
    options = "in -o log.h5 --global 'g{round}.pt' --client 'r{round}_{client}.pt' --payload weights --dry-run"
    assert ["1", "b", "in/r1_b.pt"] in [
        line.split() for line in shell(f"flaudit convert {options}").stdout.splitlines()
    ]
    size = json.loads(shell(f"flaudit convert {options} --json").stdout)["array_bytes"]
    assert not Path("log.h5").exists()
    converted(**CLIENTS)
    assert size == info("log.h5").array_bytes == 400


def test_overwritten_client_file_is_not_dated():
    save(g0=[0], g1=[1], g2=[2], client_1_model=[2])
    with pytest.raises(UsageError, match="cannot be dated"):
        converted(**CLIENTS | {"client": "client_{client}_model.pt"})
    assert plan("in", Conversion(global_="g{round}.pt")).unused == [Path("in/client_1_model.pt")]
    converted()
    assert "no single updates" in info("log.h5").cannot_answer[0]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_pickle_runs():
    np.savez("in/round-1-weights.npz", np.array([Payload()], object))
    with pytest.raises(InvalidInputError, match="more than plain arrays"):
        converted(preset="flower")
    save(g0={"model": {"w": torch.ones(1)}, "meta_props": Payload()})
    with pytest.raises(InvalidInputError, match=r"needs \w+\.mkdir.*never runs a pickle"):
        converted()
    assert not Path("ran").exists()


@pytest.mark.parametrize(("count", "value"), [(7, 7), ([7], 7), ([], 0), (6.9999999, 7)])
def test_batch_count_comes_back_as_a_scalar_integer(count, value):
    save(g0=net("normed").state_dict() | {"1.num_batches_tracked": torch.tensor(count)})
    log = converted()
    found = state(log, 0)["1.num_batches_tracked"]
    assert (found.shape, found.dtype, found, log.layout.size) == ((), np.int64, value, 72)


def test_list_is_matched_in_numeric_order_or_refused():
    module = net("normed")
    module(torch.randn(5, 4))
    np.savez("in/g0.npz", **{f"arr_{at}": one for at, one in reversed(list(enumerate(module.state_dict().values())))})
    options = {"global_": "g{round}.npz"} | with_model("normed")
    np.testing.assert_equal(
        state(converted(**options), 0), {name: one.numpy() for name, one in module.state_dict().items()}
    )
    assert ("arr_10", "3.bias", "parameter", (4,)) in plan("in", Conversion(**options)).tensors

    bare = converted(global_="g{round}.npz")
    weights = torch.tensor(bare.model(0), requires_grad=True)
    found = Network(bare, "folder_nets:normed").logits(weights, torch.ones(1, 4))
    torch.testing.assert_close(found, module.eval()(torch.ones(1, 4)))

    np.savez("in/g0.npz", *(one.detach() for one in module.parameters()))
    np.testing.assert_equal(state(converted(**options), 0)["3.weight"], module[3].weight.detach().numpy())
    np.savez("in/g0.npz", *(values.detach() for values in reversed([*module.parameters()])))
    with pytest.raises(InvalidInputError, match=r"8 arrays .* model's 14"):
        converted(**options)


def test_negative_variance_and_missing_statistics_are_named():
    good = net("normed").state_dict()
    save(g0=good, g1=good | {"3.running_var": torch.tensor([-0.1, 1, 1, 1])})
    converted()
    assert cautions() == "round 1: the global model's variance '3.running_var' is negative"
    save(g1={name: one for name, one in good.items() if "running" not in name})
    assert state(converted(), 1)["3.running_var"].tolist() == [1] * 4
    assert "round 1: the global model lacks the tensor '1.running_mean' and 3 more" in cautions()


def test_buffers_taken_from_one_client_neither_fail_replay_nor_mark_it():
    def model(weight, mean):
        return {"w": torch.tensor([weight]), "n.running_mean": torch.tensor([mean])}

    save(g0=model(0.0, 0.0), r1_a=model(1.0, 5.0), r1_b=model(3.0, 9.0), g1=model(2.0, 5.0))
    converted(**CLIENTS)
    assert ([one.distance for one in validate("log.h5").residuals], cautions()) == ([0], "")


@pytest.mark.parametrize(
    ("claims", "end", "weights", "caution"),
    [
        ((0, 0), np.nan, [None, None], "sum to 0"),
        ((10, -9), -8, [10, -9], "'b' claimed a negative"),
        ((1, 1e9), 2, pytest.approx([1e-9, 1]), "'b' claimed over"),
    ],
)
def test_odd_claims_are_kept_and_flagged(claims, end, weights, caution):
    save(g0=[0], r1_a=[1], r1_b=[2], g1=[end])
    participants = converted(**CLIENTS, **table(f"1,a,{claims[0]}", f"1,b,{claims[1]}")).rounds[1].participants
    assert ([one.weight for one in participants], tuple(one.claimed_weight for one in participants)) == (
        weights,
        claims,
    )
    assert caution in cautions()


def test_update_that_is_not_finite_is_kept_and_named():
    save(g0=[0, 0], r1_a=[1, 1], r1_b=[np.nan, 3], g1=[np.nan, 2])
    np.testing.assert_equal(converted(**CLIENTS).update(1, 1), [np.nan, 3])
    assert "round 1: the update of 'b' is not finite" in cautions()


def test_table_in_another_letter_case_follows_the_files_or_is_refused():
    save(g0=[0], g1=[1], g2=[2], r1_north=[1], r2_north=[2])
    rows = table("1,North,1", "2,NORTH,1")
    assert converted(**CLIENTS, **rows).participant(2, 0).client == "north"
    with pytest.raises(InvalidInputError, match="one client or two"):
        converted(global_="g{round}.pt", **rows)


def test_ids_are_opaque_and_can_be_joined():
    save(g0=[0], g1=[1], g2=[2])
    rows = table("1,ipv6:[::1]:5589,1", f"1,{2**64 - 1},1", "1,../x,1", "2,ipv6:[::1]:5590,1")
    log = converted(global_="g{round}.pt", **rows)
    assert [one.client for one in log.rounds[1].participants] == ["../x", str(2**64 - 1), "ipv6:[::1]:5589"]
    assert "look temporary" in cautions()
    converted(global_="g{round}.pt", alias=["ipv6:[::1]:5589=north", "ipv6:[::1]:5590=north"], **rows)
    assert (info("log.h5").clients, cautions()) == (3, "")


def test_wrapper_with_two_states_needs_a_key_and_foreign_names_are_fatal():
    save(g0={"model": {"w": torch.ones(1)}, "state_dict": {"w": torch.zeros(1)}})
    with pytest.raises(InvalidInputError, match="--key"):
        converted()
    assert converted(global_="g{round}.pt", key="model").model(0).tolist() == [1]
    with pytest.raises(InvalidInputError, match="'w' is not part of the model"):
        converted(global_="g{round}.pt", key="model", **with_model("tied"))
    Path("in/FL_global_model.pt").write_bytes(b"\x01\x00\x00\x00\x00\x00\x00\x00\x10")
    with pytest.raises(InvalidInputError, match="FOBS"):
        converted(preset="nvflare")


def test_openfl_model_is_read_unless_cut_or_compressed():
    def field(number, raw):
        return bytes([number << 3 | 2, len(raw)]) + raw

    def tensor(name, shape, values, steps=1):
        metadata = field(6, field(2, bytes(shape))) * steps
        return field(1, field(1, name) + b"\x18\x01" + metadata + field(7, np.float32(values).tobytes()))

    path, plain = Path("in/m0.pbuf"), tensor(b"w", [1, 2], [1.5, 2]) + tensor(b"b", [1], [-3])
    path.write_bytes(plain)
    found = state(converted(global_="m{round}.pbuf"), 0)
    assert {name: one.tolist() for name, one in found.items()} == {"w": [[1.5, 2]], "b": [-3]}
    for raw, cause in ((plain[:-2], "cut short"), (tensor(b"w", [2], [1, 2], steps=3), "compressed")):
        path.write_bytes(raw)
        with pytest.raises(InvalidInputError, match=cause):
            converted(global_="m{round}.pbuf")


def test_only_leading_wrapper_prefixes_are_removed():
    one, two = torch.ones(1), torch.full((1,), 2.0)
    save(g0={"_orig_mod.module.submodule.w": one}, g1={"_module.submodule.w": two})
    log = converted()
    assert state(log, 1) == {"submodule.w": 2}
    assert log.run.source["renamed"] == {"_orig_mod.module.submodule.w": "submodule.w"}
    save(g0={"w": one, "module.w": two})
    with pytest.raises(InvalidInputError, match="differ only in a wrapper's prefix"):
        converted()


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".npz"])
def test_tied_weights_count_once_and_load_strictly(suffix):
    module = net("tied")
    save(g0=module.state_dict(), g1={"1.weight": torch.ones(4, 4)})
    log = converted()
    save_arrays(Path(f"out{suffix}"), state(log, 1))
    module.load_state_dict({name: torch.tensor(one) for name, one in load_arrays(Path(f"out{suffix}")).items()})
    assert (log.layout.size, module[0].weight.sum().item()) == (16, 16)


def test_of_tied_copies_that_differ_the_one_that_torch_would_load_counts():
    save(g0={"0.weight": torch.zeros(4, 4), "1.weight": torch.ones(4, 4)})
    assert converted(global_="g{round}.pt", **with_model("tied")).model(0).sum() == 16


def test_bfloat16_is_stored_exactly_and_subtracted_in_float32():
    start, end = torch.tensor([1e30, 1e-30]).bfloat16(), torch.tensor([3e30, 1e-28]).bfloat16()
    save(g0={"w": start}, r1_a={"w": end}, g1={"w": end})
    log = converted(**CLIENTS)
    assert log.state(1).values.view(np.int16).tolist() == end.view(torch.int16).tolist()
    assert log.update(1, 0).tolist() == (end.float() - start.float()).tolist()


def test_adapters_need_their_real_base_and_one_rank():
    adapter = nn.Sequential(nn.Identity(), nn.Linear(4, 2)).state_dict()
    save(g0=adapter)
    with pytest.raises(InvalidInputError, match="sets at random"):
        converted(global_="g{round}.pt", **with_model("random_base"))
    log = converted(global_="g{round}.pt", **with_model("known_base"))
    np.testing.assert_array_equal(log.frozen()["0.weight"], net("known_base")[0].weight)
    save(g1=adapter | {"1.weight": torch.zeros(3, 4)})
    with pytest.raises(InvalidInputError, match=r"g1.pt: tensor '1.weight' has shape \[3, 4\]"):
        converted(global_="g{round}.pt", **with_model("known_base"))


def test_identical_updates_are_an_aggregate():
    save(g0=[0], g1=[2], r1_a=[2], r1_b=[2], r1_c=[2])
    log = converted(**CLIENTS)
    assert (log.rounds[1].updates, log.aggregate(1).tolist()) == ([], [2])
    assert "who sent it" not in info("log.h5").can_answer


def test_client_file_that_was_averaged_into_is_pointed_out():
    save(g0=[0, 0], g1=[1, 1], r1_a=[1, 1], r1_b=[0, 2])
    converted(**CLIENTS, rule="unknown")
    assert "the model of 'a' is the new global one" in cautions()


def test_operator_outside_the_list_is_named_and_the_model_option_serves():
    save(g0=net("Sorting").state_dict())
    log = converted(global_="g{round}.pt", **with_model("Sorting"))
    with pytest.raises(InsufficientEvidenceError, match=r"aten\.sort.*pass --model"):
        Network(log)
    assert Network(log, "folder_nets:Sorting").evaluate(log.model(0), np.ones((3, 4), np.float32)).shape == (3, 2)


def test_image_model_states_its_preprocessing_and_classes():
    np.save("x.npy", np.zeros((1, 3, 2, 2), np.uint8))
    save(g0=net("images").state_dict())
    run = converted(global_="g{round}.pt", **with_model("images"), mean=[0.1, 0.2, 0.3], classes=["no", "yes"]).run
    assert (run.input.kind, run.input.preprocessing.mean, run.class_names) == ("values", (0.1, 0.2, 0.3), ("no", "yes"))
