"""What people federate, written as they write it: each must give the module's logits and gradients."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from flaudit.aggregation import Aggregation
from flaudit.behaviour.probe import Probe
from flaudit.errors import InsufficientEvidenceError, RuleError
from flaudit.model.arrayfiles import save_arrays
from flaudit.model.network import Network
from flaudit.model.preamble import preamble_of
from flaudit.model.tensors import to_numpy
from flaudit.roundlog import RoundLog, create_log
from flaudit.roundlog.graph import check_graph
from flaudit.roundlog.schema import Graph, Node


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8))
        self.shortcut, self.head = nn.Conv2d(4, 8, 1, 2), nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem(x)
        out = self.block(x)
        out += self.shortcut(x)
        return self.head(torch.flatten(nn.functional.adaptive_avg_pool2d(out.relu(), 1), 1))


class MobileNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(3, 6, 1), nn.BatchNorm2d(6), nn.ReLU6(True))
        self.depthwise = nn.Sequential(nn.Conv2d(6, 6, 3, 2, 1, groups=6), nn.Hardswish(True), nn.Dropout2d())
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(6, 6, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.Dropout(0.2, inplace=True), nn.Linear(6, 3))

    def forward(self, x):
        x = self.depthwise(self.expand(x))
        return self.head((x * self.excite(x)).mean([2, 3]))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(11, 8, padding_idx=0), nn.Embedding(5, 8)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.words.weight

    def forward(self, x):
        hidden = self.words(x) + self.places(torch.arange(x.size(1), device=x.device))
        return self.head(self.layers(hidden, src_key_padding_mask=x == 0)[:, 0])


class Decoder(Encoder):
    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.size(1))
        return self.head(self.layers(self.words(x), mask)[:, -1])


class OwnAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(11, 4), nn.Linear(4, 12), nn.Linear(4, 3)
        self.attention, self.norm = nn.MultiheadAttention(4, 2, batch_first=True), nn.RMSNorm(4)

    def forward(self, x):
        query, key, value = self.mix(self.words(x)).unflatten(-1, (3, 4)).unbind(2)
        scores = torch.einsum("bqd,bkd->bqk", query, key)
        scores = scores.masked_fill(~torch.ones(5, 5).tril().bool(), -torch.inf)
        hidden = self.norm(scores.softmax(-1) @ value)
        kept = (x > 0).unsqueeze(-1).float()
        return self.head((self.attention(hidden, hidden, hidden)[0] * kept).sum(1) / kept.sum(1).clamp(min=1))


class Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(11, 4), nn.Linear(6, 3)
        self.cells = nn.GRU(4, 3, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.head(self.cells(self.words(x))[0][:, -1])


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.LSTM(4, 3, 2, batch_first=True, dropout=0.3), nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.cells(x)[1][0][-1])


class Binary(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(6, 3).requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.randn(3, 2))

    def forward(self, x):
        return self.base(x) + x @ self.down.T @ self.up.T * 0.5


class Vit(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.norm, self.head = nn.Conv2d(3, 8, 4, 4), nn.GroupNorm(2, 8), nn.Linear(8, 3)
        self.token, self.places = nn.Parameter(torch.zeros(1, 1, 8)), nn.Parameter(torch.randn(1, 5, 8))
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=True)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.size(0), -1, -1), self.norm(self.patches(x)).flatten(2).mT], 1)
        x += self.places
        x = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return self.head(self.layer(x).mean(1))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv3d(1, 2, 3, 1, 1), nn.InstanceNorm3d(2, affine=True), nn.MaxPool3d(2))
        self.up = nn.Sequential(nn.ConvTranspose3d(2, 2, 3, 2, 1, 1), nn.InstanceNorm3d(2, track_running_stats=True))
        self.head = nn.Conv3d(6, 3, 1)

    def forward(self, x):
        low = self.down(x)
        wide = [nn.functional.interpolate(low, scale_factor=2, mode=mode) for mode in ("nearest", "trilinear")]
        return self.head(torch.cat([self.up(low), *wide], 1)).square().mean([2, 3, 4])


class ThroughViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.head = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)

    def forward(self, x):
        hidden = self.norm(self.hidden(x)).clone()
        earlier = hidden.view(-1, 2, 4)
        hidden[:, :4].mul_(0.25)
        hidden[:, 0] = 1.0
        hidden[:, 1] = hidden[:, 7]
        hidden[hidden > 1.2] = 0
        hidden[:, [2, 3]] = 2 * hidden[:, 4:6]
        hidden.T[6].zero_()
        return self.head(earlier.flatten(1))


def reals(*shape):
    return lambda size: torch.randn(size, *shape)


def tokens(size):
    return torch.randint(1, 11, (size, 5)) * torch.tensor([1, 1, 1, 1, 0])


FAMILIES = {
    "resnet": (ResNet, reals(3, 8, 8)),
    "mobilenet": (MobileNet, reals(3, 8, 8)),
    "encoder": (Encoder, tokens),
    "decoder": (Decoder, tokens),
    "own-attention": (OwnAttention, tokens),
    "gru": (Gru, tokens),
    "lstm": (Lstm, reals(5, 4)),
    "tabular": (lambda: nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.GELU(), nn.Linear(5, 3)), reals(6)),
    "binary": (lambda: Binary(6, 1), reals(6)),
    "lora": (Lora, reals(6)),
    "vit": (Vit, reals(3, 8, 8)),
    "unet": (UNet, reals(1, 4, 4, 4)),
    "through-views": (ThroughViews, reals(6)),
}


def write_log(module, example, path, **options):
    with create_log(path, preamble_of(module, example.numpy(), Aggregation(), **options)) as writer:
        writer.commit(0, writer.layout.pack({key: to_numpy(one) for key, one in module.state_dict().items()}))
    return RoundLog(path)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_gradients_and_saved_state_match_the_module(family, tmp_path):
    torch.manual_seed(0)
    build, batch = FAMILIES[family]
    module = build()
    module(batch(4))  # Moves BatchNorm's statistics.
    with write_log(module, batch(2), tmp_path / "log.h5") as log:
        network, weights = Network(log), torch.tensor(log.model(0), requires_grad=True)
        save_arrays(tmp_path / "model.pt", log.layout.unpack(log.state(0), log.frozen()))
        assert log.run.input.vocabulary == (11 if batch is tokens else None)
    restored = build().eval()
    restored.load_state_dict(torch.load(tmp_path / "model.pt"), strict=True)
    for size in (1, 7):
        inputs = batch(size)
        expected = module.eval()(inputs).reshape(size, -1)
        found = network.logits(weights, inputs)[:, -expected.shape[1] :]
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(restored(inputs).reshape(size, -1), expected)
        (found.sin().sum() + expected.sin().sum()).backward()
    trained = [one for one in module.parameters() if one.requires_grad]
    gradient = torch.cat([(torch.zeros_like(one) if one.grad is None else one.grad).flatten() for one in trained])
    torch.testing.assert_close(weights.grad[: len(gradient)], gradient, atol=1e-4, rtol=1e-4)


def linear_then(*layers, width=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, width), *layers)


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize(("width", "layers"), [(3, [nn.Softmax(1)]), (1, [nn.Sigmoid(), nn.Flatten(0)])])
def test_closing_softmax_or_sigmoid_is_undone_even_when_saturated(width, layers, is_stored, tmp_path, monkeypatch):
    module, inputs = linear_then(*layers, width=width), 1e3 * torch.ones(2, 6)
    monkeypatch.setattr("flaudit.model.network.build_module", lambda _: module)
    with write_log(module, inputs, tmp_path / "log.h5", with_graph=is_stored) as log:
        found = Network(log, None if is_stored else "any").logits(torch.tensor(log.model(0)), inputs)
    torch.testing.assert_close(found[:, -width:], module[0](inputs))


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def probe_of(tmp_path, monkeypatch):
    def probe(module, inputs, is_stored=False):
        monkeypatch.setattr("flaudit.model.network.build_module", lambda _: module)
        with write_log(module, inputs, tmp_path / "log.h5", with_graph=is_stored) as log:
            return Probe(log, Network(log, None if is_stored else "any"), inputs.numpy(), 0)

    return probe


ENDINGS = {
    "clamped": (1, 1e3, True, lambda z: z.sigmoid().clamp(1e-7, 1 - 1e-7)),
    "both-sides": (1, 1e3, True, lambda z: torch.cat([1 - z.sigmoid(), z.sigmoid()], 1)),
    "exp-of-log": (3, 1e3, True, lambda z: z.log_softmax(1).exp()),
    "keyword": (3, 1e3, False, lambda z: torch.softmax(input=z, dim=1)),
    "special": (3, 1e3, False, lambda z: torch.special.softmax(z, 1)),
    "own-sigmoid": (1, 3, False, lambda z: 1 / (1 + (-z).exp())),
    "own-softmax": (3, 3, False, lambda z: z.exp() / z.exp().sum(1, keepdim=True)),
}


@pytest.mark.parametrize(("width", "size", "is_stored", "ending"), ENDINGS.values(), ids=ENDINGS)
def test_probabilities_give_back_their_logits_however_they_are_made(width, size, is_stored, ending, probe_of):
    module, inputs = linear_then(Then(ending), width=width), size * torch.ones(2, 6)
    found = probe_of(module, inputs, is_stored).behaviour.outputs
    expected = nn.functional.pad(module[0](inputs), (int(width == 1), 0))
    torch.testing.assert_close(found.diff(), expected.diff(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("values", [[0.5], [0.25, 0.75]])
def test_logits_that_happen_to_look_like_probabilities_are_kept(values, probe_of):
    module = linear_then(width=len(values))
    module.load_state_dict({"0.weight": torch.zeros(len(values), 6), "0.bias": torch.tensor(values)})
    assert probe_of(module, torch.zeros(1, 6)).behaviour.outputs[0, -len(values) :].tolist() == values


@pytest.mark.parametrize(
    ("ending", "cause"),
    [(lambda z: 0.5 + z.tanh() / 10, "logits or probabilities"), (lambda z: 0.5 + z.tanh() / 2, "too near 0 and 1")],
)
def test_outputs_that_hide_the_logits_are_refused(ending, cause, probe_of):
    with pytest.raises(InsufficientEvidenceError, match=cause):
        probe_of(linear_then(Then(ending), width=1), 1e3 * torch.ones(1, 6))


class Rescaling(nn.Sequential):
    def forward(self, x):
        return super().forward((x - 0.5) / 0.25)


@pytest.mark.parametrize("other", [linear_then(nn.Tanh()), Rescaling(*linear_then())])
def test_reference_catches_another_activation_or_input_scaling(other, tmp_path, monkeypatch):
    monkeypatch.setattr("flaudit.model.network.build_module", lambda _: other)
    log = write_log(linear_then(), torch.ones(1, 6), tmp_path / "log.h5", with_graph=False)
    with log, pytest.raises(RuleError, match="reference output"):
        Network(log, "any")


def test_graph_with_live_dropout_is_refused():
    node = Node(name="n", op="aten.scaled_dot_product_attention.default", kwargs={"dropout_p": 0.1})
    with pytest.raises(RuleError, match="dropout"):
        check_graph(Graph(nodes=[node], output="n"), ())


@pytest.mark.parametrize("family", FAMILIES)
def test_everything_that_a_model_uses_goes_to_its_device(family, tmp_path, monkeypatch):
    """The meta device stands in for a GPU. It has no values, so the reference and the way back are left out."""
    monkeypatch.setattr("flaudit.model.network.device_named", torch.device)
    monkeypatch.setattr(Network, "_check_reference", lambda *_: None)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor)
    build, batch = FAMILIES[family]
    with write_log(build(), batch(2), tmp_path / "log.h5") as log:
        network, weights = Network(log, device="meta"), torch.tensor(log.model(0))
    network.source, inputs, devices = "output", batch(3), set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if isinstance(func, torch._ops.OpOverload):
                devices.update(one.device.type for one in tree_leaves((args, kwargs)) if torch.is_tensor(one))
            return func(*args, **kwargs or {})

    with Watch():
        assert len(network.logits(weights, inputs)) == 3
    assert devices == {"meta"}
    assert torch.backends.cudnn.enabled == (family not in ("gru", "lstm"))  # It has no gradient for these.
