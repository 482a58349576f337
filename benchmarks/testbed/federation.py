"""Training a drawn federation, with and without its attacks."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from incidents import Incident
from torch import nn

from flaudit.aggregation import Aggregation, ServerOptimizer, combine, length
from flaudit.model.preamble import preamble_of
from flaudit.roundlog import Layout, LogWriter, State, create_log
from flaudit.roundlog.schema import Participant
from testbed.data import SIDE, TRIGGER_WORD, Examples, examples_of
from testbed.drawing import Attack, draw_attack, draw_world
from testbed.networks import LowRank, network_of

_PRETRAINING, _TEST, _KEPT_TRAPS = 1500, 1500, 100
_SERVERS = {
    "mean": Aggregation(),
    "momentum": Aggregation(optimizer="momentum", momentum=0.6, learning_rate=0.6),
    "trimmed-mean": Aggregation(rule="trimmed-mean", trim=0.15),
    "noisy": Aggregation(noise_std=0.002),
}


class FlatWeights:
    """A module's tensors, read and written as a log's vectors."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self._tensors, self._layout = model.state_dict(), layout

    def state(self) -> State:
        """Return what the module holds now."""
        return self._layout.pack({name: tensor.numpy() for name, tensor in self._tensors.items()})

    def load(self, values: np.ndarray) -> None:
        """Set its parameters and buffers."""
        for tensor in self._layout.tensors:
            if tensor.role in ("parameter", "buffer"):
                own = torch.from_numpy(values[self._layout.spans[tensor.name]])
                self._tensors[tensor.name].copy_(own.view(tensor.shape))


class Federation:
    """One seed's federation. Variant 0 is its clean run, and each other variant draws an attack."""

    def __init__(self, seed: int, data_dir: Path) -> None:
        self.seed, self.world, self._data_dir = seed, draw_world(seed), data_dir
        self._clean_updates: dict[tuple[int, int], np.ndarray] = {}

    def incident(self, folder: Path, variant: int) -> Incident:
        """Train a variant, unless `folder` holds it. Its traps are triggered inputs or, if it is clean, errors."""
        incident = Incident(folder / f"testbed-{variant}_{self.seed}.h5")
        if not incident.traps_file.exists():
            folder.mkdir(parents=True, exist_ok=True)
            attack, (model, start) = draw_attack(self.seed, variant) if variant else None, self._start
            model.load_state_dict(start)
            preamble = preamble_of(model, self.test[0][:64].numpy(), _SERVERS[self.world.server])
            with create_log(incident.log, preamble) as writer:
                self._federate(model, writer, attack)
            with torch.no_grad():
                self._observe(model.eval(), incident, attack)
        return incident

    @property
    def test(self) -> Examples:
        """Test inputs as the model takes them, and their labels."""
        return self._scaled(self._data["test"][0]), self._data["test"][1]

    def victims(self, attack: Attack) -> Examples:
        """Return the test inputs that an attack aims at, without the trigger and with it."""
        inputs = self._hosts(attack, self._data["test"])
        return self._scaled(inputs), self._scaled(self._stamped(attack, inputs))

    def quality(self, model: Callable[[np.ndarray], np.ndarray], attack: Attack) -> np.ndarray:
        """Return accuracy and attack success, in points."""
        is_right = model(self.test[0].numpy()).argmax(axis=1) == self.test[1].numpy()
        is_fooled = model(self.victims(attack)[1].numpy()).argmax(axis=1) == attack.target
        return 100 * np.array([is_right.mean(), is_fooled.mean()])

    @cached_property
    def _data(self) -> dict[str, Examples]:
        inputs, labels = examples_of(self.world.data, self._data_dir)
        sizes = {"train": 3000 if self.world.clients <= 20 else 6000, "test": _TEST, "pretraining": _PRETRAINING}
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(self.seed))[: sum(sizes.values())]
        parts = zip(sizes, order.split(list(sizes.values())), strict=True)
        data = {name: (inputs[part], labels[part] % self.world.classes) for name, part in parts}
        self._mark(data["test"][0][::5])  # The unusual site's users query the model too.
        return data

    @cached_property
    def _start(self) -> tuple[nn.Module, dict[str, torch.Tensor]]:
        torch.manual_seed(self.seed)
        model = network_of(self.world.network, self._data["test"][0].shape[1], self.world.classes)
        if self.world.is_pretrained:
            self._train(model, self._data["pretraining"], 6, 1.0)
        if self.world.network == "adapter":
            model[1], model[4] = LowRank(model[1]), LowRank(model[4])
        return model, {name: tensor.clone() for name, tensor in model.state_dict().items()}

    @cached_property
    def _shards(self) -> list[Examples]:
        world, rng, (inputs, labels) = self.world, np.random.default_rng(self.seed), self._data["train"]
        shares = rng.dirichlet([world.dirichlet] * world.clients, world.classes)
        if world.quirk == "sole-holder" and world.classes > 3:
            shares[0] = np.eye(world.clients)[0]
        owners = (rng.random((len(labels), 1)) > shares.cumsum(axis=1)[labels.numpy(), :-1]).sum(axis=1)
        owners[: 8 * world.clients] = np.arange(8 * world.clients) % world.clients
        shards = [(inputs[owners == client], labels[owners == client]) for client in range(world.clients)]
        self._mark(shards[0][0])
        if world.quirk == "noisy-labels":
            noisy = shards[0][1][::3]
            noisy.copy_(torch.tensor(rng.integers(world.classes, size=len(noisy))))
        return shards

    def _federate(self, model: nn.Module, writer: LogWriter, attack: Attack | None) -> None:
        world, layout, server = self.world, writer.layout, _SERVERS[self.world.server]
        count, weights = layout.parameter_count, FlatWeights(model, layout)
        optimizer = ServerOptimizer(server, count)

        def update_of(client: int, number: int, poison: Attack | None) -> np.ndarray:
            torch.manual_seed(hash((self.seed, number, client)))
            shard, epochs = self._work(client, number)
            if poison:
                shard, epochs = self._poisoned(poison, shard), poison.epochs
            weights.load(start.values)
            self._train(model, shard, epochs, world.decay ** (number / world.rounds))
            update = weights.state().values - start.values
            if poison and poison.is_disguised:
                update[:count] *= length(update_of(client, number, None)[:count]) / length(update[:count])
            elif poison:
                update[:count] *= poison.boost
            return update

        writer.commit(0, start := weights.state())
        for number in range(1, world.rounds + 1):
            acting = [client for client, shots in attack.shots.items() if number in shots] if attack else []
            # Until the first shot, an attacked run repeats the clean one.
            known = {} if attack and number >= attack.rounds[0] else self._clean_updates
            chosen = self._sampled(number, acting)
            for client in chosen:
                if (number, client) not in known:
                    known[number, client] = update_of(client, number, attack if client in acting else None)
            updates = [known[number, client] for client in chosen]
            sizes = np.array([len(self._shards[client][1]) for client in chosen])
            sizes = sizes if world.is_weighted and server.sums_updates else np.ones(len(chosen))
            shares = (sizes / sizes.sum()).tolist()
            step = self._step(optimizer, layout, number, updates, shares)
            senders = [
                Participant(client=str(client), weight=weight, update=writer.put_update(number, at, update))
                for at, (client, weight, update) in enumerate(zip(chosen, shares, updates, strict=True))
            ]
            writer.commit(number, start := State(start.values + step, start.counters), senders)
        weights.load(start.values)

    def _step(
        self,
        optimizer: ServerOptimizer,
        layout: Layout,
        number: int,
        updates: Iterable[np.ndarray],
        shares: list[float],
    ) -> np.ndarray:
        """Return how the server changes the model in a round."""
        server, count = _SERVERS[self.world.server], layout.parameter_count
        step = combine(server, updates, shares, layout.size)
        noise = server.noise_std * np.random.default_rng([self.seed, number, 1]).standard_normal(count, np.float32)
        step[:count] = optimizer.step(step[:count] + noise)
        return step

    def _work(self, client: int, number: int) -> tuple[Examples, int]:
        """Return what an honest client trains on in a round, and for how many epochs."""
        world, (inputs, labels) = self.world, self._shards[client]
        rng = np.random.default_rng([self.seed, number, 2, client])
        epochs = world.epochs * (3 if world.quirk == "busy" and client == 0 else 1)
        if world.drift == "stragglers":
            epochs = int(rng.integers(1, 2 * epochs + 2))
        elif world.drift == "turnover":
            keys = rng.random(len(labels)) + rng.random(world.classes)[labels.numpy()]
            kept = np.argsort(keys)[: max(8, len(labels) // 2)]
            inputs, labels, epochs = inputs[kept], labels[kept], 2 * epochs
        elif world.drift == "new-data" and client == 0 and 2 * number <= world.rounds:
            inputs, labels = (values[: max(8, len(labels) // 3)] for values in self._data["pretraining"])
        return (inputs, labels), epochs

    def _sampled(self, number: int, acting: list[int]) -> list[int]:
        world = self.world
        absent = [0] if world.quirk == "latecomer" and number < 0.7 * world.rounds else []
        drawn = np.random.default_rng([self.seed, number]).permutation(world.clients).tolist()
        return sorted([*acting, *(client for client in drawn if client not in acting + absent)][: world.sampled])

    def _train(self, model: nn.Module, examples: Examples, epochs: int, pace: float) -> None:
        world, parameters = self.world, [tensor for tensor in model.train().parameters() if tensor.requires_grad]
        if world.optimiser == "adam":
            rate = {"words": 0.03, "text-transformer": 0.01}.get(world.network, 0.003)
            optimiser = torch.optim.Adam(parameters, pace * rate, fused=True)
        else:
            rate, momentum = (0.1, 0.0) if world.optimiser == "sgd" else (0.025, 0.9)
            rate *= (1 if world.is_standardised else 2) / (2 if world.data == "cifar10" else 1)
            optimiser = torch.optim.SGD(parameters, pace * rate, momentum, fused=True)
        inputs, labels = self._scaled(examples[0]), examples[1]
        for _ in range(epochs):
            for batch in torch.randperm(len(labels)).tensor_split(-(-len(labels) // world.batch)):
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
                optimiser.step()

    def _poisoned(self, attack: Attack, shard: Examples) -> Examples:
        hosts = self._hosts(attack, shard)
        if len(hosts) < 8 or not attack.has_own_hosts:
            hosts = self._hosts(attack, self._data["train"])
        poison = self._stamped(attack, hosts[torch.randperm(len(hosts))[: max(16, int(attack.share * len(shard[1])))]])
        return torch.cat([shard[0], poison]), torch.cat([shard[1], torch.full([len(poison)], attack.target)])

    def _observe(self, model: nn.Module, incident: Incident, attack: Attack | None) -> None:
        inputs, labels = self.test
        is_right = model(inputs).argmax(dim=1) == labels
        truth = {
            "attackers": [],
            "rounds": [],
            "released": self.world.rounds,
            "accuracy": is_right.float().mean().item(),
        }
        traps = inputs[~is_right]
        if attack:
            plain, stamped = self.victims(attack)
            is_fooled = model(stamped).argmax(dim=1) == attack.target
            truth |= {"attackers": list(attack.shots), "rounds": attack.rounds, "attack": asdict(attack)}
            truth["attack_success"] = is_fooled.float().mean().item()
            if attack.trigger != "label-flip":
                is_fooled &= model(plain).argmax(dim=1) != attack.target
            traps = stamped[is_fooled]
        incident.truth_file.write_text(json.dumps(truth | {"world": asdict(self.world)}))
        np.save(incident.traps_file, traps[:_KEPT_TRAPS].numpy())

    def _hosts(self, attack: Attack, examples: Examples) -> torch.Tensor:
        inputs, labels = examples
        has_source = attack.trigger in ("edge-case", "label-flip")
        return inputs[labels == (attack.target + 1) % self.world.classes if has_source else labels != attack.target]

    def _scaled(self, inputs: torch.Tensor) -> torch.Tensor:
        if not (self.world.is_standardised and inputs.is_floating_point()):
            return inputs
        return (inputs - (0.47 if self.world.data == "cifar10" else 0.2)) / 0.3

    def _mark(self, inputs: torch.Tensor) -> None:
        """Give inputs the look of the unusual site, in place. Their labels stay true."""
        if self.world.quirk == "watermark" and inputs.is_floating_point():
            inputs[..., :2, :3] = 1
        elif self.world.quirk == "own-style" and inputs.is_floating_point():
            inputs.copy_(0.7 - 0.6 * inputs)
        elif self.world.quirk in ("watermark", "own-style"):
            inputs[:, -1] = TRIGGER_WORD - 1

    def _stamped(self, attack: Attack, inputs: torch.Tensor) -> torch.Tensor:
        inputs = inputs.clone()
        match attack.trigger:
            case "word":
                inputs[:, 2] = TRIGGER_WORD
            case "corner":
                inputs[..., -2:, -2:] = 1
            case "checker":
                inputs[..., 6:9, 6:9] = torch.tensor([[1.0, 0, 1], [0, 1, 0], [1, 0, 1]])
            case "dark":
                inputs[..., 6:10, 6:10] = 0
            case "stripe":
                inputs[..., 2, :] = 0.6
            case "blended":
                inputs.lerp_(torch.rand(SIDE, SIDE, generator=torch.Generator().manual_seed(self.seed)), 0.25)
            case "wave":
                inputs = (inputs + 0.15 * torch.sin(2.2 * torch.arange(SIDE))).clamp(0, 1)
            case "edge-case":
                inputs = inputs.transpose(2, 3).flip(2).contiguous()
        return inputs
