"""Taking a model's tensors as a framework or a checkpoint has them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from flaudit.errors import InvalidInputError
from flaudit.roundlog.arrays import FLOAT_TYPES, AnyArray
from flaudit.roundlog.layout import Layout, State
from flaudit.roundlog.schema import Tensor
from flaudit.roundlog.tensor_names import match_tensors

_AVERAGING_DRIFT = 1e-4  # Averaging equal values rounds them a little in every round.
_HALF_ROUNDING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


def under_own_names(
    found: Mapping[str, AnyArray], tensors: Sequence[Tensor], *, may_have_more: bool = False
) -> dict[str, AnyArray]:
    """Return the arrays by the names of the model's untied tensors, with counters as the model has them.

    Raises:
        InvalidInputError: A name or a shape is not the model's.
    """
    shapes, given = {name: values.shape for name, values in found.items()}, dict[str, AnyArray]()
    for name, held in match_tensors(shapes, tensors, may_have_more=may_have_more).items():
        pieces = np.split(found[name].ravel(), [*accumulate(tensor.size for tensor in held[:-1])])
        given |= {tensor.name: _as_own(piece, tensor) for tensor, piece in zip(held, pieces, strict=True)}
    # Of tied copies the last one counts, as in load_state_dict: a client may have changed only that.
    return {tensor.tied_to or tensor.name: given[tensor.name] for tensor in tensors if tensor.name in given}


class Intake:
    """Turns foreign states into one log's vectors."""

    def __init__(self, layout: Layout, frozen: Mapping[str, AnyArray]) -> None:
        self.layout = layout
        self._frozen = frozen

    def model(self, found: Mapping[str, AnyArray], before: State | None = None) -> State:
        """Return a global model. Tensors that it leaves out are as in the model `before`, if that is given.

        Raises:
            InvalidInputError: It is not this model, or its frozen part has changed, where a backdoor could hide.
        """
        named = under_own_names(found, self.layout.tensors)
        self.check_frozen(named)
        return self._completed(named, *(before or (None, None)))

    def update(self, found: Mapping[str, AnyArray], unchanged: AnyArray | None = None) -> AnyArray:
        """Return the vector of what a client sent. Tensors that it left out come from `unchanged`, if given."""
        named = under_own_names(found, self.layout.tensors, may_have_more=True)
        return self._completed(named, unchanged, None).values

    def omitted(self, found: Mapping[str, AnyArray]) -> list[str]:
        """Return the parameters and buffers that a state leaves out."""
        named = under_own_names(found, self.layout.tensors, may_have_more=True)
        return [tensor.name for tensor in self._lacking(named) if tensor.role != "counter"]

    def holds_frozen(self, found: Mapping[str, AnyArray]) -> bool:
        """Return whether a state holds a frozen tensor of a type that can be trained."""
        trainable = {name for name, values in self._frozen.items() if values.dtype.name in FLOAT_TYPES}
        return not trainable.isdisjoint(under_own_names(found, self.layout.tensors))

    def check_frozen(self, named: Mapping[str, AnyArray]) -> None:
        """Refuse tensors that differ from the stored frozen ones of the same names."""
        for name in [name for name in self._frozen if name in named]:
            drift = max(_AVERAGING_DRIFT, 4 * self.layout.precision, _HALF_ROUNDING.get(named[name].dtype.name, 0))
            now, first = (np.asarray(state[name], np.float32) for state in (named, self._frozen))
            if not (np.array_equal(now, first) or np.allclose(now, first, drift, drift * 1e-4, equal_nan=True)):
                raise InvalidInputError(f"tensor {name!r} has changed, but the model declares it frozen")

    def _lacking(self, named: Mapping[str, AnyArray]) -> list[Tensor]:
        spans = self.layout.spans
        return [tensor for tensor in self.layout.tensors if tensor.name in spans and tensor.name not in named]

    def _completed(self, named: dict[str, AnyArray], values: AnyArray | None, counters: AnyArray | None) -> State:
        counters = np.zeros(self.layout.counter_count, np.int64) if counters is None else counters
        for tensor in self._lacking(named):
            if (vector := counters if tensor.role == "counter" else values) is not None:
                named[tensor.name] = vector[self.layout.spans[tensor.name]].reshape(tensor.shape)
        return self.layout.pack(named)


def _as_own(flat: AnyArray, tensor: Tensor) -> AnyArray:
    """Undo what servers do to a tensor: they widen it, and they average a count or empty it."""
    values = flat.reshape(tensor.shape) if flat.size == tensor.size else np.zeros(tensor.shape, np.int64)
    if tensor.dtype not in FLOAT_TYPES and values.dtype.kind not in "biu":
        return np.asarray(np.rint(np.nan_to_num(values.astype(np.float64)).clip(-(2**62), 2**62)), np.int64)
    with np.errstate(over="ignore"):
        return values.astype(np.float32) if values.dtype.name == "float64" != tensor.dtype else values
