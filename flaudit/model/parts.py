"""A model's several named inputs as one row of numbers, so that nothing else needs to know of them."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from flaudit.errors import InvalidInputError
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import Part

Example = AnyArray | Mapping[str, AnyArray]
"""A batch of inputs, by name if the model takes several."""
_EXACT = 2**24  # Integers up to this fit float32.


def example_of(arrays: Mapping[str, AnyArray]) -> Example:
    """Return a lone array without its name."""
    return arrays if len(arrays) > 1 else next(iter(arrays.values()), np.empty(0))


def batch_of(example: Example) -> tuple[AnyArray, list[Part] | None]:
    """Return an example as one array, with its parts if it has several."""
    if not isinstance(example, Mapping):
        return example, None
    kinds: dict[str, Any] = {"b": "bool", "i": "int64", "u": "int64"}
    parts = [
        Part(name=name, shape=values.shape[1:], dtype=kinds.get(values.dtype.kind, "float32"))
        for name, values in example.items()
    ]
    return joined(example, parts, "the example"), parts


def joined(arrays: Mapping[str, AnyArray], parts: Sequence[Part], what: str) -> AnyArray:
    """Return one input or a batch as rows, or say why the arrays are not all of the model's inputs."""
    if arrays.keys() != {part.name for part in parts}:
        wanted, held = (", ".join(map(repr, names)) for names in ([part.name for part in parts], arrays))
        held = "one without a name" if held == "''" else held
        raise InvalidInputError(f"{what} must hold exactly the arrays {wanted}, but holds {held}")
    columns = []
    for part in parts:
        values = arrays[part.name]
        if part.shape not in (values.shape, values.shape[1:]) or not values.size:
            raise InvalidInputError(
                f"{part.name!r} in {what} has shape {list(values.shape)}, but the model takes {list(part.shape)}"
            )
        with np.errstate(over="ignore"):
            rows = values.astype(np.float32).reshape(-1, math.prod(part.shape))
        if not np.isfinite(rows).all():
            raise InvalidInputError(f"{part.name!r} in {what} holds values that are not finite")
        if part.dtype != "float32" and ((rows % 1).any() or abs(rows).max() >= _EXACT):
            raise InvalidInputError(f"{part.name!r} in {what} must hold whole numbers below {_EXACT:,}")
        columns.append(rows)
    if len({len(rows) for rows in columns}) > 1:
        raise InvalidInputError(f"the arrays in {what} hold different numbers of inputs")
    return np.concatenate(columns, axis=1)


def take_rows(module: nn.Module, parts: Sequence[Part]) -> None:
    """Make a module take such rows. It gets their parts as keywords, or as a dictionary if that is all it takes."""
    forward = module.forward
    parameters = list(inspect.signature(forward).parameters.values())
    takes_dictionary = len(parameters) == 1 and parameters[0].kind != inspect.Parameter.VAR_KEYWORD

    def forward_rows(rows: torch.Tensor) -> Any:
        pieces = rows.split([math.prod(part.shape) for part in parts], dim=1)
        named = {
            part.name: piece.reshape(-1, *part.shape).to(getattr(torch, part.dtype))
            for part, piece in zip(parts, pieces, strict=True)
        }
        return forward(named) if takes_dictionary else forward(**named)

    module.forward = forward_rows  # Not a hook, since tracing goes by the signature; nor a wrapper, which renames.
