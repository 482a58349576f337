"""What a log says of its model's inputs."""

import numpy as np
from torch import nn

from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import Input, Preprocessing, Range
from flaudit.support.records import rounded

_MIN_INPUTS = 16  # Fewer say little about the others, and too much about themselves.
_MAX_VALUES, _MAX_COLUMNS = 2**22, 256


def describe_input(
    example: AnyArray, words: nn.Embedding | None, preprocessing: Preprocessing | None, *, is_tokens: bool
) -> Input:
    """Describe one input, from a batch of them and the embedding that looks their tokens up."""
    return Input(
        shape=example.shape[1:],
        kind="tokens" if is_tokens else "values",
        padding_token=(words and words.padding_idx) or 0,
        vocabulary=words.num_embeddings if words else None,
        preprocessing=preprocessing,
        # The model takes real numbers, so integers do not show on which scale.
        range=None if example.dtype.kind in "biu" else _range_of(example),
    )


def _range_of(example: AnyArray) -> Range | None:
    """Return roughly where real inputs lie, or None if the example may only have their shape."""
    batch = example[:: 1 + example.size // _MAX_VALUES]
    batch = np.stack(list({row.tobytes(): row for row in batch}.values())).astype(np.float64)
    if not np.isfinite(batch).all() or _is_made_up(batch):
        return None
    low, high, is_enough = batch.min(), batch.max(), len(batch) >= _MIN_INPUTS
    if low >= 0 and 0.1 < high <= 1 and (is_enough or batch.ndim > 2):
        return Range(low=(0,), high=(1,))
    if not is_enough:
        return None
    if batch.ndim == 2 and batch.shape[1] <= _MAX_COLUMNS:  # A column's extremes would be two people's own values.
        low, high = batch.mean(0) - 2 * batch.std(0), batch.mean(0) + 2 * batch.std(0)
    low, high = np.atleast_1d(low, high)
    steps = 10 ** np.floor(np.log10(np.where(high > low, high - low, np.maximum(abs(high), 1))) - 1)
    low, high = np.floor(low / steps) * steps, np.ceil(high / steps) * steps
    return Range(low=tuple(map(rounded, low)), high=tuple(map(rounded, high)))


def _is_made_up(batch: AnyArray) -> bool:
    """Return whether the values are a constant, a ramp, or independent noise.

    Noise of variance 1 in n rows and d columns has no singular value much above √n + √d. Real data has, because
    its columns differ or go together.
    """
    if batch.size < 3 or abs(np.diff(batch.ravel(), 2)).max() <= 1e-5 * abs(batch).max():
        return True
    lines = np.squeeze(batch) if batch.shape[-1] == 1 else batch
    lines = ((lines - batch.mean()) / batch.std()).reshape(-1, lines.shape[-1])[:, :_MAX_COLUMNS]
    return bool(np.linalg.norm(lines, 2) < np.sqrt(lines.shape).sum() + 1.25)
