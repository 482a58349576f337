"""Computing in float32 with a base that stays in 16 bits, where it is mapped.

An update often moves the outputs by less than 16 bits can show, and a float32 copy would be twice the base's size.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

_BLOCK = 2**22  # Values that are widened at once.
_own_thread = threading.local()
_DESCRIBING = ("__get__", "__len__", "dim", "is_floating_point", "numel", "size")


def widened(tensor: torch.Tensor, *, is_lazy: bool = True) -> torch.Tensor:
    """Return a frozen tensor whose real numbers act as float32. If it is lazy, a matrix in fewer bits is not copied."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.as_subclass(_Narrow) if is_lazy and tensor.element_size() < 4 and tensor.ndim > 1 else tensor.float()


class _Narrow(torch.Tensor):
    dtype = torch.float32  # Models round their activations to their weights' type.

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in _DESCRIBING:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        match args:
            case (ids, _Narrow() as table, *rest) if func is functional.embedding:
                return func(ids, table.as_subclass(torch.Tensor), *rest, **kwargs).float()
            case (inputs, _Narrow() as matrix, bias) if func is functional.linear:
                product = _product(inputs, matrix.as_subclass(torch.Tensor).T)
            case (bias, inputs, _Narrow() as matrix) if func is torch.addmm and not kwargs:
                product = _product(inputs, matrix.as_subclass(torch.Tensor))
            case _:
                return func(*_wide(args), **{name: _wide(value) for name, value in (kwargs or {}).items()})
        return product if bias is None else product + bias


class _Product(torch.autograd.Function):
    """Autograd's own product would keep each widened matrix for the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(matrix)
        return torch.cat([inputs @ _in_scratch(block) for block in matrix.split(1 + _BLOCK // len(matrix), 1)], -1)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return _product(gradient, context.saved_tensors[0].T), None


_product: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = _Product.apply


def _in_scratch(block: torch.Tensor) -> torch.Tensor:
    """Widen a block into this thread's one buffer. Fresh ones would leave holes among the kept activations."""
    if block.stride(1) > block.stride(0):
        return _in_scratch(block.T).T
    scratch = vars(_own_thread).setdefault(str(block.device), torch.empty(0, device=block.device))
    wide: torch.Tensor = scratch.resize_(block.shape).copy_(block)
    return wide


def _wide(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_wide, value))
    return value.as_subclass(torch.Tensor).float() if isinstance(value, _Narrow) else value
