import pytest
import torch

from flaudit.model import convolution
from flaudit.model.convolution import conv2d

aten = torch.ops.aten.conv2d.default
pytestmark = pytest.mark.skipif(not convolution._HAS_PRODUCT, reason="needs oneDNN on x86")


@pytest.fixture
def products(monkeypatch):
    calls, times = [], convolution._times
    monkeypatch.setattr(convolution, "_times", lambda *sides: calls.append(1) or times(*sides))
    return calls


def operands(count, height, width, kernel=(3, 3)):
    generator = torch.Generator().manual_seed(0)
    shapes = (count, 192, height, width), (256, 192, *kernel), (256,)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(
    ("shape", "rest"),
    [
        ((2, 4, 4), ([1, 1], [1, 1])),
        ((1, 7, 5), ([2, 1], [0, 2])),
        ((3, 5, 6), ([2, 2],)),
        ((1, 3, 3), ()),
        ((2, 2, 9, (1, 3)), ([1, 3], [0, 1])),
    ],
    ids=str,
)
@pytest.mark.parametrize("has_bias", [False, True])
def test_values_and_gradients_are_torchs(shape, rest, has_bias, products):
    inputs, weight, bias = operands(*shape)
    found, expected = (one(inputs, weight, bias if has_bias else None, *rest) for one in (conv2d, aten))
    assert products
    assert found.is_contiguous()
    passed, leaves = torch.randn_like(expected), [inputs, weight, bias][: 2 + has_bias]
    ours, theirs = ((one, *torch.autograd.grad(one, leaves, passed)) for one in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)


def test_other_calls_are_left_to_torch(products):
    inputs, weight, bias = operands(1, 5, 5)
    for arguments, named in [
        ((inputs, weight, bias, [1, 1], [2, 2], [2, 2]), {}),
        ((inputs.repeat(1, 2, 1, 1), weight, bias, [1, 1], [1, 1], [1, 1], 2), {}),
        ((inputs, weight, bias, [2]), {}),
        ((inputs, weight, bias), {"stride": [2, 2]}),
        ((inputs[0], weight, bias), {}),
        ((inputs.repeat(9, 1, 1, 1), weight, bias), {}),
    ]:
        assert torch.equal(conv2d(*arguments, **named), aten(*arguments, **named))
    assert not products


def test_what_torch_refuses_is_refused():
    inputs, weight, bias = operands(1, 4, 4)
    for arguments in [
        (inputs[:, :5].contiguous(), weight, bias),
        (inputs, weight, bias[:1]),
        (inputs, weight, bias, [0, 1]),
        (inputs, weight, bias, [1, 1], [-2, -2]),
        (inputs[..., :1, :1].contiguous(), weight, bias),
        (inputs.double(), weight, bias),
    ]:
        with pytest.raises(RuntimeError):
            conv2d(*arguments)
