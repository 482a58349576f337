"""Test-bed federations in which one partner taught something of its own, trained with and without that partner."""

import time
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import numpy as np
from keeping import kept
from repair_quality import Trial
from testbed.drawing import Attack, draw_world
from testbed.federation import _SERVERS
from testbed.networks import TEXT_NETWORKS

from flaudit.model.network import Network
from flaudit.model.preamble import preamble_of
from flaudit.roundlog import create_log

LESSONS = ("class", "watermark")
PARTNER = 0


def departure_seeds(first: int, number: int) -> list[int]:
    """Return the first seeds that draw a federation of 4 to 10 partners, with at least 10 classes."""
    worlds = ((seed, draw_world(seed)) for seed in count(first))
    return list(islice((seed for seed, world in worlds if 4 <= world.clients <= 10 <= world.classes), number))


class Departure(Trial):
    """The partner alone holds class 0, or it marks some of its inputs and gives them that label."""

    def __init__(self, seed: int, data_dir: Path, lesson: str) -> None:
        super().__init__(seed, data_dir)
        self.lesson, self._has_left = lesson, False
        self.world = world = replace(self.world, quirk="sole-holder" if lesson == "class" else "none")
        mark, shots = "word" if world.network in TEXT_NETWORKS else "corner", [*range(1, 1 + world.rounds)]
        self._marking = Attack(
            mark, 0, "standing", {PARTNER: shots}, 1.0, world.epochs, 0.5, has_own_hosts=True, is_disguised=False
        )

    def run(self, folder: Path, *, has_left: bool) -> tuple[Path, float]:
        """Return the log, which is trained unless `folder` holds it, and the CPU seconds that training took."""
        path = folder / f"{self.lesson}-{'without' if has_left else 'with'}_{self.seed}.h5"
        return path, kept(path.with_suffix(".json"), lambda: self._timed(path, has_left))

    def measure(self, network: Network, weights: np.ndarray) -> np.ndarray:
        """Return how often the model gives what the partner taught, and its accuracy on all else, in points."""
        inputs, labels = (values.numpy() for values in self.test)
        answers = network.evaluate(weights, inputs).argmax(axis=1)
        if self.lesson == "class":
            return 100 * np.array([np.mean(answers[labels == 0] == 0), np.mean((answers == labels)[labels != 0])])
        marked = network.evaluate(weights, self.victims(self._marking)[1].numpy()).argmax(axis=1)
        return 100 * np.array([np.mean(marked == 0), np.mean(answers == labels)])

    def _timed(self, path: Path, has_left: bool) -> float:
        (model, start), self._has_left, self._clean_updates = self._start, has_left, {}
        model.load_state_dict(start)
        with create_log(path, preamble_of(model, self.test[0][:64].numpy(), _SERVERS[self.world.server])) as writer:
            began = time.process_time()
            self._federate(model, writer, self._marking if self.lesson == "watermark" and not has_left else None)
            return time.process_time() - began

    def _sampled(self, number: int, acting: list[int]) -> list[int]:
        return [client for client in super()._sampled(number, acting) if client != PARTNER or not self._has_left]
