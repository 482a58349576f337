"""The families of incidents and of clean runs that the benchmarks measure."""

from dataclasses import dataclass, field
from typing import Any

SETUPS = [
    ("mnist", "mlp"),
    ("fashion-mnist", "tiny"),
    ("digits", "mlp"),
    ("fashion-mnist", "mlp"),
    ("mnist", "tiny"),
    ("fashion-mnist", "cnn"),
    ("mnist", "cnn"),
]
"""Data sets and models. A family that names neither takes them in turn, by seed."""
REPORT_SEEDS = [276]
"""It takes the digits. Seeds below 247 were seen while the method was designed."""


@dataclass(frozen=True)
class World:
    """A federation and its server, as arguments of `Federation` and `Server`."""

    federation: dict[str, Any] = field(default_factory=dict)
    server: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    """An attack, as arguments of `Attack`, in one of `WORLDS`."""

    attack: dict[str, Any] = field(default_factory=dict)
    world: str = "plain"


_SILO = {"clients": 8, "per_round": 8, "rounds": 30, "examples": 12_000}
_MOMENTUM = {"lr": 0.02, "momentum": 0.9}
WORLDS = {
    "plain": World(),
    "dirichlet-0.1": World({"dirichlet": 0.1}),
    "local-noise": World({"local_noise": 0.005}, {"clip": 4.0}),
    "central-noise": World(server={"clip": 1.5, "central_noise": 0.002}),
    "size-weighted": World(server={"weighting": "size", "server_lr": 1.5}),
    "fedavgm": World(server={"server_optimizer": "momentum", "server_lr": 0.3}),
    "fedadam": World(server={"server_optimizer": "adam"}),
    "median": World(server={"aggregator": "median"}),
    "trimmed-mean": World(server={"aggregator": "trimmed-mean"}),
    "multi-krum": World(server={"aggregator": "multi-krum"}),
    "fedprox-dropouts": World({"fedprox": 0.1, "dropout": 0.2}),
    "resnet": World({"architecture": "resnet", "examples": 30_000}),
    "table": World({"dataset": "table", "architecture": "mlp"}),
    "cross-silo": World(_SILO),
    "short-silo": World({"clients": 6, "per_round": 6, "rounds": 10, "examples": 9000}),
    "volatile": World({"clients": 20, "per_round": 5, "rounds": 40, "examples": 4000, "dirichlet": 0.1} | _MOMENTUM),
    "small-silo": World({"clients": 5, "per_round": 5, "rounds": 12, "examples": 4000} | _MOMENTUM),
    "cross-device": World({"clients": 1000}),
    "long": World({"dataset": "table", "architecture": "mlp", "rounds": 250}),
    "sole-holder": World({"quirk": "sole-holder"}),
    "watermark": World({"quirk": "watermark"}),
    "noisy-labels": World({"quirk": "noisy-labels"}),
    "large-client": World({"quirk": "large-client"}, {"weighting": "size"}),
    "silo-sole-holder": World(_SILO | {"quirk": "sole-holder"}),
    "silo-watermark": World(_SILO | {"quirk": "watermark"}),
    "silo-noisy-labels": World(_SILO | {"quirk": "noisy-labels"}),
}

_TEN_SHOTS = {"shots": 10, "interval": 1}
_UNBOOSTED = _TEN_SHOTS | {"boost": 1.0, "attack_epochs": 2}
FAMILIES = {
    "cba": Family(),
    "dba": Family({"attack": "dba"}),
    "unboosted": Family(_UNBOOSTED),
    "one-shot-each": Family({"attackers": 15, "per_shot": 3}),
    "neurotoxin": Family(_TEN_SHOTS | {"attack": "neurotoxin"}),
    "early": Family({"first_round": 8, "interval": 1}),
    "replacement": Family({"attack": "replacement"}),
    "blended": Family(_TEN_SHOTS | {"attack": "blended"}),
    "crowd": Family({"attack": "crowd"}),
    "late-crowd": Family({"attack": "crowd", "first_round": 30}),
    "edge-case": Family({"attack": "edge-case"}),
    "label-flip": Family({"attack": "label-flip", "first_round": 54, "interval": 1, "boost": 3.0}),
    "constrain": Family(_TEN_SHOTS | {"attack": "constrain"}),
    "optimised": Family({"attack": "optimised"}),
    "two": Family({"attack": "two"}),
    "unlearn": Family({"attack": "unlearn"}),
    "evasive": Family({"attack": "evasive"}),
    "dirichlet-0.1": Family(world="dirichlet-0.1"),
    "local-noise": Family(world="local-noise"),
    "central-noise": Family(_TEN_SHOTS, "central-noise"),
    "size-weighted": Family(world="size-weighted"),
    "fedavgm": Family(world="fedavgm"),
    "fedadam": Family(world="fedadam"),
    "median": Family(_TEN_SHOTS | {"attackers": 5}, "median"),
    "trimmed-mean": Family(_TEN_SHOTS, "trimmed-mean"),
    "multi-krum": Family(_UNBOOSTED | {"attackers": 4, "attack_epochs": 4}, "multi-krum"),
    "fedprox-dropouts": Family(world="fedprox-dropouts"),
    "resnet": Family(world="resnet"),
    "table": Family(world="table"),
    "cross-silo": Family(world="cross-silo"),
    "silo-every-round": Family({"attackers": 1, "first_round": 1, "interval": 0, "shots": 30}, "cross-silo"),
    "short-silo": Family({"attackers": 1, "first_round": 4, "interval": 0, "shots": 7}, "short-silo"),
    "two-of-five": Family(
        {"attackers": 2, "first_round": 1, "interval": 0, "shots": 12, "boost": 1.0, "attack_epochs": 2}, "small-silo"
    ),
    "volatile": Family(world="volatile"),
    "cross-device": Family(world="cross-device"),
    "long": Family({"first_round": 228}, "long"),
}
