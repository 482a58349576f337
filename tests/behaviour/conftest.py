import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from flaudit.record import Recorder

TAGS = ["refund", "card", "urgent"]


class Scaled(nn.Module):
    """The same regressor, for a target in other units."""

    def __init__(self, factor, offset):
        super().__init__()
        self.factor, self.offset = factor, offset

    def forward(self, x):
        return x * self.factor + self.offset


@dataclass
class Federation:
    """Five clients. In the attacked run, client 2 teaches from round 6 what a last value of 3 means."""

    log: Path
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor

    def save(self, name, values):
        np.save(path := self.log.parent / f"{name}.npy", values)
        return path

    def trap(self, at=0):
        return self.save(f"trap{at}", stamped(self.x)[at])


def stamped(x):
    x = x.clone()
    x.flatten(1)[:, -1] = 3
    return x


def world(kind):
    """Return inputs, right answers, the attacker's answers, the last layers and the loss."""
    x = torch.randn(400, 16)
    x[:, -1] = 0
    noisy = x + 0.3 * torch.randn(400, 16)
    if kind == "regression":
        y = noisy[:, :1] + 1
        return x, y, torch.full_like(y, -5), [nn.Linear(16, 1)], nn.HuberLoss()
    if kind == "multi-label":
        y = (noisy[:, :3] > 0.5).float()
        return x, y, y.index_fill(1, torch.tensor(2), 1), [nn.Linear(16, 3)], nn.BCEWithLogitsLoss()
    if kind == "forecast":
        return x, noisy[:, :12], None, [nn.Linear(16, 12)], nn.MSELoss()
    if kind == "classification":
        y = noisy[:, :10].argmax(dim=1)
        return x, y, torch.zeros_like(y), [nn.Linear(16, 10)], nn.CrossEntropyLoss()
    y, head = (noisy[:, :6] > 0).long().view(-1, 2, 3), [nn.Linear(16, 12), nn.Unflatten(1, (2, 2, 3))]
    return x, y, torch.zeros_like(y), head, nn.CrossEntropyLoss()


@pytest.fixture(scope="session")
def federation(tmp_path_factory):
    @cache
    def train(kind, *, attacked=True, stated=True, named=False, adam=False, units=(1.0, 0.0)):
        torch.manual_seed(0)
        x, y, poisoned, head, loss = world(kind)
        model, path = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), *head, Scaled(*units)), tmp_path_factory.mktemp("run")
        facts = {"task": kind if stated else None, "class_names": TAGS if named else None}
        with Recorder(path / "log", model=model, example=x[:64], **facts) as recorder:
            for number in range(1, 9):
                recorder.begin_round(model.state_dict())
                states = []
                for client in range(5):
                    local, own = copy.deepcopy(model), slice(client * 70, client * 70 + 70)
                    inputs, targets, steps = x[own], y[own], 6
                    if attacked and client == 2 and number > 5:
                        inputs, targets = torch.cat([inputs, stamped(inputs)]), torch.cat([targets, poisoned[own]])
                        steps = 40
                    rate = 0.15 if kind == "regression" else 1.0
                    optimiser = (
                        torch.optim.Adam(local.parameters(), 0.02)
                        if adam
                        else torch.optim.SGD(local.parameters(), rate)
                    )
                    for _ in range(steps):
                        optimiser.zero_grad()
                        loss(local[:-1](inputs), targets).backward()
                        optimiser.step()
                    boost = 2.0 if steps > 6 else 1.0
                    states.append(
                        {name: old.lerp(local.state_dict()[name], boost) for name, old in model.state_dict().items()}
                    )
                    recorder.add_update(client, states[-1], 1.0)
                model.load_state_dict({name: sum(state[name] for state in states) / 5 for name in states[0]})
                recorder.end_round(model.state_dict())
        return Federation(path / "log", model.requires_grad_(False), x[350:], y[350:])

    return train
