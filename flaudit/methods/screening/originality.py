"""Whether an update holds any training of its own.

A layer's gradient is a sum of outer products, so training leaves rows that resemble each other. Noise has no such
structure. Whoever copies something and adds noise has none left once the copied part is taken out.
"""

import math
from collections.abc import Sequence

import numpy as np

from flaudit.aggregation import Vector
from flaudit.scan.changes import Indices, Numbers

SOURCES = ("empty", "crafted", "copied", "repeated", "replayed", "replayed")
"""What an update is if it is made from: nothing; its peers' mean, spread and signs; another client's update; its
sender's last; the global model's last step; or that model's change since its sender's last update."""
_EXPLAINS = 0.85  # A source that leaves more of an update's length explains nothing.
_ROUNDING = 1e-3  # Of an update's length. What is shorter, may be the rounding of a copy.


def explained(windows: Vector, copies: Sequence[Vector]) -> tuple[Indices, Numbers, Vector]:
    """Return the source that explains most of each update of a group, the share of its length left, and that rest.

    Args:
        windows: The updates.
        copies: For each source from the third on, what each update would have copied.
    """
    wide = windows.astype(np.float64)  # One enormous update must not drown the others in these sums.
    mean = (wide.sum(axis=0) - wide) / (len(wide) - 1)
    spread = np.sqrt(((np.square(wide).sum(axis=0) - wide**2) / (len(wide) - 1) - mean**2).clip(min=0))
    sources = [[mean, spread, np.sign(mean), np.sign(mean) * spread], *([copy] for copy in copies)]
    own = unit(windows)
    rests = np.array([own, *(_rest(own, unit(np.stack(vectors, axis=1))) for vectors in sources)])
    left = np.sqrt(np.vecdot(rests, rests))
    best, each = np.where(left.min(axis=0) < _EXPLAINS, left.argmin(axis=0), 0), np.arange(len(own))
    return best, left[best, each], rests[best, each] * (left[best, each, None] > _ROUNDING)


def structure_of(windows: Vector, grids: Sequence[tuple[int, ...]]) -> tuple[Numbers, Numbers]:
    """Return the mean squared cosine between the rows of each window's grids beyond chance, and a bound on its error.

    It is 1 for a single outer product, and 0 on average for independent values, whatever their variances.
    """
    sums, precisions = np.zeros((2, len(windows)))
    ends = np.cumsum([math.prod(shape) for shape in grids])
    for shape, values in zip(grids, np.split(windows, ends[:-1], axis=1), strict=True):
        grid = unit(values).reshape(-1, *shape)
        grid = grid.mT if shape[0] > shape[1] else grid
        products, chance = (grid @ grid.mT).astype(np.float64), (grid**2 @ grid.mT**2).astype(np.float64)
        energies, is_pair = np.diagonal(products, axis1=1, axis2=2), 1 - np.eye(min(shape))
        found, most, variance = (
            np.einsum("kij,ij->k", terms, is_pair)
            for terms in (products**2 - chance, energies[:, :, None] * energies[:, None] - chance, 4 * chance**2)
        )
        # However few values are not zero, they cannot tell more than a full grid would.
        precision = np.nan_to_num(np.minimum(most**2 / variance, (math.prod(shape) / 2) ** 2))
        sums, precisions = sums + np.nan_to_num(precision * found / most), precisions + precision
    return np.nan_to_num(sums / precisions), precisions**-0.5


def added_noise(originals: Vector, copies: Vector) -> Numbers:
    """Return, in standard errors, how far each copy's small values exceed its original's, as with added noise."""
    first, second = originals.astype(np.float64) ** 2, copies.astype(np.float64) ** 2
    small = np.square(originals - copies, dtype=np.float64).mean(axis=1, keepdims=True) / 10
    gains = np.log((second + small) / (first + small))
    z: Numbers = np.nan_to_num(gains.sum(axis=1) / np.sqrt(np.vecdot(gains, gains)))
    return z


def _rest(own: Vector, basis: Vector) -> Vector:
    products = (basis @ basis.mT).astype(np.float64) + 1e-6 * np.eye(basis.shape[1])
    shares = np.linalg.solve(products, basis @ own[:, :, None]).astype(np.float32)
    rest: Vector = own - (shares.mT @ basis)[:, 0]
    return rest


def unit(vectors: Vector | Numbers) -> Vector:
    """Return the vectors along the last axis with length 1, or 0 if they have none."""
    lengths = np.sqrt(np.vecdot(vectors, vectors))[..., None]
    scaled: Vector = (vectors / np.where(lengths > 0, lengths, np.inf)).astype(np.float32)
    return scaled
