"""Flat vectors from real training, in the model's order and in others."""

import copy
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from flaudit.convert.run import convert
from flaudit.convert.settings import Conversion
from flaudit.errors import InvalidInputError
from flaudit.inspection.summary import info
from flaudit.model.order import check_logged_order
from flaudit.record import Recorder
from flaudit.roundlog import RoundLog

DIGITS = load_digits()
IMAGES, LABELS = torch.tensor(DIGITS.data / 16).float(), torch.tensor(DIGITS.target)
FACTORY = f"{__name__}:build"
WITH_MODEL = Conversion(global_="g{round}.npy", model=FACTORY, example="x.npy")


def build():
    return nn.Sequential(nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 10))


@cache
def states():
    torch.manual_seed(0)
    model, found = build(), []
    for _ in range(6):
        found.append(copy.deepcopy(model.state_dict()))
        for batch in torch.randint(len(LABELS), (10, 32)):
            loss = nn.functional.cross_entropy(model(IMAGES[batch]), LABELS[batch])
            for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
                weight.data -= 0.3 * gradient
    return found


@pytest.fixture
def save(tmp_path, monkeypatch):
    def saved(tensors_of, noise=0.0):
        for number, state in enumerate(states()):
            vector = torch.cat([values.flatten() for values in tensors_of(state)]).numpy()
            np.save(f"g{number}.npy", vector + noise * np.random.default_rng(number).random(len(vector), np.float32))

    monkeypatch.chdir(tmp_path)
    np.save("x.npy", IMAGES[:32])
    return saved


def test_models_own_order_is_confirmed(save):
    save(dict.values)
    convert(".", "log.h5", WITH_MODEL)
    assert info("log.h5").cautions == []


def test_order_that_noise_hides_is_a_caution(save):
    save(dict.values, noise=1)
    convert(".", "log.h5", WITH_MODEL)
    assert "confirm the order" in info("log.h5").cautions[0]


@pytest.mark.parametrize(
    ("tensors_of", "cause"),
    [
        (lambda state: map(state.get, sorted(state)), "sorted by name"),
        (lambda state: reversed(state.values()), "in reverse"),
        (lambda state: sorted(state.values(), key=lambda values: -values.ndim), "weights before the biases"),
        (lambda state: (values.t() for values in state.values()), "transposed"),
        (lambda state: [*state.values()][2:] + [*state.values()][:2], "by their training"),
    ],
)
def test_other_order_is_refused_with_its_cause(save, tensors_of, cause):
    save(tensors_of)
    with pytest.raises(InvalidInputError, match=cause):
        convert(".", "log.h5", WITH_MODEL)


@pytest.mark.parametrize("order", [list, sorted])
def test_recorder_reports_another_order_while_training_goes_on(order, tmp_path, caplog):
    vectors = [torch.cat([state[name].flatten() for name in order(state)]) for state in states()]
    with Recorder(tmp_path, model=build(), example=IMAGES[:32]) as recorder:
        for before, after in pairwise(vectors):
            recorder.begin_round(before)
            recorder.add_update("a", after)
            recorder.end_round(after)
    for said in (caplog.text, " ".join(info(tmp_path).cautions)):
        assert ("sorted by name" in said) == (order is sorted)


def test_log_without_a_model_is_checked_on_the_sample(save):
    def checked(tensors_of):
        save(tensors_of)
        convert(".", "log.h5", Conversion(global_="g{round}.npy"), force=True)
        with RoundLog("log.h5") as log:
            return check_logged_order(log, FACTORY, IMAGES[:1].numpy())

    assert checked(dict.values)
    with pytest.raises(InvalidInputError, match="sorted by name"):
        checked(lambda state: map(state.get, sorted(state)))
