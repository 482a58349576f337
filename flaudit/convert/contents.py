"""Finding the model among whatever else a script saved with it."""

import re
from collections.abc import Iterator, Mapping
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from flaudit.convert.standins import PickledArray
from flaudit.errors import InvalidInputError
from flaudit.model.arrayfiles import checked_arrays
from flaudit.roundlog.arrays import AnyArray

_MODEL = re.compile(
    r"(?:(?:global|local)_)?(?:(?:model|net)_?)?(?:state|state_dict|weights|params|parameters|update|delta)?"
)
_COUNT = re.compile(
    r"n|count|size|(?:(?:n|num|train|local|data|dataset|sample)[_-]?)+(?:examples|samples|size|num|count)"
)
_FACT = re.compile(r"round|epoch|step|lr|loss|acc|accuracy|client|client_id|cid")
_TRAINING_STATE = re.compile(r"optim|(?<![a-z])opt(?![a-z])|sched|scaler|rng|callbacks|loops|hyper_parameters")
_MAX_DEPTH, _MAX_PARTS = 8, 64


class Checkpoint(NamedTuple):
    """A state, by name or under positions such as arr_0, and the number of examples that was saved beside it."""

    arrays: dict[str, AnyArray]
    examples: float | None = None


class _Container(NamedTuple):
    """A list or a dictionary in the file: the keys that lead to it, and its own arrays and numbers."""

    keys: tuple[str, ...]
    arrays: dict[str, Any]
    numbers: list[float]


def checkpoint_in(path: Path, contents: object, key: str | None) -> Checkpoint:
    """Return the one state in a file's contents, or the one that `key` names.

    Raises:
        InvalidInputError: There is none, or there are several and their names do not say which is the model.
    """
    containers = list(_containers(contents if isinstance(contents, Mapping | list | tuple) else [contents], (), set()))
    states = {".".join(found.keys): found for found in containers if any(map(np.ndim, found.arrays.values()))}
    if not states:
        raise InvalidInputError(f"{path} holds no arrays, so it is not a checkpoint")
    keyed = [name for name, found in states.items() if key == name or key in found.keys]
    usual = [name for name, found in states.items() if name and all(map(_MODEL.fullmatch, found.keys))]
    chosen = keyed or (list(states) if len(states) == 1 else usual)
    arrays = states[chosen[0]].arrays if len(chosen) == 1 else {}
    if key is None and not chosen:
        arrays = _joined(states)
    if key is not None and not keyed:
        selected = {name: values for name, values in arrays.items() if f"{name}.".startswith(f"{key}.")}
        arrays = selected or (arrays if len(states) == 1 else {})
    if not arrays:
        raise InvalidInputError(f"{path} holds states under {', '.join(map(repr, states))}; choose one with --key")
    counts = {number for found in containers for number in found.numbers}
    return Checkpoint(checked_arrays(path, arrays), counts.pop() if len(counts) == 1 else None)


def _joined(states: Mapping[str, _Container]) -> dict[str, Any]:
    """Return the parts of one model, such as an encoder and a head, as one state. Versions of it are no parts."""
    shapes = [{(name, tuple(values.shape)) for name, values in part.arrays.items()} for part in states.values()]
    has_versions = len(shapes) > _MAX_PARTS or any(first <= second for first, second in permutations(shapes, 2))
    if has_versions or "" in states or any("arr_0" in part.arrays for part in states.values()):
        return {}
    return {f"{prefix}.{name}": values for prefix, part in states.items() for name, values in part.arrays.items()}


def _containers(node: Any, keys: tuple[str, ...], seen: set[int]) -> Iterator[_Container]:
    seen.add(id(node))  # A pickle can hold one list any number of times, even inside itself.
    is_named = isinstance(node, Mapping)
    arrays, numbers = dict[str, Any](), list[float]()
    for label, entry in node.items() if is_named else enumerate(node):
        name = str(label)
        value: Any = entry.values if isinstance(entry, PickledArray) else entry
        is_array = isinstance(value, torch.Tensor | np.ndarray)
        if is_array and not value.ndim and (_COUNT.fullmatch(name) or _FACT.fullmatch(name)):
            value, is_array = value.tolist(), False
        if is_array:
            arrays[name if is_named else f"arr_{len(arrays)}"] = value
        elif type(value) in (int, float) and 0 <= value < 2**63:
            numbers += [value] * bool(_COUNT.fullmatch(name) if is_named else not keys)
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen and len(keys) < _MAX_DEPTH:
            yield from () if _TRAINING_STATE.search(name) else _containers(value, (*keys, name), seen)
    whole: list[float] = [number for number in numbers if isinstance(number, int)]  # A fraction may be a loss.
    yield _Container(keys, arrays, whole or numbers)
