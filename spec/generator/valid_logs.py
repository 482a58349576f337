"""One small valid log for each feature of the round log."""

from itertools import pairwise
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from generator.containers import members_of, write

Log = tuple[dict, list[dict]]
INPUT = {"node": "input"}
WEIGHTS = {"a": 0.5, "b": 0.375, "c": 0.125}


def values(size: int, seed: int) -> np.ndarray:
    """Return sixteenths, whose sums are exact on every machine."""
    return (((np.arange(size) * (2 * seed + 3) + seed) % 17 - 8) / 16).astype(np.float32)


def tensor(name: str, *shape: int, dtype: str = "float32", **more: object) -> dict:
    """Return an entry of the manifest."""
    return {"name": name, "shape": shape, "dtype": dtype, **more}


def node(name: str, op: str, *args: object, **kwargs: object) -> dict:
    """Return a call of an ATen operator."""
    return {"name": name, "op": f"aten.{op}", "args": args, "kwargs": kwargs}


def trained(tensors: list[dict], size: int, step=lambda updates, mean: mean, **aggregation: object) -> Log:
    """Return two rounds of three clients with unequal weights; `step` is the server."""
    run = {"format": "flaudit-round-log", "version": "1.0", "tensors": tensors, "aggregation": aggregation}
    rounds = [{"round": 0, "model": values(size, 1)}]
    for number in (1, 2):
        updates = np.stack([values(size, 3 * number + at) for at in range(3)])
        participants = [
            {"client": client, "weight": weight, "claimed_weight": 80 * weight, "update": update}
            for (client, weight), update in zip(WEIGHTS.items(), updates, strict=True)
        ]
        model = rounds[-1]["model"] + step(updates, np.float32(list(WEIGHTS.values())) @ updates)
        rounds.append({"round": number, "model": model.astype(np.float32), "participants": participants})
    return run, rounds


def plain(step=lambda updates, mean: mean, **aggregation: object) -> Log:
    """Return a linear model without a graph."""
    return trained([tensor("weight", 2, 3), tensor("bias", 2)], 8, step, **aggregation)


def with_graph(run: dict, nodes: list[dict], probe: np.ndarray, output: np.ndarray, *constants) -> None:
    """Add an architecture and its reference."""
    run["input"] = {"shape": probe.shape[1:]}
    run["graph"] = {"nodes": nodes, "output": nodes[-1]["name"], "constants": list(constants)}
    run["reference"] = {"input": probe, "output": output.astype(np.float32)}


def fedavg() -> Log:
    """Unequal weights, times, a graph, a rejected update and a client that did not reply."""
    run, rounds = plain(rule="mean")
    start, probe = rounds[0]["model"], values(3, 2)[None]
    linear = node("logits", "linear.default", INPUT, {"tensor": "weight"}, {"tensor": "bias"})
    with_graph(run, [linear], probe, probe @ start[:6].reshape(2, 3).T + start[6:])
    run["class_names"] = ["benign", "malignant"]
    rounds[1]["time"] = "2026-01-05T09:30:00Z"
    rounds[2]["participants"].insert(0, {"client": "Hôpital/Nord", "status": "no-reply"})
    rounds[2]["participants"].append({"client": "e", "status": "rejected", "update": values(8, 5)})
    return run, rounds


def batchnorm() -> Log:
    """Buffers that are listed before a parameter but stored after it, and a 0-d counter."""
    statistics = [tensor(name, 2, role="buffer") for name in ("mean", "var")]
    counter = tensor("batches", dtype="int64", role="counter")
    run, rounds = trained([tensor("scale", 2), *statistics, counter, tensor("shift", 2)], 8)
    for record in rounds:
        record["model"][6:] = 4 + record["round"]  # Buffers are not replayed.
        record["counters"] = np.array([10 * record["round"]], np.int64)
    (scale, shift, mean, var), probe = rounds[0]["model"].reshape(4, 2), values(2, 2).reshape(1, 2, 1, 1)
    named = [{"tensor": name} for name in ("scale", "shift", "mean", "var")]
    nodes = [
        node("normal", "batch_norm.default", INPUT, *named, False, 0.1, 1e-5, False),
        node("logits", "flatten.using_ints", {"node": "normal"}, 1),
    ]
    with_graph(run, nodes, probe, (probe.reshape(1, 2) - mean) / np.sqrt(var + 1e-5) * scale + shift)
    run["input"]["preprocessing"] = {"mean": [0.5, 0.25], "std": [0.5]}
    return run, rounds


def tokens() -> Log:
    """Token inputs; bfloat16, tied and frozen tensors; a constant; every kind of argument."""
    bias, mask = values(4, 4), np.array([False, False, False, True])
    run, rounds = trained(
        [
            tensor("embedding", 4, 2, dtype="bfloat16"),
            tensor("head", 4, 2, dtype="bfloat16", tied_to="embedding"),
            tensor("bias", 4, dtype="bfloat16", role="frozen", value=bias.astype(bfloat16)),
        ],
        8,
    )
    table, probe = rounds[0]["model"].reshape(4, 2), np.array([[1, 3]], np.int64)
    for record in rounds:
        record["model"] = record["model"].astype(bfloat16)
    nodes = [
        node("words", "embedding.default", {"tensor": "embedding"}, INPUT),
        node("text", "sum.dim_IntList", {"node": "words"}, [1], dtype={"dtype": "float32"}),
        node("scores", "linear.default", {"node": "text"}, {"tensor": "head"}, {"tensor": "bias"}),
        node("masked", "masked_fill.Scalar", {"node": "scores"}, {"constant": 0}, {"float": "-inf"}),
        node("logits", "clamp_min.default", {"node": "masked"}, -8),
    ]
    with_graph(run, nodes, probe, np.where(mask, -8, table[probe].sum(axis=1) @ table.T + bias), mask)
    run["input"] |= {"kind": "tokens", "vocabulary": 4}
    return run, rounds


def aggregates_only() -> Log:
    """Secure aggregation: who took part is known in round 1, and not in round 2."""
    run, rounds = plain(secure=True)
    for before, record in pairwise(rounds):
        record["aggregate"] = record["model"] - before["model"]
        del record["participants"]
    rounds[1]["participants"] = [{"client": client} for client in WEIGHTS]
    return run, rounds


def gaps() -> Log:
    """A late start, a round without its model, missing rounds, and a round that nobody joined."""
    run, (start, first, second) = plain()
    del first["model"]
    idle = {"round": 21, "model": second["model"], "participants": []}
    return run, [start | {"round": 10}, first | {"round": 11}, second | {"round": 20, "gap": "lost"}, idle]


def newer_minor() -> Log:
    """Fields that version 1.0 does not know."""
    run, rounds = plain()
    rounds[1]["x-site"] = {"rack": 4}
    return run | {"version": "1.7", "later": True}, rounds


def repeated_client() -> Log:
    """Version 1.1: a task, and a client whose late reply is aggregated beside its fresh one."""
    run, rounds = plain()
    rounds[2]["participants"][2]["client"] = "a"
    return run | {"version": "1.1", "task": "classification"}, rounds


def lenient() -> Log:
    """What only version 1.0 allows: too many class names, and a client in round 0."""
    run, rounds = fedavg()
    rounds[0]["participants"] = [{"client": "server", "weight": 1.0}]
    return run | {"class_names": ["a", "b", "c"]}, rounds


def odd_times() -> Log:
    """A leap second, and then a time that is a year too early."""
    run, rounds = plain()
    times = ("2015-01-01T00:00:00Z", "2017-01-01T00:59:60.5+01:00", "2016-01-01T00:00:00Z")
    return run, [record | {"time": time} for record, time in zip(rounds, times, strict=True)]


def momentum() -> Log:
    """Server momentum with a learning rate."""
    first = np.zeros(8)

    def step(updates: np.ndarray, mean: np.ndarray) -> np.ndarray:
        first[:] = 0.5 * first + mean
        return 0.25 * first

    return plain(step, optimizer="momentum", momentum=0.5, learning_rate=0.25)


def adam() -> Log:
    """Server Adam, without bias correction."""
    first, second = np.zeros((2, 8))

    def step(updates: np.ndarray, mean: np.ndarray) -> np.ndarray:
        first[:] = 0.5 * first + 0.5 * mean
        second[:] = 0.99 * second + 0.01 * mean.astype(float) ** 2
        return 0.25 * first / (np.sqrt(second) + 1e-3)

    return plain(step, optimizer="adam", momentum=0.5, learning_rate=0.25)


def build(folder: Path) -> None:
    """Write the valid logs."""
    for make in (fedavg, batchnorm, tokens):
        for suffix in (".h5", ""):
            write(folder / f"{make.__name__}{suffix}", members_of(*make()))
    single = {
        "aggregates-only": aggregates_only(),
        "gaps": gaps(),
        "newer-minor": newer_minor(),
        "repeated-client": repeated_client(),
        "lenient": lenient(),
        "odd-times": odd_times(),
        "momentum": momentum(),
        "adam": adam(),
        "median": plain(lambda updates, mean: np.median(updates, axis=0), rule="median"),
        "trimmed-mean": plain(lambda updates, mean: np.sort(updates, 0)[1], rule="trimmed-mean", trim=0.4),
        "noise": plain(lambda updates, mean: mean + values(8, 7), noise_std=0.3),
    }
    for name, log in single.items():
        write(folder / f"{name}.h5", members_of(*log))
    live = members_of(*plain())
    del live["seal.json"], live["rounds/000002/round.json"]
    write(folder / "uncommitted-round", live)
