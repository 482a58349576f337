"""Wide linear layers in oneDNN. Torch gives float32 products to MKL, which takes twice as long on AMD's CPUs."""

from functools import partial
from typing import Any

import torch
from torch import nn

_WORTH_THE_COPIES = 2**17  # Weights. The input and the output are each copied once.


def speed_up_linear_layers(module: nn.Module) -> None:
    """Change how the module's wide layers on the CPU multiply. Results change only by rounding."""
    for layer in module.modules() if torch.backends.mkldnn.is_available() else ():
        is_transposed = type(layer).__name__ == "Conv1D"  # GPT-2's linear layer.
        weight = getattr(layer, "weight", None) if is_transposed or type(layer) is nn.Linear else None
        if weight is not None and weight.is_cpu and weight.numel() >= _WORTH_THE_COPIES:
            if is_transposed and weight.is_contiguous():  # Or oneDNN would copy it for each product.
                weight.data = weight.data.T.contiguous().T
            layer.forward = partial(_product, layer, is_transposed)


def _product(layer: Any, is_transposed: bool, inputs: torch.Tensor) -> torch.Tensor:
    if torch.is_autocast_enabled("cpu") or inputs.ndim < 2:  # Sixteen bits go to oneDNN anyway; it takes no vector.
        outputs: torch.Tensor = type(layer).forward(layer, inputs)
        return outputs
    weight = layer.weight.T if is_transposed else layer.weight
    return nn.functional.linear(inputs.to_mkldnn(), weight, layer.bias).to_dense()
