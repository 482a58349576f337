"""How a model's named tensors map to the flat vectors that the log stores."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flaudit.errors import InvalidInputError, RuleError
from flaudit.roundlog.arrays import FLOAT_TYPES, ROUNDING, AnyArray, numpy_type
from flaudit.roundlog.schema import MAX_VALUES, Tensor


class State(NamedTuple):
    """One global model: parameters then buffers in one vector, and counters in another."""

    values: AnyArray
    counters: AnyArray


def common_type(arrays: Iterable[AnyArray]) -> np.dtype[Any]:
    """Return a floating-point type that holds all of their values exactly."""
    types = {dtype.name for dtype in {values.dtype for values in arrays}}
    is_uniform = len(types) == 1 and types <= set(FLOAT_TYPES)
    return numpy_type(types.pop() if is_uniform else "float64" if "float64" in types else "float32")


class Layout:
    """A checked tensor manifest, with each tensor's place in the vectors.

    Attributes:
        tensors: The manifest.
        parameter_count: How many values at the start of a vector are trained parameters.
        size: The length of a model's or an update's vector.
        counter_count: The length of a model's vector of counters.
        spans: For each tensor that is neither tied nor frozen, its slice of its vector.
        moving: Those tensors.
        precision: The relative rounding error of the coarsest parameter type.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        _check_manifest(tensors)
        self.tensors = tuple(tensors)
        self.spans: dict[str, slice] = {}
        self.parameter_count = self._place("parameter", 0)
        self.size = self._place("buffer", self.parameter_count)
        self.counter_count = self._place("counter", 0)
        if self.parameter_count == 0:
            raise RuleError("RL-007", "the model has no parameters")
        self.moving = [tensor for tensor in tensors if tensor.name in self.spans]
        self.precision = max(ROUNDING[tensor.dtype] for tensor in tensors if tensor.role == "parameter")
        self._shapes = {tensor.name: tensor.shape for tensor in tensors}

    def pack(self, named: Mapping[str, AnyArray], rest: State | None = None) -> State:
        """Flatten a model, in a type that holds all of its values exactly. What it leaves out is taken from `rest`.

        Raises:
            InvalidInputError: The names or shapes differ from the manifest's.
        """
        for name, values in named.items():
            if name not in self._shapes:
                raise InvalidInputError(f"tensor {name!r} is not part of the model")
            if values.shape != (shape := self._shapes[name]):
                raise InvalidInputError(f"tensor {name!r} has shape {list(values.shape)}, not {list(shape)}")
        flat = {name: values.reshape(-1) for name, values in named.items()}
        for tensor in self.moving:
            if tensor.name not in flat:
                if rest is None:
                    raise InvalidInputError(f"tensor {tensor.name!r} is missing")
                flat[tensor.name] = self._view(rest, tensor)
        dtype = common_type(flat[tensor.name] for tensor in self.moving if tensor.role != "counter")
        state = State(np.empty(self.size, dtype), np.empty(self.counter_count, np.int64))
        for tensor in self.moving:
            self._view(state, tensor)[:] = flat[tensor.name]
        return state

    def unpack(self, state: State, frozen: Mapping[str, AnyArray]) -> dict[str, AnyArray]:
        """Return a model with its own names, order, shapes and types; tied names share one array."""
        named: dict[str, AnyArray] = {}
        for tensor in self.tensors:
            if tensor.tied_to is not None:
                named[tensor.name] = named[tensor.tied_to]
                continue
            flat = frozen[tensor.name] if tensor.role == "frozen" else self._view(state, tensor)
            named[tensor.name] = np.array(flat, numpy_type(tensor.dtype)).reshape(tensor.shape)
        return named

    def _place(self, role: str, start: int) -> int:
        for tensor in self.tensors:
            if tensor.role == role and tensor.tied_to is None:
                self.spans[tensor.name] = slice(start, start + tensor.size)
                start += tensor.size
        return start

    def _view(self, state: State, tensor: Tensor) -> AnyArray:
        return (state.counters if tensor.role == "counter" else state.values)[self.spans[tensor.name]]


def _check_manifest(tensors: Sequence[Tensor]) -> None:
    if sum(tensor.size for tensor in tensors) > MAX_VALUES:
        raise RuleError("RL-006", f"the model declares more than {MAX_VALUES} values")
    earlier: dict[str, Tensor] = {}
    for tensor in tensors:
        if problem := _problem(tensor, earlier):
            raise RuleError("RL-007", f"tensor {tensor.name!r} {problem}")
        earlier[tensor.name] = tensor


def _problem(tensor: Tensor, earlier: Mapping[str, Tensor]) -> str | None:
    if tensor.name in earlier:
        return "is listed twice"
    if tensor.role != "frozen" and (tensor.dtype in FLOAT_TYPES) == (tensor.role == "counter"):
        return f"is a {tensor.role}, which cannot have type {tensor.dtype}"
    if tensor.tied_to is not None:
        owner = earlier.get(tensor.tied_to)
        if owner is None or owner.tied_to is not None:
            return "must be tied to an earlier tensor that is not itself tied"
        if (owner.shape, owner.dtype, owner.role) != (tensor.shape, tensor.dtype, tensor.role):
            return f"differs in shape, type or role from {owner.name!r}, to which it is tied"
    if (tensor.value is not None) != (tensor.role == "frozen" and tensor.tied_to is None):
        return "must have a value if, and only if, it is frozen and not tied"
    if tensor.value and (tensor.value.shape, tensor.value.dtype) != (tensor.shape, tensor.dtype):
        return "differs in shape or type from its value"
    return None
