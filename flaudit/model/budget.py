"""Keeping one run of a graph within the limits of the specification."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

import torch

from flaudit.errors import RuleError
from flaudit.model.costs import cost_of, is_elementwise

MAX_GRAPH_VALUES: Final = 2**30
MAX_GRAPH_PRODUCTS: Final = 2**38
MAX_AXES: Final = 32
_TYPES: dict[str, type] = {"ScalarType": torch.dtype, "str": str, "int": int, "SymInt": int}


class UnfitCallError(Exception):
    """A call's arguments do not fit its operator or each other, or would hide its cost."""


class Budget:
    """What is left for one run on a batch. Each call is charged before it is made.

    Attributes:
        values: How many values the run has taken so far.
        products: Likewise, its multiply-adds.
        follows_shapes: Whether the same holds for every batch of this shape, whatever its values and the weights.
    """

    def __init__(self, batch_size: int) -> None:
        self.values = self.products = 0
        self.follows_shapes = True
        self._inputs = max(1, batch_size)

    def charge(self, node: str, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Count a call of an ATen operator.

        Raises:
            RuleError: It would take the run past a limit.
            UnfitCallError: Its cost cannot be told from its arguments.
        """
        name, arguments = operator._schema.name.removeprefix("aten::"), _by_name(operator._schema, args, kwargs)
        try:
            cost = cost_of(name, arguments)
        except (ValueError, IndexError, ArithmeticError) as error:  # Of axes and sizes; the types are sound.
            raise UnfitCallError(error) from error
        self.values += cost.values
        self.products += cost.products
        for taken, limit, unit in (
            (self.values + cost.scratch, MAX_GRAPH_VALUES, "values"),
            (self.products, MAX_GRAPH_PRODUCTS, "multiply-adds"),
        ):
            if taken > limit * self._inputs:
                raise RuleError("RL-019", f"graph node {node!r} passes the limit of {limit:,} {unit} for each input")
        if name == "index" and any(index is not None and index.element_size() == 1 for index in arguments["indices"]):
            self.follows_shapes = False  # A mask picks as many values as it has marks.
        if arguments.get("rounding_mode") == "trunc":  # The least integer over -1 would stop the process.
            self.follows_shapes = False
            if (torch.as_tensor(arguments["other"]).int() == -1).any():
                raise UnfitCallError("it may not divide by -1")


def _by_name(schema: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = dict(zip((declared.name for declared in schema.arguments), args, strict=False)) | dict(kwargs)
    arguments, takes_numbers = {}, is_elementwise(schema.name.removeprefix("aten::"))
    for declared in schema.arguments:
        name, kind = declared.name, str(declared.real_type)
        value = arguments[name] = given.get(name, declared.default_value)
        if name in ("device", "layout", "memory_format", "pin_memory"):
            is_allowed = not value
        else:
            is_long = isinstance(value, list | tuple) and len(value) > 2 * MAX_AXES
            is_allowed = _is_of(kind, value) or (takes_numbers and kind == "Tensor" and _is_of("number", value))
            is_allowed &= not is_long or "Tensor" in kind or name == "split_sizes"
        if not is_allowed:
            raise UnfitCallError(f"its argument {name!r} is not allowed")
    return arguments


def _is_of(kind: str, value: Any) -> bool:
    """Return whether a value has a type of a signature. Torch would take a tensor for a size, a number for a type."""
    outer, _, inner = kind.removesuffix("]").partition("[")
    if outer == "Optional":
        return value is None or _is_of(inner, value)
    if outer == "List":
        return isinstance(value, list | tuple) and all(_is_of(inner, item) for item in value)
    if kind == "Tensor":
        return isinstance(value, torch.Tensor) and value.ndim <= MAX_AXES
    return isinstance(value, _TYPES.get(kind, (int, float)))
