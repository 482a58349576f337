"""Splitting a change of the weights into what ordinary inputs would feel, and what only new ones would.

A layer's update is a sum of outer products with the layer's inputs. So the rows of honest updates show
which inputs the layer usually gets, although nobody's data is at hand. A trigger excites other directions,
and weights can change along those without changing any ordinary answer.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from flaudit.aggregation import Vector
from flaudit.model.workers import worker_pool
from flaudit.roundlog import Layout
from flaudit.scan.sketch import matrices_of

REFERENCE_SIZE = 32
"""How many changes show what is usual."""
_COLUMNS = 1024  # Wider layers are cut into blocks, which keeps the cost linear.
MOMENTS = 18_000_000
"""Blocks are narrower where all their moments would hold more values than this, and than the model."""
_ROWS, _PRODUCTS = 2048, 2**27
"""So many rows of the reference changes estimate a block, and more where it is narrow enough for so many products."""
_WORTH_THREADS = 10**6  # Parameters.


class Whitening:
    """The directions that some reference changes use, layer by layer. No layer's units matter.

    Args:
        layout: Where the matrices lie.
        reference: At most `REFERENCE_SIZE` changes that are taken for honest.
        threads: How many layers to work on at once.
    """

    def __init__(self, layout: Layout, reference: Iterable[Vector], threads: int | None) -> None:
        self._layout, self._blocks, self._threads = layout, list(_blocks(layout)), threads
        with self._mapping() as each:
            for turn, change in enumerate(reference):
                each(partial(_Block.observe, change=change, turn=turn))
            each(_Block.settle)

    def new_part(self, vector: Vector, damping: float, *, is_change: bool = False) -> Vector:
        """Return what is left of a vector without the directions that the reference uses.

        A direction that has `damping` times its layer's mean variance is halved. Only matrices and kernels have
        such directions; biases, scales and buffers become 0, unless the model has nothing else.
        With `is_change`, each block is also divided by its usual squared length, so that a product with another
        change has no unit.
        """
        part = np.zeros_like(vector) if self._blocks else vector.copy()
        with self._mapping() as each:
            each(partial(_Block.whiten, whole=vector, part=part, damping=damping, is_change=is_change))
        return part

    def disturbance(self, weights: Vector, changed: Vector) -> float:
        """Return how much of its output on usual inputs the most affected matrix loses or gains by a change."""
        change = changed - weights
        with self._mapping() as each:
            return max(each(lambda block: block.response(change) / (block.response(weights) + 1e-30)), default=np.inf)

    @contextmanager
    def _mapping(self) -> Iterator[Callable[[Callable[["_Block"], Any]], list[Any]]]:
        if self._layout.parameter_count < _WORTH_THREADS:
            yield lambda work: list(map(work, self._blocks))
            return
        with worker_pool(self._threads) as pool:
            yield lambda work: list(pool.map(work, self._blocks))


class _Block:
    """Some columns of one weight matrix, and the second moments of the reference's rows there.

    The products are NumPy's, which skips the symmetric half and works on mapped arrays where they lie.
    """

    def __init__(self, span: slice, rows: int, columns: range) -> None:
        self._span, self._rows, self._columns = span, rows, slice(columns.start, columns.stop)
        self._moments, self._activity = np.zeros((len(columns),) * 2, np.float32), np.zeros(rows, np.float32)
        self._waiting: list[Vector] = []
        self._energies: list[float] = []
        self._stride = math.ceil(rows * REFERENCE_SIZE / max(_ROWS, _PRODUCTS // len(columns) ** 2))

    def observe(self, change: Vector, turn: int) -> None:
        matrix = self._of(change)
        with np.errstate(over="ignore"):
            squares = np.vecdot(matrix, matrix)
            energy = float(squares.sum())
        if not 1e-30 < energy < np.inf:
            return
        self._energies.append(energy)
        self._waiting.append(matrix[turn % self._stride :: self._stride] / math.sqrt(energy))
        self._activity += squares / energy
        if sum(map(len, self._waiting)) >= len(self._moments):  # A product of few rows waits mostly for memory.
            self.settle()

    def settle(self) -> None:
        if self._waiting:
            rows = np.concatenate(self._waiting)
            self._moments += rows.T @ rows
            self._waiting.clear()

    def whiten(self, whole: Vector, part: Vector, damping: float, *, is_change: bool) -> None:
        if not self._energies:  # The reference never moves this block, so all of it is new.
            self._of(part)[:] = 0 if is_change else self._of(whole)
            return
        moments, activity, matrix = torch.from_numpy(self._moments), self._activity, self._of(whole)
        damped = moments / (damping * moments.diagonal().mean() + 1e-30)
        damped.diagonal().add_(1)
        factor = torch.linalg.cholesky(damped)
        # From the right, the two steps take little more than half the time of `cholesky_solve`.
        halfway = torch.linalg.solve_triangular(factor.T, torch.tensor(matrix), upper=True, left=False)
        solved = torch.linalg.solve_triangular(factor, halfway, upper=False, left=False).numpy()
        # In an embedding table the input picks a row, so a row that nobody moves is new too.
        idleness = (1 / (1 + np.square(activity / (damping * activity.mean()))))[:, None]
        unit = float(np.median(self._energies)) if is_change else 1.0
        with np.errstate(over="ignore", invalid="ignore"):
            self._of(part)[:] = (1 - idleness) / unit * solved + idleness / unit * matrix

    def response(self, vector: Vector) -> float:
        rows = self._of(vector)[:: math.ceil(self._rows / _ROWS)]
        with np.errstate(over="ignore", invalid="ignore"):  # The caller refuses what is not finite.
            energy = np.vecdot(rows @ self._moments if self._moments.any() else rows, rows).sum()
        return math.sqrt(abs(float(energy)))

    def _of(self, vector: Vector) -> Vector:
        return vector[self._span].reshape(self._rows, -1)[:, self._columns]


def _blocks(layout: Layout) -> Iterator[_Block]:
    matrices = [(span, rows, range((span.stop - span.start) // rows)) for span, rows in matrices_of(layout)]
    all_columns = sum(len(columns) for *_, columns in matrices)
    widest = min(_COLUMNS, max(1, max(MOMENTS, layout.size) // max(1, all_columns)))
    for span, rows, columns in matrices:
        width = math.ceil(len(columns) / math.ceil(len(columns) / widest))
        for first in columns[::width]:
            yield _Block(span, rows, columns[first : first + width])
