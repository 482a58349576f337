import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from flaudit.model.linear import speed_up_linear_layers


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("is_coarse", [False, True])
def test_wide_layers_keep_their_outputs_and_gradients(is_frozen, is_coarse):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(256, 640, bias=False), Conv1D(320, 640), nn.Linear(320, 2))
    plain[:2].requires_grad_(not is_frozen)
    fast, results = copy.deepcopy(plain), []
    speed_up_linear_layers(fast)
    assert ["forward" in vars(layer) for layer in fast] == [torch.backends.mkldnn.is_available()] * 2 + [False]
    inputs = torch.randn(5, 3, 256).transpose(0, 1).requires_grad_()
    for module in (plain, fast):
        with torch.autocast("cpu", enabled=is_coarse):
            outputs = module(inputs)
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        results.append([outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, *trained])])
    torch.testing.assert_close(*results, rtol=0, atol=0.02 if is_coarse else 1e-5)


def test_wide_layer_takes_a_single_vector():
    layer, vector = nn.Linear(512, 512), torch.ones(512)
    expected = layer(vector)
    speed_up_linear_layers(layer)
    torch.testing.assert_close(layer(vector), expected)
