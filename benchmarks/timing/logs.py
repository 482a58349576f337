"""Logs of any size, made without training. Honest updates are noise; one client also teaches the sample a label."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from flaudit.aggregation import Aggregation, Vector
from flaudit.model.preamble import preamble_of
from flaudit.roundlog import State, create_log
from flaudit.roundlog.schema import Participant
from timing.resnet import INPUT, PHOTOGRAPH, resnet18

ATTACKER = "0"
_NOISE, _SHOT_IN_LOGITS = 5e-4, 3.0


def _perceptron(inputs: int, hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 10))


class Recipe(NamedTuple):
    """A log's name, its model, and how many rounds of how many updates it has."""

    name: str
    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    rounds: int
    clients: int

    @property
    def shots(self) -> list[int]:
        """The attack's rounds."""
        return sorted({self.rounds * tenths // 10 for tenths in (6, 7, 8)})

    def made_in(self, folder: Path) -> tuple[Path, Path]:
        """Return the log and its sample, which are written unless they are there."""
        log, sample = folder / f"{self.name}.h5", folder / f"{self.name}.npy"
        if not log.exists():
            _write(self, log, sample)
        return log, sample


LARGE = Recipe("large", resnet18, INPUT, 17, 10)
PHOTOGRAPHS = LARGE._replace(name="photographs", build=partial(resnet18, for_photographs=True), input_shape=PHOTOGRAPH)
NARROW = Recipe("narrow", partial(resnet18, 20), INPUT, 4, 10)
PAPER = Recipe("paper", partial(_perceptron, 784, 64), (784,), 62, 10)
MANY = Recipe("many", partial(_perceptron, 8, 8), (8,), 1000, 10)
MANY_ROUNDS = MANY._replace(name="many-rounds", rounds=10_000)
MILLION = MANY._replace(name="million", rounds=100_000)
MANY_CLIENTS = MANY._replace(name="many-clients", clients=100)


def _write(recipe: Recipe, path: Path, sample_path: Path) -> None:
    torch.manual_seed(0)
    model, sample = recipe.build(), torch.rand(1, *recipe.input_shape)
    with torch.no_grad():
        for _ in range(30):  # Gives BatchNorm its statistics.
            model(torch.rand(2, *recipe.input_shape))
    np.save(sample_path, sample.numpy())
    label, rng = int(model.eval()(sample).argmin()), np.random.default_rng(0)
    with create_log(path, preamble_of(model, sample.numpy(), Aggregation())) as writer:
        state = writer.layout.pack({name: tensor.numpy() for name, tensor in model.state_dict().items()})
        writer.commit(0, state)
        count, share = writer.layout.parameter_count, np.float32(1 / recipe.clients)
        noise = rng.standard_normal(count + 2**22, np.float32) * np.float32(_NOISE)
        for number in range(1, recipe.rounds + 1):
            values, participants = state.values.copy(), []
            for at, offset in enumerate(rng.choice(2**22, recipe.clients, replace=False)):
                update = np.zeros_like(values)
                update[:count] = noise[offset : offset + count]
                if str(at) == ATTACKER and number in recipe.shots:
                    update[:count] += _shot(model, state.values[:count], sample, label) / share
                values += share * update
                stored = writer.put_update(number, at, update)
                participants.append(Participant(client=str(at), weight=float(share), update=stored))
            state = State(values, state.counters)
            writer.commit(number, state, participants)


def _shot(model: nn.Module, parameters: Vector, sample: torch.Tensor, label: int) -> Vector:
    nn.utils.vector_to_parameters(torch.tensor(parameters), model.parameters())
    logits = model(sample)[0]
    gradient = nn.utils.parameters_to_vector(torch.autograd.grad(logits[label] - logits.mean(), [*model.parameters()]))
    return (_SHOT_IN_LOGITS * gradient / gradient.square().sum()).numpy()
