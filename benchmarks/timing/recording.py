"""What recording adds to a round.

Each round has five clients, each of which trains on 600 MNIST-sized random images in batches of 32. The time inside
the recorder's calls is set against one client's training, as if all trained in parallel and replied at once.
"""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from flaudit.model.workers import threads_per_operation
from flaudit.record import Recorder

CLIENTS, EXAMPLES, REPEATS = 5, 600, 5


def cnn() -> nn.Module:
    """Return the MNIST network of McMahan et al. (2017)."""
    blocks = [(nn.Conv2d(a, b, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((1, 32), (32, 64))]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 10))


def mlp() -> nn.Module:
    """Return their two-layer perceptron."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    )


def train(model: nn.Module, epochs: int) -> dict[str, torch.Tensor]:
    """Return one client's model."""
    local = copy.deepcopy(model)
    optimizer = torch.optim.SGD(local.parameters(), 0.01)
    for batch in torch.rand(EXAMPLES, 1, 28, 28).split(32) * epochs:
        optimizer.zero_grad()
        nn.functional.cross_entropy(local(batch), torch.randint(10, (len(batch),))).backward()
        optimizer.step()
    return local.state_dict()


def time_round(model: nn.Module, recorder: Recorder, epochs: int) -> tuple[float, float]:
    """Return the seconds of the round's training, and of its recording."""
    training, recording, states = [], [], []

    def timed(seconds: list[float], function: Callable[..., Any], *arguments: object) -> Any:
        started = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - started)
        return result

    timed(recording, recorder.begin_round, model.state_dict())
    trained = timed(training, train, model, epochs)
    for client in range(CLIENTS):
        states.append({name: one + 1e-4 * client for name, one in trained.items()})  # Equal ones would not be kept.
        timed(recording, recorder.add_update, client, states[-1], EXAMPLES)
    model.load_state_dict({name: sum(state[name] for state in states) / CLIENTS for name in states[0]})
    timed(recording, recorder.end_round, model.state_dict())
    return sum(training), sum(recording)


def median_round(model: nn.Module, epochs: int, folder: Path) -> tuple[float, float]:
    """Return the same for a typical round, with the log in this folder."""
    with tempfile.TemporaryDirectory(dir=folder) as path, Recorder(path) as recorder, threads_per_operation(1):
        times = [time_round(model, recorder, epochs) for _ in range(REPEATS)]
    training, recording = map(statistics.median, zip(*times, strict=True))
    return training, recording


ROUNDS = [("CNN, 1 epoch", cnn, 1), ("CNN, 5 epochs", cnn, 5), ("perceptron, 5 epochs", mlp, 5)]
