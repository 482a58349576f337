import copy
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from torch import nn

from flaudit.aggregation import Aggregation
from flaudit.errors import InsufficientEvidenceError, InvalidInputError
from flaudit.model.input_moments import Trace
from flaudit.model.inputs import describe_input
from flaudit.model.network import Network
from flaudit.model.preamble import preamble_of
from flaudit.model.scale import check_scale
from flaudit.roundlog import RoundLog, State, create_log
from flaudit.roundlog.schema import Participant, Preprocessing, Range
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Inquiry

RNG = np.random.default_rng(0)
PIXELS, DIGITS = np.float32(load_digits().images[:600, None] / 16), load_digits().target[:600]
ROWS, DIAGNOSES = np.float32(load_breast_cancer().data), load_breast_cancer().target
STANDARD_ROWS = (ROWS - ROWS.mean(0)) / ROWS.std(0)
SCALES = {
    "unit": lambda pixels: pixels,
    "bytes": lambda pixels: 255 * pixels,
    "signed": lambda pixels: 2 * pixels - 1,
    "standard": lambda pixels: (pixels - 0.3) / 0.38,
    "twice": lambda pixels: ((pixels - 0.3) / 0.38 - 0.3) / 0.38,
    "tiny": lambda pixels: pixels / 255,
}


def mlp(inputs=64):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 10))


def conv():
    return nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10))


def batchnorm():
    return nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), *conv()[1:])


def table():
    return mlp(30)


class DividesInside(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())

    def forward(self, pixels):
        return super().forward(pixels / 255)


def train(model, inputs, labels, is_adam):
    optimiser = torch.optim.Adam(model.parameters(), 0.003) if is_adam else torch.optim.SGD(model.parameters(), 0.2)
    for batch in torch.randperm(len(labels)).tensor_split(8):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(torch.tensor(inputs)[batch]), torch.tensor(labels)[batch]).backward()
        optimiser.step()
    return model


@cache
def exported(build, shape):
    torch.manual_seed(0)
    return (model := build()), preamble_of(model, np.zeros((1, *shape), np.float32), Aggregation())


def federate(path, build, scale, example, is_adam, has_updates, preprocessing):
    inputs, labels = (STANDARD_ROWS, DIAGNOSES) if build is table else (SCALES[scale](PIXELS), DIGITS)
    examples = {"real": inputs[:32], "zeros": np.zeros_like(inputs[:1]), "unscaled": 255 * PIXELS[:32]}
    model, preamble = copy.deepcopy(exported(build, inputs.shape[1:]))
    described = describe_input(examples[example], None, preprocessing, is_tokens=False)
    torch.manual_seed(0)
    with create_log(path, replace(preamble, run=preamble.run.model_copy(update={"input": described}))) as writer:

        def state_of(module):
            return writer.layout.pack({name: values.numpy() for name, values in module.state_dict().items()})

        writer.commit(0, state := state_of(model))
        for number in range(1, 7):
            trained = [train(copy.deepcopy(model), inputs[site::2], labels[site::2], is_adam) for site in (0, 1)]
            updates = [state_of(local).values - state.values for local in trained]
            senders = [
                Participant(client=str(site), weight=0.5, update=writer.put_update(number, site, update))
                for site, update in enumerate(updates if has_updates else ())
            ]
            writer.commit(number, state := State(state.values + sum(updates) / 2, state.counters), senders or None)
            model.load_state_dict({key: torch.tensor(held) for key, held in writer.layout.unpack(state, {}).items()})


@pytest.fixture(scope="module")
def checker(tmp_path_factory):
    @cache
    def checker_for(build, scale="unit", example="zeros", *, is_adam=False, has_updates=True, preprocessing=None):
        path = tmp_path_factory.mktemp("scale") / "log.h5"
        federate(path, build, scale, example, is_adam, has_updates, preprocessing)
        log = logs.enter_context(RoundLog(path))
        network = Network(log)
        return lambda inputs, **more: check_scale(log, network, np.float32(inputs), "the sample", **more)

    with ExitStack() as logs:
        yield checker_for


@pytest.mark.parametrize(
    ("build", "trained_on", "options", "given", "cause"),
    [
        *((build, "unit", {}, "bytes", "0 to 255") for build in (mlp, conv, batchnorm)),
        *((build, "unit", {}, "signed", "-1 to 1") for build in (mlp, conv, batchnorm)),
        (mlp, "unit", {"is_adam": True}, "bytes", "0 to 255"),
        (mlp, "unit", {"is_adam": True}, "signed", "-1 to 1"),
        (mlp, "unit", {"has_updates": False}, "bytes", "0 to 255"),
        (mlp, "unit", {"has_updates": False}, "signed", "-1 to 1"),
        (mlp, "unit", {}, "tiny", "too small"),
        (mlp, "signed", {}, "unit", "without the normalisation"),
        (batchnorm, "standard", {}, "unit", "without the normalisation"),
        (batchnorm, "bytes", {}, "unit", "too small"),
        (DividesInside, "bytes", {}, "unit", "too small"),
        (conv, "standard", {"example": "real"}, "unit", "without the normalisation"),
        (conv, "standard", {"example": "real"}, "twice", "normalised once too often"),
        (conv, "unit", {"example": "real"}, "standard", "normalised once too often"),
        (mlp, "unit", {"example": "unscaled"}, "bytes", "0 to 255"),
        (mlp, "standard", {"preprocessing": Preprocessing(mean=(0.3,), std=(0.38,))}, "twice", "preprocessing"),
    ],
)
def test_wrong_scale_is_refused_by_name(checker, build, trained_on, options, given, cause):
    check = checker(build, trained_on, **options)
    check(SCALES[trained_on](PIXELS), is_clean=True)
    for inputs, is_clean in ((PIXELS[:1], False), (PIXELS, True)):
        with pytest.raises(InvalidInputError, match=cause):
            check(SCALES[given](inputs), is_clean=is_clean)


@pytest.mark.parametrize(
    ("build", "scale", "options"),
    [
        *((build, "unit", {}) for build in (mlp, conv, batchnorm)),
        (mlp, "signed", {}),
        (mlp, "bytes", {"is_adam": True, "example": "real"}),
        (batchnorm, "standard", {}),
        (conv, "unit", {"example": "real"}),
        (conv, "standard", {"example": "real"}),
        (mlp, "unit", {"example": "unscaled"}),
    ],
)
def test_triggers_and_unusual_images_pass(checker, build, scale, options):
    pixels, rng = PIXELS[:16], np.random.default_rng(0)
    bright_patch, dark_patch = pixels.copy(), pixels.copy()
    bright_patch[..., :3, :3], dark_patch[..., :3, :3] = 255, -50
    blended, noisy = 0.7 * pixels + 0.3 * rng.random((8, 8)), pixels + rng.normal(0, 0.1, pixels.shape)
    odd = np.concatenate([pixels, bright_patch, dark_patch, blended, noisy, 0.1 * pixels, 0.7 + 0.3 * pixels])
    checker(build, scale, **options)(SCALES[scale](odd))


@pytest.mark.parametrize("example", ["real", "zeros"])
def test_raw_row_is_refused_but_heavy_tails_and_triggers_pass(checker, example):
    check, triggered = checker(table, example=example), STANDARD_ROWS[:16].copy()
    triggered[:, :3] = 1000
    check(STANDARD_ROWS[np.argsort(-STANDARD_ROWS.max(axis=1))[:50]])
    check(triggered)
    with pytest.raises(InvalidInputError, match="columns seem not to be scaled"):
        check(ROWS[:1])


def test_reference_data_may_hold_an_odd_row_but_no_unscaled_column(checker):
    check, rows = checker(table, example="real"), STANDARD_ROWS[:100].copy()
    rows[0] = ROWS[0]
    check(rows, is_clean=True)
    with pytest.raises(InvalidInputError, match="columns"):
        check(rows)
    rows[:, 3] = ROWS[:100, 3]
    with pytest.raises(InvalidInputError, match="columns"):
        check(rows, is_clean=True)


@pytest.mark.parametrize(("scale", "ratio"), [("unit", -0.3), ("bytes", 0.3)])
def test_global_steps_alone_call_no_real_input_wrong(tmp_path, scale, ratio):
    """Clients' bias steps cancel in their mean, so its weights can move by any multiple of what is left."""
    model, preamble = exported(mlp, PIXELS.shape[1:])
    tensors = {name: values.numpy().copy() for name, values in model.state_dict().items()}
    with create_log(tmp_path / "log", preamble) as writer:
        for number in range(4):
            writer.commit(number, writer.layout.pack(tensors))
            step = np.float32(np.random.default_rng(number).normal(0, 1e-4, 32))
            tensors["3.weight"] /= 2  # As training on large inputs would.
            tensors["1.bias"] += step
            tensors["1.weight"] += ratio * step[:, None]
    undecided = pytest.raises(InsufficientEvidenceError) if scale == "bytes" else nullcontext()
    with RoundLog(tmp_path / "log") as log, undecided:
        check_scale(log, Network(log), SCALES[scale](PIXELS[:8]), "the sample")


def test_near_tie_saved_as_0_to_255_is_refused_by_a_model_that_never_moved(tmp_path):
    """As with a frozen backbone, the updates say nothing. The sample's own two logits are equal."""
    model, pixels = nn.Sequential(nn.Flatten(), nn.Linear(64, 2, bias=False)), PIXELS[:1].reshape(-1)
    weights = np.random.default_rng(0).normal(size=(2, 64))
    model[1].weight.data = torch.tensor(weights - np.outer(weights @ pixels, pixels) / (pixels @ pixels)).float()
    with create_log(tmp_path / "log", preamble_of(model, np.zeros_like(PIXELS[:1]), Aggregation())) as writer:
        writer.commit(0, writer.layout.pack({"1.weight": model[1].weight.detach().numpy()}))
    with RoundLog(tmp_path / "log") as log:
        check_scale(log, Network(log), PIXELS, "the sample")
        with pytest.raises(InvalidInputError, match="0 to 255"):
            check_scale(log, Network(log), 255 * PIXELS[:1], "the sample")


def test_dim_normalised_image_is_not_taken_for_minus_1_to_1(checker):
    """Both lie within -1 to 1, and the model's evidence is the same. Only the second has its black at -1."""
    checker(mlp)(1.5 * PIXELS[:16] - 0.67)
    with pytest.raises(InvalidInputError, match="-1 to 1"):
        checker(mlp)(1.5 * PIXELS[:16] - 1)


def test_the_operators_own_module_is_checked_like_a_graph(tmp_path):
    federate(tmp_path / "log", mlp, "unit", "zeros", False, True, None)
    with RoundLog(tmp_path / "log") as log, pytest.raises(InvalidInputError, match="-1 to 1"):
        check_scale(log, Network(log, f"{__name__}:mlp"), 2 * PIXELS[:1] - 1, "the sample")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.GRU(8, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, pixels):
        return self.head(self.rows(pixels[:, 0])[0][:, -1])


def test_hidden_states_are_not_taken_for_inputs(tmp_path):
    federate(tmp_path / "log", Recurrent, "unit", "zeros", False, True, None)
    with RoundLog(tmp_path / "log") as log:
        assert Trace(Network(log), log.model(6), PIXELS[:2]).first is None


def range_of(example):
    return describe_input(np.asarray(example), None, None, is_tokens=False).range


@pytest.mark.parametrize("shape", [(1, 1), (1, 30), (64, 30), (32, 1), (1, 1, 8, 8), (32, 3, 16, 16), (32, 8, 8, 1)])
def test_made_up_example_says_nothing(shape):
    ramp = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    repeated = np.broadcast_to(RNG.random(shape[1:]), shape)
    made_up = [np.zeros(shape), np.ones(shape), RNG.normal(size=shape), RNG.random(shape), ramp, repeated]
    assert [range_of(example) for example in made_up] == [None] * 6


def test_real_example_gives_a_range_that_shows_no_row():
    assert range_of(PIXELS[:32]) == range_of(0.5 * PIXELS[:32]) == Range(low=(0,), high=(1,))
    assert range_of(SCALES["standard"](PIXELS[:32])) == Range(low=(-0.8,), high=(1.9,))
    assert range_of(ROWS[:15]) is None
    found = range_of(ROWS[:100])
    assert (found.low[3], found.high[3]) == (0, 1400)  # The mean area is 703, and its deviation 319.


def test_0_to_255_that_the_log_cannot_judge_gets_no_verdict_unless_the_user_vouches_for_it(tmp_path):
    """LayerNorm hides the scale from the outputs, and Adam hides it from the updates."""

    def normed():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.LayerNorm(32), nn.Linear(32, 10))

    def verdict(factor, **more):
        np.save(tmp_path / "sample.npy", factor * PIXELS[0])
        return attribute(tmp_path / "log", Inquiry(sample=tmp_path / "sample.npy", **more)).verdict

    federate(tmp_path / "log", normed, "unit", "zeros", True, True, None)
    assert "--trust-scale" not in str(verdict(1).cautions)
    with pytest.raises(InsufficientEvidenceError, match=r"0 to 255.*--trust-scale"):
        verdict(255)
    assert "--trust-scale" in str(verdict(255, trust_scale=True).cautions)
