import pytest
import torch

from flaudit.model import shortcuts
from flaudit.report.gradcam import _LastConvolution

aten = torch.ops.aten.conv2d.default
conv2d, linear, max_pool2d = (
    shortcuts.shortened(f"aten.{name}.default", getattr(torch.ops.aten, name).default)
    for name in ("conv2d", "linear", "max_pool2d")
)


@pytest.fixture
def products(monkeypatch):
    if not shortcuts._HAS_PRODUCT:
        pytest.skip("needs oneDNN on x86")
    calls, times = [], shortcuts._times
    monkeypatch.setattr(shortcuts, "_times", lambda *sides: calls.append(1) or times(*sides))
    return calls


def operands(count, height, width, kernel=(3, 3)):
    generator = torch.Generator().manual_seed(0)
    shapes = (count, 192, height, width), (256, 192, *kernel), (256,)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def assert_alike(found, expected, leaves):
    assert found.is_contiguous()
    passed = torch.randn_like(expected)
    ours, theirs = ((one, *torch.autograd.grad(one, leaves, passed)) for one in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4, equal_nan=True)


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
    assert_alike(found, expected, [inputs, weight, bias][: 2 + has_bias])


@pytest.mark.parametrize("shape", [(512,), (1, 512), (2, 5, 512)], ids=str)
def test_linear_is_torchs(shape, products):
    torch.manual_seed(0)
    leaves = [torch.randn(one).requires_grad_() for one in (shape, (300, 512), 300)]
    assert_alike(linear(*leaves), torch.ops.aten.linear(*leaves), leaves)
    assert_alike(linear(*leaves[:2]), torch.ops.aten.linear(*leaves[:2]), leaves[:2])
    assert products
    with pytest.raises(RuntimeError):
        linear(torch.zeros(2, 256), *leaves[1:])


def test_pooling_is_torchs_with_ties_and_missing_values():
    inputs = torch.randint(3, (2, 19, 7, 8), generator=torch.Generator().manual_seed(0)).float()
    inputs[0, :, 2, 2] = torch.nan
    for rest in [([2, 2],), ([3, 3], [2, 2], [1, 1], [1, 1], True)]:
        assert_alike(max_pool2d(inputs.requires_grad_(), *rest), torch.ops.aten.max_pool2d(inputs, *rest), [inputs])


def test_other_calls_are_left_to_torch(products):
    inputs, weight, bias = operands(1, 5, 5)
    for arguments, named in [
        ((inputs, weight, bias, [1, 1], [2, 2], [2, 2]), {}),
        ((inputs.repeat(1, 2, 1, 1), weight, bias, [1, 1], [1, 1], [1, 1], 2), {}),
        ((inputs, weight, bias, [2]), {}),
        ((inputs, weight, bias, [1, 1], [False, False]), {}),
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


def test_grad_cam_still_finds_the_last_convolution(products):
    inputs, weight, bias = operands(1, 4, 4)
    with _LastConvolution() as last:
        outputs = conv2d(inputs, weight, bias)
    assert products
    assert torch.equal(last.output, outputs)
