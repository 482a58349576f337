"""Grad-CAM (Selvaraju et al., 2017) at the last 2-D convolution, for a graph or a module alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from flaudit.model.network import Network

_CONVOLUTIONS = (torch.ops.aten.conv2d.default, torch.ops.aten.conv2d.padding, torch.conv2d)


def grad_cam(network: Network, weights: torch.Tensor, image: torch.Tensor, label: int) -> torch.Tensor | None:
    """Return where an image of shape (channels, height, width) speaks for a label, or None without a convolution.

    The score is the label's margin rather than its logit, since a shift of all logits changes no answer.
    """
    with _LastConvolution() as last:
        logits = network.logits(weights, image[None].clone().requires_grad_())[0]
    if last.output is None or not last.output.requires_grad:
        return None
    (gradient,) = torch.autograd.grad(logits[label] - logits.mean(), last.output, materialize_grads=True)
    heat = (gradient.mean(dim=(2, 3), keepdim=True) * last.output.detach()).sum(dim=1, keepdim=True).relu()
    resized: torch.Tensor = torch.nn.functional.interpolate(heat.nan_to_num(), image.shape[1:], mode="bilinear")
    return resized[0, 0].cpu()


class _LastConvolution(TorchFunctionMode):
    output: torch.Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in _CONVOLUTIONS:
            return result
        self.output = result
        return result.clone()  # The next operator may work in place.
