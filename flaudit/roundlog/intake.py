"""Taking a model's tensors as a framework or a checkpoint has them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Literal

import numpy as np

from flaudit.errors import InvalidInputError
from flaudit.roundlog.arrays import FLOAT_TYPES, ROUNDING, AnyArray, as_float32
from flaudit.roundlog.layout import Layout, State, common_type
from flaudit.roundlog.schema import Tensor
from flaudit.roundlog.tensor_names import match_tensors

_AVERAGING_DRIFT = 1e-4  # Averaging equal values rounds them a little in every round.
Payload = Literal["weights", "delta", "negative-delta"]


def under_own_names(
    found: Mapping[str, AnyArray], tensors: Sequence[Tensor], *, may_have_more: bool = False
) -> dict[str, AnyArray]:
    """Return the arrays by the names of the model's untied tensors, with counters as the model has them.

    Raises:
        InvalidInputError: A name or a shape is not the model's.
    """
    shapes, given = {name: values.shape for name, values in found.items()}, dict[str, AnyArray]()
    for name, held in match_tensors(shapes, tensors, may_have_more=may_have_more).items():
        flat = found[name].ravel()
        for tensor, start in zip(held, accumulate((tensor.size for tensor in held), initial=0), strict=False):
            given[tensor.name] = _as_own(flat[start : start + tensor.size], tensor)
    # Of tied copies the last one counts, as in load_state_dict: a client may have changed only that.
    return {tensor.tied_to or tensor.name: given[tensor.name] for tensor in tensors if tensor.name in given}


@np.errstate(over="ignore", invalid="ignore")
def delta_of(values: AnyArray, payload: Payload, start: AnyArray, *, in_place: bool = False) -> AnyArray:
    """Return new minus old, from a client's vector and the one that it started from.

    `in_place` lets it overwrite the vector, since fresh memory costs more than the subtraction.
    """
    if payload != "weights":
        return values if payload == "delta" else -values
    exact = np.float64 if values.dtype == np.float64 else np.float32
    new = np.asarray(values, exact)
    delta: AnyArray = np.subtract(new, np.asarray(start, exact), out=new if in_place else None)
    return delta


class Intake:
    """Turns states, which are under the model's own names but may leave tensors out, into one log's vectors."""

    def __init__(self, layout: Layout, frozen: Mapping[str, AnyArray]) -> None:
        self.layout, self._frozen = layout, frozen
        self._no_counts = np.zeros(layout.counter_count, np.int64)

    def model(self, named: Mapping[str, AnyArray], before: State | None = None) -> State:
        """Return a global model. Tensors that it leaves out are as in the model `before`, if that is given.

        Raises:
            InvalidInputError: It is not this model, or its frozen part has changed, where a backdoor could hide.
        """
        self.check_frozen(named)
        if before is None and (omitted := self.omitted(named)):
            raise InvalidInputError(f"tensor {omitted[0]!r} is missing")
        return self.layout.pack(named, before or State(np.empty(0), self._no_counts))

    def update(self, named: Mapping[str, AnyArray], payload: Payload, before: State | None) -> AnyArray:
        """Return a client's change to the model `before`, which only weights need. What it left out is unchanged."""
        dtype = common_type(values for values in named.values() if values.dtype.kind not in "biu")
        start = before.values if before and payload == "weights" else np.broadcast_to(dtype.type(0), self.layout.size)
        return delta_of(self.layout.pack(named, State(start, self._no_counts)).values, payload, start, in_place=True)

    def omitted(self, named: Mapping[str, AnyArray]) -> list[str]:
        """Return the parameters and buffers that a state leaves out."""
        return [tensor.name for tensor in self.layout.moving if tensor.name not in named and tensor.role != "counter"]

    def holds_frozen(self, named: Mapping[str, AnyArray]) -> bool:
        """Return whether a state holds a frozen tensor of a type that can be trained."""
        return any(name in named and values.dtype.name in FLOAT_TYPES for name, values in self._frozen.items())

    def check_frozen(self, named: Mapping[str, AnyArray]) -> None:
        """Refuse tensors that differ from the stored frozen ones of the same names."""
        for name in filter(named.__contains__, self._frozen):
            drift = max(_AVERAGING_DRIFT, 4 * self.layout.precision, ROUNDING.get(named[name].dtype.name, 0))
            now, first = as_float32(named[name]), as_float32(self._frozen[name])
            if not (np.array_equal(now, first) or np.allclose(now, first, drift, drift * 1e-4, equal_nan=True)):
                raise InvalidInputError(f"tensor {name!r} has changed, but the model declares it frozen")


def _as_own(flat: AnyArray, tensor: Tensor) -> AnyArray:
    """Undo what servers do to a tensor: they widen it, and they average a count or empty it."""
    values = flat.reshape(tensor.shape) if flat.size == tensor.size else np.zeros(tensor.shape, np.int64)
    if tensor.dtype not in FLOAT_TYPES and values.dtype.kind not in "biu":
        return np.asarray(np.rint(np.nan_to_num(values.astype(np.float64)).clip(-(2**62), 2**62)), np.int64)
    return as_float32(values) if values.dtype == np.float64 and tensor.dtype != "float64" else values
