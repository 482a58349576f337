"""Faster ways, on a CPU, to what three ATen operators give, up to rounding. Every unusual call is left to ATen.

A scan runs new weights on few inputs. Torch first copies the weights into a layout of its own, which then
takes longer than the arithmetic. oneDNN's matrix product reads them where they lie.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import unfold

_MIN_WEIGHTS = 2**17
_FILTERS_A_PIXEL = 4
_MIN_CHANNELS = 8  # Fewer do not fill a vector register.
_MAX_COPIED = 2**23  # Values, which no budget counts.
_HAS_PRODUCT = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def shortened(op: str, aten: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that does what the operator of this name does."""
    shortcuts: dict[str, Callable[..., Tensor | None]] = {
        "aten.conv2d.default": _conv2d,
        "aten.linear.default": _linear,
        "aten.max_pool2d.default": _max_pool2d,
    }
    if (shortcut := shortcuts.get(op)) is None:
        return aten

    @wraps(aten, assigned=(), updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        result = None if kwargs else shortcut(*args)
        return aten(*args, **kwargs) if result is None else result

    # A mode that watches operators, as Grad-CAM does, then sees one call, which unwraps to the operator.
    watchable: Callable[..., Any] = torch.overrides.wrap_torch_function(lambda *args, **_: args)(call)
    return watchable


def _conv2d(
    inputs: Any = None, weight: Any = None, bias: Any = None, stride: Any = (1, 1), padding: Any = (0, 0), *rest: Any
) -> Tensor | None:
    """For few pixels and many filters, as in a large model's last layers."""
    if not _suits_product(inputs, weight, bias) or rest or not (_is_pair(stride) and _is_pair(padding)):
        return None
    if not (inputs.ndim == weight.ndim == 4 and inputs.shape[1] == weight.shape[1] and min(stride) > 0):
        return None
    sides = zip(inputs.shape[2:], weight.shape[2:], stride, padding, strict=True)
    size = [(side + 2 * margin - kernel) // step + 1 for side, kernel, step, margin in sides]
    if min(size) < 1 or _FILTERS_A_PIXEL * len(inputs) * math.prod(size) > len(weight):
        return None
    patches = unfold(inputs, weight.shape[2:], 1, padding, stride).transpose(0, 1).flatten(1)
    sums = _affine(weight.flatten(1), patches, bias)
    return sums.view(len(weight), len(inputs), *size).transpose(0, 1).contiguous()


def _linear(inputs: Any = None, weight: Any = None, bias: Any = None, *rest: Any) -> Tensor | None:
    if not _suits_product(inputs, weight, bias) or rest or weight.ndim != 2 or inputs.shape[-1:] != weight.shape[1:]:
        return None
    sums = _affine(weight, inputs.view(-1, weight.shape[1]).T, bias)
    return sums.T.contiguous().view(*inputs.shape[:-1], len(weight))


def _max_pool2d(inputs: Any = None, *rest: Any) -> Tensor | None:
    """Torch vectorises it only with the channels last."""
    if not (
        _is_plain(inputs) and inputs.ndim == 4 and inputs.shape[1] >= _MIN_CHANNELS and inputs.numel() <= _MAX_COPIED
    ):
        return None
    pooled: Tensor = torch.ops.aten.max_pool2d.default(inputs.contiguous(memory_format=torch.channels_last), *rest)
    return pooled.contiguous()


def _suits_product(inputs: Any, weight: Any, bias: Any) -> bool:
    is_large = _HAS_PRODUCT and _is_plain(weight) and weight.numel() >= _MIN_WEIGHTS
    return is_large and _is_plain(inputs) and (bias is None or (_is_plain(bias) and bias.shape == weight.shape[:1]))


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and list(map(type, value)) == [int, int]


def _is_plain(value: Any) -> bool:
    is_float = isinstance(value, Tensor) and value.dtype == torch.float32
    return is_float and value.is_cpu and value.is_contiguous() and value.numel() > 0


def _affine(weight: Tensor, columns: Tensor, bias: Tensor | None) -> Tensor:
    sums: Tensor = _Product.apply(weight, columns)  # type: ignore[no-untyped-call]
    return sums if bias is None else sums + bias[:, None]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(kept: Any, weight: Tensor, columns: Tensor) -> Tensor:
        kept.save_for_backward(weight, columns)
        return _times(weight, columns)

    @staticmethod
    def backward(kept: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (weight, columns), (for_weight, for_columns) = kept.saved_tensors, kept.needs_input_grad
        to_weight = _times(gradient, columns.T) if for_weight else None
        return to_weight, _times(gradient.T, weight).T if for_columns else None


def _times(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product
