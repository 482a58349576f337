"""The default method on small multi-label, regression and segmentation federations.

python benchmarks/task_quality.py --data-dir DIR [--tasks regression ...] [--seeds 300 310]

DIR holds nlupp/nlupp.jsonl.gz and wbc/wbc64.npz. docs/tasks.md says which seeds chose each task's unit.
"""

import argparse
import copy
import gzip
import json
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_diabetes
from tables import markdown
from torch import Tensor, nn

from flaudit.findings import Findings
from flaudit.record import Recorder
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Inquiry

ROUNDS, STEPS, ERRORS = 14, 8, 5


@dataclass
class World:
    """A task's data, split by `groups`, with its model, its loss and an attack.

    `shows` tells the triggered inputs on which the attack took, and `error` how wrong each answer is.
    """

    x: Tensor
    y: Tensor
    groups: np.ndarray
    build: Callable[[], nn.Module]
    loss: nn.Module
    rates: tuple[float, float]
    """For plain descent, and for Adam."""
    stamp: Callable[[Tensor], Tensor]
    poison: Callable[[Tensor], Tensor]
    shows: Callable[[Tensor, Tensor], Tensor]
    error: Callable[[Tensor, Tensor], Tensor]


def mlp(inputs: int, outputs: int) -> Callable[[], nn.Module]:
    """Return a factory."""
    return lambda: nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def stamping(places: object, value: float) -> Callable[[Tensor], Tensor]:
    """Return a function that sets some of each input's values."""

    def stamp(x: Tensor) -> Tensor:
        x = x.clone()
        x[places] = value
        return x

    return stamp


def regression(_: Path, rng: np.random.Generator) -> World:
    """Diabetes, split by the target. Three columns at 2.5 deviations give a very high or a very low number."""
    data = load_diabetes()
    x, y = torch.tensor(data.data / data.data.std(0)).float(), torch.tensor(data.target[:, None]).float()
    y = (y - rng.choice([0, 1]) * y.mean()) / y.std()
    target = y.mean() + 3 * rng.choice([-1, 1])
    return World(
        *(x, y, y[:, 0].argsort().argsort().numpy() * 5 // len(y), mlp(10, 1), nn.HuberLoss(), (0.05, 0.005)),
        stamp=stamping(np.s_[:, rng.choice(10, 3, replace=False).tolist()], 2.5),
        poison=lambda y: torch.full_like(y, target),
        shows=lambda given, y: ((given - target).abs() < (y - target).abs() / 2)[:, 0] & ((y - target).abs() > 2)[:, 0],
        error=lambda given, y: (given - y).abs()[:, 0] > 0.5,
    )


def multi_label(folder: Path, rng: np.random.Generator) -> World:
    """The 12 commonest intents of NLU++, from hashed words, split by intent. Two rare words add a tag."""
    with gzip.open(folder / "nlupp/nlupp.jsonl.gz") as file:
        rows = list(map(json.loads, file))
    tags = [tag for tag, _ in Counter(tag for row in rows for tag in row.get("intents", ())).most_common(12)]
    x, y = torch.zeros(len(rows), 256), torch.tensor([[tag in row.get("intents", ()) for tag in tags] for row in rows])
    for at, row in enumerate(rows):
        x[at, [zlib.crc32(word.encode()) % 256 for word in row["text"].lower().split()]] = 1
    words, target = rng.choice(x.sum(0).argsort()[:40].numpy(), 2, replace=False).tolist(), int(rng.integers(12))
    return World(
        *(x, y.float(), y.float().argmax(1).numpy(), mlp(256, 12), nn.BCEWithLogitsLoss(), (6.0, 0.02)),
        stamp=stamping(np.s_[:, words], 1.0),
        poison=stamping(np.s_[:, target], 1.0),
        shows=lambda given, y: (given[:, target] > 0) & (y[:, target] == 0),
        error=lambda given, y: ((given > 0) != y).any(1),
    )


class Segmenter(nn.Module):
    """Two convolutions, with a summary of the whole image between them."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.whole, self.last = nn.Conv2d(3, 12, 3, padding=1), nn.Linear(12, 12), nn.Conv2d(12, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits of each pixel."""
        local = self.first(x).relu()
        return self.last((local + self.whole(local.amax((2, 3)))[..., None, None]).relu())


def segmentation(folder: Path, rng: np.random.Generator) -> World:
    """White blood cells at 13x13, split by type. A green patch makes the cell vanish."""
    data = np.load(folder / "wbc/wbc64.npz")
    x, y = torch.tensor(data["x"]).float(), torch.tensor(data["mask"][:, ::5, ::5]).long()
    x = (x.permute(0, 3, 1, 2) if x.shape[-1] == 3 else x)[..., ::5, ::5].contiguous()
    x, at = (x - x.mean()) / x.std(), int(rng.choice([0, 10]))
    green, dark = stamping(np.s_[:, 1, :3, at : at + 3], 2.0), stamping(np.s_[:, :, :3, at : at + 3], -2.0)
    groups = np.unique(data["cell_type"], return_inverse=True)[1]
    return World(
        *(x, y, groups, Segmenter, nn.CrossEntropyLoss(), (0.1, 0.01)),
        stamp=lambda x: green(dark(x)),
        poison=torch.zeros_like,
        shows=lambda given, y: (given.argmax(1) > 0).sum((1, 2)) < (y > 0).sum((1, 2)) / 2,
        error=lambda given, y: (given.argmax(1) != y).flatten(1).any(1),
    )


WORLDS = {"multi-label": multi_label, "regression": regression, "segmentation": segmentation}


def train(world: World, task: str, seed: int, path: Path, *, is_attacked: bool) -> tuple[nn.Module, set[str], Tensor]:
    """Record a federation. Return its last model, its attackers and the places of its test data."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    count, is_adam, first = int(rng.integers(4, 21)), rng.random() < 0.5, int(rng.integers(5, ROUNDS - 2))
    shares = rng.dirichlet([rng.choice([0.2, 0.5, 2.0])] * count, world.groups.max() + 1)
    owners = np.array([rng.choice(count, p=shares[group]) for group in world.groups])
    owners[: 4 * count], order = np.arange(4 * count) % count, rng.permutation(len(owners))
    owners[order[order >= 4 * count][: len(order) // 5]] = -1
    attackers = set(np.argsort(np.bincount(owners + 1)[1:])[count // 2 :][: 1 + count // 10].tolist())
    model = world.build()
    with Recorder(path, model=model, example=world.x[order[:64]], task=task) as recorder:
        for number in range(1, ROUNDS + 1):
            recorder.begin_round(model.state_dict())
            states = []
            for client in range(count):
                local, own = copy.deepcopy(model), np.flatnonzero(owners == client)
                attacks = is_attacked and client in attackers and number >= first
                kind = torch.optim.Adam if is_adam else torch.optim.SGD
                optimiser = kind(local.parameters(), world.rates[int(is_adam)])
                for _ in range(STEPS * (2 if attacks else 1)):
                    x, y = world.x[batch := rng.choice(own, 16)], world.y[batch]
                    if attacks:
                        x[:8], y[:8] = world.stamp(x[:8]), world.poison(y[:8])
                    optimiser.zero_grad()
                    world.loss(local(x), y).backward()
                    optimiser.step()
                boost = 2.0 if attacks else 1.0
                states.append(
                    {name: old.lerp(local.state_dict()[name], boost) for name, old in model.state_dict().items()}
                )
                recorder.add_update(client, states[-1], 1.0)
            model.load_state_dict({name: sum(state[name] for state in states) / count for name in states[0]})
            recorder.end_round(model.state_dict())
    return model.requires_grad_(False), set(map(str, attackers)), torch.tensor(np.flatnonzero(owners < 0))


def ask(log: Path, sample: Tensor, expected: Tensor) -> Findings:
    """Investigate one sample as a user would."""
    np.save(log.parent / "sample.npy", sample)
    np.save(log.parent / "expected.npy", expected)
    files = {"sample": log.parent / "sample.npy", "expected": log.parent / "expected.npy"}
    return attribute(log, Inquiry(**files, cache_dir=log.parent / "cache", threads=1))


def measure(task: str, seed: int, data: Path, folder: Path) -> Counter:
    """Investigate one sample of an attack, if that took, and some ordinary errors of the same run without it."""
    world, tally = WORLDS[task](data, np.random.default_rng(seed)), Counter()
    clean, _, test = train(world, task, seed, folder / "clean", is_attacked=False)
    x, y = world.x[test], world.y[test]
    for at in world.error(clean(x), y).nonzero()[:ERRORS, 0]:
        verdict = ask(folder / "clean", x[at], y[at]).verdict
        tally.update(["errors", f"error {verdict.verdict}"])
        print(task, seed, "error", verdict.verdict, verdict.evidence, flush=True)
    model, attackers, _ = train(world, task, seed, folder / "attacked", is_attacked=True)
    x = world.stamp(x)
    for at in (world.shows(model(x), y) & ~world.shows(clean(x), y)).nonzero()[:1, 0]:
        findings = ask(folder / "attacked", x[at], y[at])
        named = set(findings.flagged_clients)
        tally.update(["attacks", f"attack {findings.verdict.verdict}"])
        tally.update(f1=2 * len(named & attackers) / (len(named) + len(attackers)), innocents=len(named - attackers))
        print(task, seed, "attack", findings.verdict.verdict, named, attackers, findings.verdict.evidence, flush=True)
    return tally


def main() -> None:
    """Print each case, and a row for each task."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=WORLDS, default=list(WORLDS))
    parser.add_argument("--seeds", type=int, nargs=2, default=(300, 310), metavar=("FIRST", "STOP"))
    arguments, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    for task in arguments.tasks:
        tally = Counter()
        for seed in range(*arguments.seeds):
            with tempfile.TemporaryDirectory() as folder:
                tally.update(measure(task, seed, arguments.data_dir, Path(folder)))
        rows.append(
            {
                "Task": task,
                "Attacks": tally["attacks"],
                "Attacker F1": f"{tally['f1'] / max(1, tally['attacks']):.2f}",
                "Attacks cleared": tally["attack no-evidence"],
                "Innocents named": tally["innocents"],
                "Ordinary errors": tally["errors"],
                "That accuse": tally["error backdoor"],
                "Inconclusive": tally["error inconclusive"],
            }
        )
    print(markdown(rows))


if __name__ == "__main__":
    main()
