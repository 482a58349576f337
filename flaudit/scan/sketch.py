"""Short vectors whose sums and lengths stand in for those of whole updates."""

from collections.abc import Iterator

import numpy as np

from flaudit.aggregation import Vector
from flaudit.roundlog import Layout

BUCKETS = 1021  # A prime, so that buckets do not line up with the rows of any layer.
_PIECE = 128 * BUCKETS


class CountSketch:
    """Gives each parameter a random sign, and adds it to a bucket chosen by its position.

    Inner products are kept without bias, to about 1/32 of the product of the lengths.
    A model with no more parameters than buckets is kept exactly. A large one is cut into pieces,
    each with its own window on one table of signs and its own overall sign, so that the table stays in the cache.

    Attributes:
        width: The number of buckets.
        spans: Where the pieces lie.

    Args:
        count: The number of parameters.
        digest: The log's digest. It seeds the signs, which no client could know during training.
    """

    def __init__(self, count: int, digest: str) -> None:
        self.width = min(count, BUCKETS)
        rng = np.random.default_rng(int(digest[-32:], 16))
        starts = range(0, count, _PIECE)
        self._table = _signs(rng, count if count <= _PIECE else 2 * _PIECE)
        offsets = [0, *rng.integers(_PIECE, size=len(starts)).tolist()]
        self._windows = list(zip(offsets, [1, *_signs(rng, len(starts)).tolist()], strict=True))
        self.spans = [slice(start, min(start + _PIECE, count)) for start in starts]

    def of_piece(self, at: int, piece: Vector) -> Vector:
        """Return what the piece at one of the `spans` adds to the sketch of a vector, or of each row of a matrix."""
        (offset, sign), (*rows, size) = self._windows[at], piece.shape
        signs, rest = self._table[offset : offset + size], size % self.width
        end, shape = size - rest, (size // self.width, self.width)
        sketch: Vector = np.einsum(
            "...ij,ij->...j", piece[..., :end].reshape(*rows, *shape), signs[:end].reshape(shape)
        )
        sketch[..., :rest] += piece[..., end:] * signs[end:]
        return sketch if sign > 0 else -sketch


def matrices_of(layout: Layout) -> Iterator[tuple[slice, int]]:
    """Yield where each trained matrix or kernel lies, and its number of rows."""
    for tensor in layout.tensors:
        if tensor.role == "parameter" and tensor.name in layout.spans and tensor.size and len(tensor.shape) > 1:
            # A table of positions has a leading batch axis of 1.
            yield layout.spans[tensor.name], tensor.shape[tensor.shape[0] == 1 and len(tensor.shape) > 2]


def layers_of(layout: Layout) -> list[list[slice]]:
    """Return where each layer lies whose influence is measured. All but the last are matrices; that is the rest."""
    matrices = [span for span, _ in matrices_of(layout)]
    starts, stops = [0, *(span.stop for span in matrices)], [*(span.start for span in matrices), layout.parameter_count]
    rest = [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]
    return [*([span] for span in matrices), rest]


def _signs(rng: np.random.Generator, count: int) -> Vector:
    return (2 * rng.integers(2, size=count, dtype=np.int8) - 1).astype(np.float32)
