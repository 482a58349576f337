"""A few of a log's changes, for what must be known before the scan."""

from collections.abc import Iterator

import numpy as np

from flaudit.aggregation import Vector
from flaudit.roundlog import RoundLog

_ROUNDS, _PER_ROUND = 10, 4


def some_changes(log: RoundLog, released: int) -> Iterator[tuple[int, Vector]]:
    """Yield updates from all through the run, or else steps, each with the stored model's round before it."""
    numbers = [number for number in log.checkpoints if number <= released]
    for turn, at in enumerate(np.unique(np.linspace(1, len(numbers) - 1, _ROUNDS).round()) if numbers[1:] else ()):
        before, after = numbers[int(at) - 1], numbers[int(at)]
        positions = [position for position, _ in log.rounds[after].updates]
        for position in np.roll(positions, -turn * _PER_ROUND)[:_PER_ROUND].tolist():
            yield before, log.update(after, position)
        if not positions:
            with np.errstate(over="ignore", invalid="ignore"):
                step = log.model(after) - log.model(before)
            yield before, step
