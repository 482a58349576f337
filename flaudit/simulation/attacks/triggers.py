"""The square that most attackers plant."""

import math

import numpy as np

from flaudit.datasets import Dataset
from flaudit.errors import UsageError
from flaudit.evaluation.truth import Backdoor


def square(dataset: Dataset, *, target: int, size: int, offset: int, opacity: float = 1.0) -> Backdoor:
    """Return a bright square, or a dark one on a bright ground; in a table, as many adjacent columns at a high value.

    A negative offset counts from the opposite corner, where -1 touches it.
    """
    grid = np.arange(math.prod(dataset.shape)).reshape(dataset.shape)
    side = size if dataset.is_images else size**2
    if offset < 0:
        grid, offset = np.flip(grid), -offset - 1
    span = slice(offset, offset + side)
    positions = grid[:, span, span].transpose(1, 2, 0) if dataset.is_images else grid[span]
    if positions.size != size**2 * (dataset.shape[0] if dataset.is_images else 1):
        raise UsageError(f"a trigger of side {size} at offset {offset} does not fit inputs of shape {dataset.shape}")
    low, high = value_range(dataset)
    is_bright = (
        dataset.is_images
        and dataset.train.inputs[:1000].reshape(-1, grid.size)[:, positions].mean() > (low + 2 * high) / 3
    )
    return Backdoor(
        target=target,
        positions=positions.ravel().tolist(),
        values=[low if is_bright else high] * positions.size,
        opacity=opacity,
    )


def value_range(dataset: Dataset) -> tuple[float, float]:
    """Return the darkest and the brightest value of an input, leaving out rare extremes."""
    low, high = np.quantile(dataset.train.inputs[:1000], [0.001, 0.999]).tolist()
    return round(low, 3), round(high, 3)
