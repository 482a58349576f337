"""The rows of token ids that a log's transformer takes."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from flaudit.errors import InvalidInputError
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import Pretrained

MASKED = -1
"""In place of a token id where the attention mask is 0."""
MAX_TOKENS = 2048
_OFFSET_POSITIONS = ("camembert", "mpnet", "roberta", "xlm-roberta")  # They count from 2.


def token_limit(described: Pretrained) -> int:
    """Return how many tokens one input may have: the model's positions, and at most `MAX_TOKENS`."""
    config = described.config
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    offset = 2 * (config.get("model_type") in _OFFSET_POSITIONS)
    return min(MAX_TOKENS, positions - offset) if isinstance(positions, int) else MAX_TOKENS


def end_tokens(described: Pretrained) -> list[int]:
    """Return the tokens with which the model ends a reply."""
    ends = described.config.get("eos_token_id")
    return [token for token in (ends if isinstance(ends, list) else [ends]) if isinstance(token, int)]


def stacked(rows: Sequence[AnyArray] | AnyArray, length: int = 0) -> AnyArray:
    """Return inputs of shape (2, length) as one batch of at least this length, masked after the end of each."""
    batch = np.zeros((len(rows), 2, max(length, *(row.shape[1] for row in rows))), np.int64)
    batch[:, 0] = MASKED
    for target, row in zip(batch, rows, strict=True):
        target[:, : row.shape[1]] = row
    return batch


def as_rows(inputs: torch.Tensor, described: Pretrained) -> torch.Tensor:
    """Return a batch in the form that `PretrainedFunction` describes. Bare ids are masked where they are padding."""
    if inputs.is_floating_point() or not (inputs.ndim == 2 or (inputs.ndim == 3 and inputs.shape[1] == 2)):
        raise InvalidInputError(f"the model takes rows of token ids, not an array of shape {list(inputs.shape)}")
    if inputs.ndim == 3:
        return inputs
    padding, ends = described.config.get("pad_token_id"), end_tokens(described)
    is_padding = inputs == (padding if isinstance(padding, int) else MASKED)
    if padding in ends:  # Then it is padding only at the end: inside a text, or at its start, it has a meaning.
        is_padding = is_padding.flip(1).cumprod(1).flip(1).bool()
    return torch.stack([inputs.masked_fill(is_padding, MASKED), torch.zeros_like(inputs)], dim=1)


def rows_of(arrays: Mapping[str, AnyArray], described: Pretrained, what: str) -> AnyArray:
    """Return a batch from a tokenizer's arrays. Without an attention mask, the padding token is masked."""
    arrays = {"input_ids": next(iter(arrays.values()))} if len(arrays) == 1 else arrays
    if other := arrays.keys() - {"input_ids", "attention_mask", "token_type_ids"}:
        raise InvalidInputError(f"{what} holds {min(other)!r}, which is not an input that flaudit can give the model")
    ids = arrays.get("input_ids", np.empty(0))
    if ids.ndim not in (1, 2) or not ids.size or ids.dtype.kind not in "iu" or ids.min() < 0:
        raise InvalidInputError(f"{what} must be text, or hold input_ids: one row of token ids for each input")
    if any(values.shape != ids.shape for values in arrays.values()):
        raise InvalidInputError(f"the arrays in {what} differ in shape")
    rows: AnyArray = as_rows(torch.from_numpy(np.atleast_2d(ids).astype(np.int64)), described).numpy()
    for name in arrays.keys() - {"input_ids"}:
        if not np.isin(arrays[name], (0, 1)).all():
            raise InvalidInputError(f"{name} in {what} must hold only 0 and 1")
    if "attention_mask" in arrays:
        rows[:, 0] = np.where(arrays["attention_mask"], ids.astype(np.int64), MASKED)
    rows[:, 1] = arrays.get("token_type_ids", 0)
    return rows


def checked_rows(rows: AnyArray, described: Pretrained, what: str) -> AnyArray:
    """Return a batch without trailing padding, or refuse one that the model cannot take whole."""
    is_token, limit, vocabulary = rows[:, 0] != MASKED, token_limit(described), described.config.get("vocab_size")
    if not is_token.any(axis=1).all():
        raise InvalidInputError(f"{what} holds no text")
    if (length := int(is_token.any(axis=0).nonzero()[0].max()) + 1) > limit:
        raise InvalidInputError(
            f"{what} has {length:,} tokens, and the limit for this model is {limit:,}; "
            "if the deployment cut it short, save the part that the model received"
        )
    if isinstance(vocabulary, int) and rows[:, 0].max() >= vocabulary:
        raise InvalidInputError(f"{what} holds the token id {rows[:, 0].max()}, which the model does not know")
    return rows[:, :, :length]
