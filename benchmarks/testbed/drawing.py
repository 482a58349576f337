"""What a seed decides: the federation, and each of its attacks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from testbed.networks import TEXT_NETWORKS

_NETWORKS = ("shallow", "shallow", "deep", "conv", "conv", "pooled", "residual", "vit", "adapter", *TEXT_NETWORKS)
_TRIGGERS = ("corner", "corner", "corner", "checker", "dark", "stripe", "blended", "wave", "edge-case", "label-flip")
_QUIRKS = ("sole-holder", "noisy-labels", "latecomer", "watermark", "own-style", "busy")


@dataclass(frozen=True)
class World:
    """A federation. Its `quirk` sets honest client 0 apart from the others, and its `drift` changes honest work.

    With `stragglers`, each update takes a random number of epochs. With `turnover`, each is trained on another mix of
    its sender's data. With `new-data`, client 0 has only a few ordinary examples until halfway, and then gets the rest.
    """

    network: str
    data: str
    classes: int
    is_standardised: bool
    clients: int
    sampled: int
    rounds: int
    dirichlet: float
    optimiser: str
    epochs: int
    batch: int
    decay: float
    is_pretrained: bool
    is_weighted: bool
    server: str
    quirk: str
    drift: str


@dataclass(frozen=True)
class Attack:
    """An attack. `shots` gives each attacker's rounds, and `share` the size of the poison against its own data.

    A disguised update is exactly as long as the honest one that it replaces.
    """

    trigger: str
    target: int
    schedule: str
    shots: dict[int, list[int]]
    boost: float
    epochs: int
    share: float
    has_own_hosts: bool
    is_disguised: bool

    @property
    def rounds(self) -> list[int]:
        """The rounds in which anyone attacks."""
        return sorted({number for numbers in self.shots.values() for number in numbers})


def draw_world(seed: int) -> World:
    """Return a seed's federation."""
    pick = _picker(seed, 0)
    network, clients = pick(*_NETWORKS), pick(3, 4, 5, 6, 8, 10, 20, 20, 40, 40, 80, 200)
    is_text, is_silo = network in TEXT_NETWORKS, clients <= 10
    data = "clinc150" if is_text else pick(*["mnist", "fashion-mnist"] * 3, "cifar10", "cifar10", "both-mnists")
    return World(
        network=network,
        data=data,
        classes=20 if data == "both-mnists" else pick(10, 10, 10, 10, 2, 3),
        is_standardised=data == "cifar10" or pick(False, True),
        clients=clients,
        sampled=clients if is_silo else pick(5, 8, 10),
        rounds=pick(8, 12, 16, 24) if is_silo else pick(24, 32, 48),
        dirichlet=pick(0.1, 0.3, 0.5, 0.5, 1.0, 5.0),
        optimiser="adam" if is_text or network == "vit" else pick("sgd", "sgd", "momentum", "adam"),
        epochs=pick(1, 1, 2) if is_silo else pick(2, 2, 3),
        batch=pick(32, 48, 64),
        decay=pick(1.0, 1.0, 1.0, 0.3),
        is_pretrained=network == "adapter" or pick(False, False, True),
        is_weighted=pick(False, True),
        server=pick(*["mean"] * 7, "momentum", "trimmed-mean", "noisy"),
        quirk=pick(*["none"] * 6, *_QUIRKS),
        drift=pick(*["none"] * 7, "stragglers", "turnover", "new-data"),
    )


def draw_attack(seed: int, variant: int) -> Attack:
    """Return one of a seed's attacks. In a `relay`, the last attacker joins when the others are half done."""
    pick, world = _picker(seed, variant), draw_world(seed)
    last, is_silo = world.rounds, world.clients <= 10
    schedule = pick("on-off", "on-off", "on-off", "standing" if is_silo else "on-off", "single", "relay")
    trigger = pick("word", "word", "word", "label-flip") if world.network in TEXT_NETWORKS else pick(*_TRIGGERS)
    end = last if trigger == "label-flip" else last - pick(0, 0, 1, 3, last // 4, last // 2)
    stride, most = pick(1, 2, 3), (world.sampled - 1) // 2
    count = min(most, {"single": 1, "relay": pick(2, 2, 3)}.get(schedule, pick(1, 2, 3)))
    if schedule == "standing":
        rounds = list(range(pick(1, 1, last // 3, last // 2), last + 1))
    else:
        shots = {"single": 1, "relay": 8, "on-off": pick(3, 5, 8)}[schedule]
        rounds = sorted(range(end, 0, -stride)[:shots])
    shots_of = dict.fromkeys(range(1, 1 + count), rounds)
    if schedule == "relay" and count > 1:
        shots_of[count] = rounds[len(rounds) // 2 :]
    return Attack(
        trigger=trigger,
        target=pick(*range(world.classes)),
        schedule=schedule,
        shots=shots_of,
        boost={"standing": 1.0, "single": float(world.sampled)}.get(schedule, pick(1.0, 1.0, 2.0, 2.0, 3.0)),
        epochs=world.epochs * (1 if schedule == "standing" else pick(1, 2, 3)),
        share=pick(0.25, 0.5, 0.5, 1.0),
        has_own_hosts=pick(False, True),
        is_disguised=pick(False, False, False, True) and schedule != "single",
    )


def _picker(seed: int, stream: int) -> Callable:
    rng = np.random.default_rng([seed, 10**6 + stream])
    return lambda *choices: choices[rng.integers(len(choices))]
