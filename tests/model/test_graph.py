import numpy as np
import pytest
import torch
from torch import nn

from flaudit.aggregation import Aggregation
from flaudit.errors import FlauditError, InsufficientEvidenceError, InvalidInputError, RuleError
from flaudit.model import interpreter
from flaudit.model.export import UnsupportedModelError, analysis_copy
from flaudit.model.interpreter import GraphFunction
from flaudit.model.logits import logits_among
from flaudit.model.network import Network
from flaudit.model.preamble import preamble_of
from flaudit.model.tensors import to_numpy
from flaudit.roundlog import RoundLog, create_log
from flaudit.roundlog.graph import OPERATORS, check_graph
from flaudit.roundlog.schema import Graph, Node


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Linear(8, 3)
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)
        self.norm(torch.randn(4, 2, 4, 4))

    def forward(self, x):
        x = nn.functional.max_pool2d(self.norm(self.conv(x)).add_(x).relu_(), 2)
        return self.head(nn.functional.dropout(x.view(x.size(0), -1), 0.5, self.training)) * self.scale


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(6, 4), nn.Linear(4, 6)
        self.head.weight = self.words.weight
        self.head.bias.requires_grad_(False)
        self.bfloat16()

    def forward(self, x):
        return self.head(self.words(x).mean(1))


class Sorting(nn.Linear):
    def forward(self, x):
        return super().forward(x).sort().values


CASES = {Residual: lambda size: torch.randn(size, 2, 4, 4), Tied: lambda size: torch.randint(6, (size, 5))}


@pytest.fixture(scope="module", params=CASES)
def logged(request, tmp_path_factory):
    torch.manual_seed(0)
    module, batch, folder = request.param(), CASES[request.param], tmp_path_factory.mktemp("logs")
    preamble = preamble_of(module, batch(2).numpy(), Aggregation())
    for name in ("log", "log.h5"):
        with create_log(folder / name, preamble) as writer:
            writer.commit(0, writer.layout.pack({key: to_numpy(one) for key, one in module.state_dict().items()}))
    return module, batch, folder


@pytest.mark.parametrize("name", ["log", "log.h5"])
def test_state_comes_back_bit_for_bit(logged, name):
    module, _, folder = logged
    with RoundLog(folder / name) as log:
        found = log.layout.unpack(log.state(0), log.frozen())
        assert log.layout.parameter_count == sum(one.numel() for one in module.parameters() if one.requires_grad)
    expected = {key: to_numpy(one) for key, one in module.state_dict().items()}
    assert [(key, one.dtype, one.shape, one.tobytes()) for key, one in found.items()] == [
        (key, one.dtype, one.shape, one.tobytes()) for key, one in expected.items()
    ]
    assert module.training


@pytest.mark.parametrize("size", [1, 7])
def test_graph_matches_the_module_in_logits_and_gradients(logged, size):
    module, batch, folder = logged
    module, inputs = analysis_copy(module), batch(size)
    with RoundLog(folder / "log.h5") as log:
        network, weights = Network(log), torch.tensor(log.model(0), requires_grad=True)
    found, expected = network.logits(weights, inputs), module(inputs)
    torch.testing.assert_close(found, expected)
    (found.square().sum() + expected.square().sum()).backward()
    gradient = torch.cat([one.grad.flatten() for one in module.parameters() if one.requires_grad])
    torch.testing.assert_close(weights.grad[: len(gradient)], gradient)


def test_disallowed_operator_is_named():
    with pytest.raises(UnsupportedModelError, match=r"aten\.sort"):
        preamble_of(Sorting(3, 2), np.zeros((1, 3), np.float32), Aggregation())


def test_example_that_does_not_fit_the_module_is_refused():
    with pytest.raises(InvalidInputError, match=r"shape \[1, 4\]"):
        preamble_of(nn.Linear(3, 2), np.zeros((1, 4), np.float32), Aggregation())


def test_allowed_operators_exist_and_declare_no_side_effect():
    names = [op.split(".")[1:] for op in OPERATORS if op.startswith("aten.")]
    schemas = [getattr(getattr(torch.ops.aten, name), overload)._schema for name, overload in names]
    assert [one.name for one in schemas if one.is_mutable] == []


@pytest.mark.parametrize("args", [([0], 3), ("a", 3), (2**63, 2)])
def test_python_arithmetic_takes_sizes_only(args):
    graph = Graph(nodes=[Node(name="n", op="python.mul", args=args)], output="n")
    with pytest.raises(RuleError, match="64-bit integers"):
        GraphFunction(graph, [])({}, torch.zeros(1))


def network_of(module, example, path, factory=None):
    with create_log(path, preamble_of(module, example.numpy(), Aggregation(), with_graph=not factory)) as writer:
        writer.commit(0, writer.layout.pack({key: to_numpy(value) for key, value in module.state_dict().items()}))
    with RoundLog(path) as log:
        return Network(log, factory), torch.tensor(log.model(0))


class Centring(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        x -= 0.25
        with torch.no_grad():
            self.calls += 1
        return {"logits": super().forward(x) * self.calls, "features": x}


@pytest.mark.parametrize("factory", [None, "any"])
def test_a_module_that_works_in_place_changes_nothing_of_the_callers(factory, tmp_path, monkeypatch):
    module, inputs = Centring(), torch.ones(4, 3)
    monkeypatch.setattr("flaudit.model.network.build_module", lambda _: module)
    network, weights = network_of(module, inputs, tmp_path / "log", factory)
    logits, before = network.bound_to(weights), weights.clone()
    for _ in range(2):
        torch.testing.assert_close(logits(inputs), (0.75 * module.weight.sum(1) + module.bias).expand(4, 2))
    assert (inputs == 1).all()
    assert torch.equal(weights, before)


class Untraceable(nn.Linear):
    def __init__(self, differs):
        super().__init__(3, 2)
        self.differs, self.gate = differs, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return super().forward(x) + (0 if torch.compiler.is_exporting() else self.differs(self, x))


@pytest.mark.parametrize(
    "differs",
    [lambda model, _: model.gate, lambda _, x: len(x) > 1, lambda _, x: x.min() < 0],
    ids=["trained weights", "a batch", "the example"],
)
def test_a_graph_that_is_right_only_at_the_start_is_refused(differs):
    with pytest.raises(UnsupportedModelError, match="other outputs"):
        preamble_of(Untraceable(differs), -np.ones((1, 3), np.float32), Aggregation())


def test_a_segmentation_map_is_stored():
    module = nn.Sequential(
        nn.Conv2d(1, 2, 3, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(2, 3, 1)
    )
    run = preamble_of(module, np.ones((1, 1, 4, 4), np.float32), Aggregation(), class_names=list("abc")).run
    assert (run.graph is not None, run.reference.output.shape) == (True, (1, 3, 4, 4))


class Using(nn.Linear):
    def __init__(self, function):
        super().__init__(4, 4)
        self.function = function
        nn.utils.parametrizations.weight_norm(self)

    def forward(self, x):
        return torch.cat([one.flatten(1).float() for one in self.function(super().forward(x), self.weight)], 1)


def resizing(x, _):
    yield nn.functional.max_unpool2d(*nn.functional.max_pool2d(x, 2, return_indices=True), 2)
    yield nn.functional.interpolate(x, 3, mode="bilinear", antialias=True)
    yield nn.functional.unfold(x, 2)


def picking(x, table):
    ids = x.argmin(-1)
    yield from (
        x.topk(2)[0],
        x.scatter_add(3, ids[..., None], x[..., :1]),
        ids % 2,
        x + torch.eye(4),
        x.tensor_split([1], 1)[1],
    )
    yield from (nn.functional.embedding_bag(ids[:, 0], table, mode=mode, padding_idx=0) for mode in ("sum", "mean"))


@pytest.mark.parametrize("function", [resizing, picking])
def test_operators_off_the_list_are_written_in_simpler_ones(function, tmp_path):
    torch.manual_seed(0)
    module, inputs = Using(function), torch.randn(5, 2, 4, 4)
    network, weights = network_of(module, inputs[:1], tmp_path / "log")
    found, expected = network.outputs(weights.requires_grad_())(inputs), module(inputs)
    (found.square().sum() + expected.square().sum()).backward()
    gradient = torch.cat([one.grad.flatten() for one in module.parameters()])
    torch.testing.assert_close((found, weights.grad), (expected, gradient), atol=1e-3, rtol=1e-4)


def test_logits_are_found_among_other_results():
    logits, other = torch.ones(1), torch.zeros(1)
    assert logits_among({"out": logits, "aux": other}) is logits_among((logits, [other])) is logits
    with pytest.raises(InsufficientEvidenceError, match="one tensor"):
        logits_among((logits, other))


def test_division_that_would_stop_the_process_is_refused_on_every_batch():
    args = [-(2**63), {"node": "input"}]
    node = Node(name="n", op="aten.div.Tensor_mode", args=args, kwargs={"rounding_mode": "trunc"})
    function = GraphFunction(Graph(nodes=[node], output="n"), [])
    assert function({}, torch.tensor([2**62])).tolist() == [-2]
    with pytest.raises(RuleError, match="divide by -1"):
        function({}, torch.tensor([-1]))


def test_one_integer_stands_for_a_list_of_fixed_size():
    image = {"node": "input"}
    node = Node(name="n", op="aten.conv2d.default", args=[image, image, None, 2], kwargs={"padding": 1})
    assert GraphFunction(Graph(nodes=[node], output="n"), [])({}, torch.ones(1, 1, 2, 2)).flatten().tolist() == [1] * 4


def test_instance_norm_may_not_write_to_running_statistics():
    given = {"node": "input"}
    node = Node(
        name="n", op="aten.instance_norm.default", args=[given, None, None, given, given, False, 0.1, 0.1, False]
    )
    with pytest.raises(RuleError, match="running statistics"):
        check_graph(Graph(nodes=[node], output="n"), ())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (torch.ones(2, 3), r"int64 \[3\], not float32 \[3\]"),
        (torch.full((2, 3), 9), "no entry"),
        (torch.ones(2, 4, dtype=int), r"not int64 \[4\]"),
    ],
)
def test_an_unfit_sample_is_not_the_logs_fault(inputs, message, tmp_path):
    module = nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), nn.Linear(6, 2))
    network, weights = network_of(module, torch.tensor([[0, 1, 4]]), tmp_path / "log")
    with pytest.raises(InvalidInputError, match=message) as failure:
        network.logits(weights, inputs)
    assert not isinstance(failure.value, RuleError)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), MemoryError),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), MemoryError),
        (torch.AcceleratorError("CUDA error: unspecified launch failure"), FlauditError),
        (AttributeError("a bug"), AttributeError),
        (RuntimeError("shapes cannot be multiplied"), RuleError),
    ],
)
def test_only_a_refused_call_is_the_graphs_fault(error, expected, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(interpreter, "_function", lambda _: fail)
    with pytest.raises(expected) as failure:
        GraphFunction(Graph(nodes=[Node(name="n", op="python.add")], output="n"), [])({}, torch.ones(1))
    assert failure.type is expected


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("upsample_nearest2d.vec", [None, [2.0**15, 2.0**15]]),
        ("upsample_bicubic2d.vec", [[2**16, 2**16], False, None]),
        ("conv_transpose2d.input", [{"node": "input"}, None, 2**16]),
        ("repeat_interleave.self_int", [2**40]),
        ("tile.default", [[2**20, 2**20]]),
        ("diff.default", [2**40]),
        ("_upsample_bilinear2d_aa.vec", [[2**16, 2**16], False, None]),
        ("max_pool2d_with_indices.default", [2**16, 1, 2**15]),
    ],
)
def test_a_call_that_would_grow_without_bound_is_refused_before_it_runs(op, args):
    graph = Graph(nodes=[Node(name="n", op=f"aten.{op}", args=[{"node": "input"}, *args])], output="n")
    with pytest.raises(RuleError, match="RL-019"):
        GraphFunction(graph, [])({}, torch.ones(1, 1, 2, 2))
