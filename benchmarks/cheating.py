"""The test bed's federations with cheats among the clients, or with an honest site that could be taken for one."""

import itertools
import json
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from testbed.drawing import draw_world
from testbed.federation import _SERVERS, Federation, FlatWeights
from torch import nn

from flaudit.aggregation import ServerOptimizer, length
from flaudit.model.preamble import preamble_of
from flaudit.roundlog import LogWriter, State, create_log
from flaudit.roundlog.schema import Participant
from flaudit.simulation.attacks.untargeted import CHEATS, Cheat, Knowledge

ODDITIES = ("fast", "slow", "large", "fixed-steps", "own-optimiser", "private-site", "all-private", "sparse")
"""What sets honest client 0 apart or, for `fixed-steps` and `all-private`, the whole federation."""
GROUPS = ("fast-group", "large-group", "noisy-group", "styled-group", "marked-group")
"""What sets up to 30% of the clients apart, all honest. The noisy ones draw a third of their labels at random."""
_CHEAP_NETWORKS = ("shallow", "deep", "conv", "adapter", "words", "pooled")


def _drag(known: Knowledge) -> np.ndarray:
    """Designed against the screen: train honestly, and cancel as much of the others' mean as one's own length hides."""
    dragged = known.own - 0.7 * length(known.own) / (length(known.mean) or 1.0) * known.mean
    return dragged * (length(known.own) / (length(dragged) or 1.0))


ALL_CHEATS = CHEATS | {"adaptive": Cheat(_drag)}


def cases(first_seed: int, names: list[str]) -> list[tuple[int, str]]:
    """Return a seed for each of these cheats and oddities, among those whose federations train in a second or two."""
    worlds = ((seed, draw_world(seed)) for seed in itertools.count(first_seed))
    seeds = (seed for seed, world in worlds if world.network in _CHEAP_NETWORKS and world.data != "cifar10")
    return list(zip(seeds, names, strict=False))


class Cheating(Federation):
    """One seed's federation with a cheat or an oddity. Up to 30% cheat whenever they are sampled, some from later."""

    def __init__(self, seed: int, data_dir: Path, name: str) -> None:
        super().__init__(seed, data_dir)
        self.name, self._cheat, rng = name, ALL_CHEATS.get(name), np.random.default_rng([seed, 17])
        if name == "inflated-weight":
            self.world = replace(self.world, is_weighted=True, server="mean")
        attackers = max(1, int(rng.choice([0.1, 0.2, 0.3]) * self.world.clients))
        self._attackers = range(1, 1 + attackers * bool(self._cheat))
        self._odd = range(attackers if name in GROUPS else 1)
        self.first_round = int(rng.choice([1, 1, self.world.rounds // 3]))
        self._copy_noise, self._degree = rng.choice([0.01, 0.1, 0.1, 0.5]).item(), rng.choice([0.5, 1, 2]).item()

    def record(self, folder: Path) -> Path:
        """Train, unless `folder` holds the log. The truth lies beside it, and names those who cheated at least once."""
        log = folder / f"{self.name}_{self.seed}.h5"
        if not log.with_suffix(".json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            log.unlink(missing_ok=True)
            (model, _), (inputs, labels) = self._start, self.test
            with create_log(log, preamble_of(model, inputs[:8].numpy(), _SERVERS[self.world.server])) as writer:
                attackers = self._run(model, writer)
            with torch.no_grad():
                accuracy = (model.eval()(inputs).argmax(dim=1) == labels).float().mean().item()
            truth = {"attackers": sorted(attackers), "accuracy": accuracy, "world": asdict(self.world)}
            log.with_suffix(".json").write_text(json.dumps(truth))
        return log

    def _run(self, model: nn.Module, writer: LogWriter) -> set[int]:
        world, layout, server, attackers = self.world, writer.layout, _SERVERS[self.world.server], set()
        count, weights = layout.parameter_count, FlatWeights(model, layout)
        optimizer, step = ServerOptimizer(server, count), np.zeros(layout.size, np.float32)

        writer.commit(0, start := weights.state())
        for number in range(1, world.rounds + 1):
            chosen, updates, claims = self._sampled(number, []), {}, {}
            acting = [client for client in chosen if client in self._attackers and number >= self.first_round]
            for client in chosen:
                weights.load(start.values)
                claims[client] = self._contribute(model, client, number, is_acting=client in acting)
                updates[client] = weights.state().values - start.values
                self._protect(updates[client][:count], client, number)
            honest = np.array(
                [updates[client][:count] for client in chosen if client not in acting or acting == chosen]
            )
            for client in acting:
                rng = np.random.default_rng([self.seed, number, client])
                known = Knowledge(updates[client][:count], honest, len(acting), step[:count], rng)
                updates[client][:count] = self._cheat.forge(known, self._copy_noise)
                claims[client] *= self._cheat.claim
            sizes = np.array([claims[client] if world.is_weighted and server.sums_updates else 1 for client in chosen])
            shares = (sizes / sizes.sum()).tolist()
            step = self._step(optimizer, layout, number, updates.values(), shares)
            if not np.abs(step).max() < 1e6:  # An operator would stop a run that has blown up.
                break
            stored = [writer.put_update(number, at, update) for at, update in enumerate(updates.values())]
            senders = [
                Participant(client=str(client), weight=weight, claimed_weight=claims[client], update=update)
                for client, weight, update in zip(chosen, shares, stored, strict=True)
            ]
            writer.commit(number, start := State(start.values + step, start.counters), senders)
            attackers |= set(acting)
        weights.load(start.values)
        return attackers

    def _contribute(self, model: nn.Module, client: int, number: int, *, is_acting: bool) -> float:
        """Train one client, and return its number of examples."""
        torch.manual_seed(hash((self.seed, number, client)))
        world, oddity = self.world, self.name.removesuffix("-group") if client in self._odd else ""
        (inputs, labels), epochs = self._work(client, number)
        if is_acting and self._cheat.flips_labels:
            labels = world.classes - 1 - labels
        if oddity in ("large", "fixed-steps"):
            size = int(8 * self._degree * len(self._data["train"][1]) / world.clients)
            inputs, labels = (part.roll(-client * size, 0)[:size] for part in self._data["train"])
        elif oddity == "noisy":
            drawn = torch.randint(world.classes, labels.shape, generator=torch.Generator().manual_seed(client))
            labels = torch.where(torch.arange(len(labels)) % 3 == 0, drawn, labels)
        elif oddity == "styled" and inputs.is_floating_point():
            inputs = 0.7 - 0.6 * inputs
        elif oddity in ("styled", "marked"):
            inputs = inputs.clone()
            inputs[..., -2:] = 1
        size, pace = len(labels), world.decay ** (number / world.rounds)
        pace *= {"fast": 1.5 + 1.5 * self._degree, "slow": 0.1 * self._degree}.get(oddity, 1)
        if self.name == "fixed-steps":
            drawn = torch.randint(size, [3 * world.batch])
            inputs, labels = inputs[drawn], labels[drawn]
        if oddity == "own-optimiser":
            self.world = replace(world, optimiser="sgd" if world.optimiser == "adam" else "adam")
        self._train(model, (inputs, labels), epochs, pace)
        self.world = world
        return float(size)

    def _protect(self, update: np.ndarray, client: int, number: int) -> None:
        """Add an honest client's privacy noise, or keep just its largest values."""
        if self.name == "all-private" or (self.name == "private-site" and client == 0):
            noise = np.random.default_rng([self.seed, number, client]).standard_normal(len(update), np.float32)
            update += self._degree * length(update) / len(update) ** 0.5 * noise
        elif self.name == "sparse" and client == 0:
            update[np.abs(update) < np.quantile(np.abs(update), 1 - 0.05 * self._degree)] = 0
