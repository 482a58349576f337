"""A convolution of few pixels with many filters, as in a large model's last layers on a trapped sample.

Torch first copies the filters into a layout of its own, which there takes longer than the arithmetic.
A matrix product reads them where they lie.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import unfold

_MIN_WEIGHTS = 2**17
_FILTERS_A_PIXEL = 4
_HAS_PRODUCT = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def conv2d(*args: Any, **kwargs: Any) -> Tensor:
    """Return what `aten.conv2d` does, up to rounding. That also gets every call that is at all unusual."""
    match args:
        case (Tensor() as inputs, Tensor() as weight, Tensor() | None as bias, *rest) if not kwargs:
            stride, padding = [*rest, *[[1, 1], [0, 0]][len(rest) :]][:2]
            if len(rest) <= 2 and (size := _small_output(inputs, weight, bias, stride, padding)):
                patches = unfold(inputs, weight.shape[2:], 1, tuple(padding), tuple(stride)).transpose(0, 1)
                sums: Tensor = _Product.apply(weight.flatten(1), patches.flatten(1))  # type: ignore[no-untyped-call]
                sums = sums if bias is None else sums + bias[:, None]
                return sums.view(len(weight), len(inputs), *size).transpose(0, 1).contiguous()
    outputs: Tensor = torch.ops.aten.conv2d.default(*args, **kwargs)
    return outputs


def _small_output(inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> list[int] | None:
    """Return the output's height and width, if the product is faster."""
    if not (weight.numel() >= _MIN_WEIGHTS and _HAS_PRODUCT and inputs.ndim == weight.ndim == 4):
        return None
    tensors = [inputs, weight] if bias is None else [inputs, weight, bias]
    is_plain = all(one.is_cpu and one.dtype == torch.float32 for one in tensors) and inputs.is_contiguous()
    fits = inputs.shape[1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
    match stride, padding:
        case [int(), int()], [int(), int()] if is_plain and fits and min(stride) > 0:
            sides = zip(inputs.shape[2:], weight.shape[2:], stride, padding, strict=True)
            size = [(side + 2 * margin - kernel) // step + 1 for side, kernel, step, margin in sides]
            pixels = len(inputs) * math.prod(size)
            return size if min(*size, pixels) > 0 and _FILTERS_A_PIXEL * pixels <= len(weight) else None
    return None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(kept: Any, filters: Tensor, patches: Tensor) -> Tensor:
        kept.save_for_backward(filters, patches)
        return _times(filters, patches)

    @staticmethod
    def backward(kept: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (filters, patches), (for_filters, for_patches) = kept.saved_tensors, kept.needs_input_grad
        to_filters = _times(gradient, patches.T) if for_filters else None
        return to_filters, _times(gradient.T, filters).T if for_patches else None


def _times(left: Tensor, right: Tensor) -> Tensor:
    """OneDNN's product. That of `@` copies both sides, and uses only half of an AMD processor's width."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product
