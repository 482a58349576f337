"""Logs that each break the one rule in their name."""

from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np

from generator.containers import Members, members_of, write
from generator.valid_logs import Log, batchnorm, fedavg, lenient, plain, tensor, tokens, values

UPDATE = "rounds/000001/update-0"
RECORD = "rounds/000001/round.json"


def _first(rounds: list[dict]) -> dict:
    return rounds[1]["participants"][0]


def _call(run: dict) -> dict:
    return run["graph"]["nodes"][0]


def _training(run: dict, rounds: list[dict]) -> None:
    _call(run)["args"] = [True if argument is False else argument for argument in _call(run)["args"]]


# Faults of an honest writer, made before the records are hashed and chained.
WRITTEN_WRONG: dict[str, tuple[Callable[[], Log], Callable[[dict, list[dict]], object]]] = {
    "RL-002_other-format": (plain, lambda run, _: run.update(format="checkpoints")),
    "RL-002_newer-major": (plain, lambda run, _: run.update(version="2.0")),
    "RL-005_numeric-client": (plain, lambda _, rounds: _first(rounds).update(client=17)),
    "RL-005_nan": (plain, lambda run, _: run.update(source={"loss": float("nan")})),
    "RL-005_local-time": (plain, lambda _, rounds: rounds[1].update(time="2026-01-05T09:30:00")),
    "RL-005_second-60": (plain, lambda _, rounds: rounds[1].update(time="2016-12-31T23:59:60+01:00")),
    "RL-005_range": (fedavg, lambda run, _: run["input"].update(range={"low": [0, 0], "high": [1, 1]})),
    "RL-006_huge-model": (plain, lambda run, _: run["tensors"].append(tensor("huge", 2**30, 2**30))),
    "RL-006_huge-empty-tensor": (plain, lambda run, _: run["tensors"].append(tensor("x", 0, 2**36, 2**36))),
    "RL-007_repeated-name": (plain, lambda run, _: run["tensors"][1].update(name="weight")),
    "RL-007_dangling-tie": (tokens, lambda run, _: run["tensors"][1].update(tied_to="nothing")),
    "RL-012_short-update": (plain, lambda _, rounds: _first(rounds).update(update=values(7, 1))),
    "RL-012_no-counters": (batchnorm, lambda _, rounds: rounds[1].pop("counters")),
    "RL-014_no-starting-model": (plain, lambda _, rounds: rounds.pop(0)),
    "RL-014_clients-in-round-0": (lenient, lambda run, _: run.update(version="1.1", class_names=["a", "b"])),
    "RL-015_repeated-client": (plain, lambda _, rounds: _first(rounds).update(client="b")),
    "RL-015_rejected-with-weight": (plain, lambda _, rounds: _first(rounds).update(status="rejected")),
    "RL-016_wrong-sign": (plain, lambda _, rounds: _first(rounds).update(update=-_first(rounds)["update"])),
    "RL-016_wrong-weight": (plain, lambda _, rounds: _first(rounds).update(weight=0.49)),
    "RL-017_forbidden-operator": (fedavg, lambda run, _: _call(run).update(op="aten.from_file.default")),
    "RL-017_dangling-reference": (fedavg, lambda run, _: _call(run).update(args=[{"node": "later"}])),
    "RL-017_training-mode": (batchnorm, _training),
    "RL-018_other-output": (fedavg, lambda run, _: run["reference"].update(output=values(2, 9)[None])),
    "RL-018_class-names": (fedavg, lambda run, _: run.update(version="1.1", class_names=["a", "b", "c"])),
    "RL-018_failing-node": (fedavg, lambda run, _: _call(run).update(op="aten.mm.default")),
    "RL-019_huge-result": (fedavg, lambda run, _: _call(run).update(op="aten.ones.default", args=[[2**20, 2**20]])),
}

# Faults that came later, so that the digests no longer fit.
ALTERED: dict[str, Callable[[Members], object]] = {
    "RL-001_no-run-record.h5": lambda log: log.pop("run.json"),
    "RL-008_relabelled-round.h5": lambda log: log.update({RECORD: log["rounds/000002/round.json"]}),
    "RL-008_unpadded-number.h5": lambda log: log.update({"rounds/3/round.json": b"{}"}),
    "RL-009_dropped-round.h5": lambda log: log.pop(RECORD),
    "RL-009_renamed-client.h5": lambda log: log.update({RECORD: log[RECORD].replace(b'"a"', b'"z"')}),
    "RL-010_no-seal.h5": lambda log: log.pop("seal.json"),
    "RL-010_dropped-last-round.h5": lambda log: log.pop("rounds/000002/round.json"),
    "RL-011_missing-update.h5": lambda log: log.pop(UPDATE),
    "RL-011_other-type.h5": lambda log: log.update({UPDATE: log[UPDATE].astype(np.float64)}),
    "RL-011_other-shape": lambda log: log.update({UPDATE: log[UPDATE].reshape(2, 4)}),
    "RL-013_altered-update.h5": lambda log: log.update({UPDATE: -log[UPDATE]}),
    "RL-013_altered-update": lambda log: log.update({UPDATE: -log[UPDATE]}),
}

# Ways to store one update that HDF5 allows and the specification does not.
STORED_WRONG: dict[str, Callable[[h5py.File, np.ndarray], object]] = {
    "RL-003_external-link": lambda file, _: file.update({UPDATE: h5py.ExternalLink("other.h5", "/update")}),
    "RL-003_soft-link": lambda file, _: file.update({UPDATE: h5py.SoftLink("/rounds/000001/update-1")}),
    "RL-003_external-storage": lambda file, _: file.create_dataset(UPDATE, (8,), "<f4", external="other.bin"),
    "RL-003_virtual": lambda file, _: file.create_virtual_dataset(UPDATE, _virtual_layout()),
    "RL-004_compressed": lambda file, update: file.create_dataset(UPDATE, data=update, compression="gzip"),
    "RL-004_never-written": lambda file, _: file.create_dataset(UPDATE, (8,), "<f4"),
}


def _virtual_layout() -> h5py.VirtualLayout:
    layout = h5py.VirtualLayout((8,), "<f4")
    layout[:] = h5py.VirtualSource("other.h5", "update", (8,))
    return layout


def build(folder: Path) -> None:
    """Write the invalid logs."""
    for name, (make, change) in WRITTEN_WRONG.items():
        run, rounds = make()
        change(run, rounds)
        write(folder / f"{name}.h5", members_of(run, rounds))
    for name, alter in ALTERED.items():
        members = members_of(*plain())
        alter(members)
        write(folder / name, members)
    for name, store in STORED_WRONG.items():
        members = members_of(*plain())
        update = members.pop(UPDATE)
        write(folder / f"{name}.h5", members)
        with h5py.File(folder / f"{name}.h5", "r+") as file:
            store(file, update)
    for name, member in (("RL-001_cut-file.h5", ""), ("RL-001_cut-array", f"{UPDATE}.safetensors")):
        write(folder / name, members_of(*plain()))
        cut = folder / name / member
        cut.write_bytes(cut.read_bytes()[:-4])
