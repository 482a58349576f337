"""Under a rule that is not linear, a change of the model that no update explains must show."""

import numpy as np
import pytest
import torch
from torch import nn

from flaudit.aggregation import Aggregation
from flaudit.errors import RuleError
from flaudit.forensics.excerpts import kept_places
from flaudit.model.preamble import preamble_of
from flaudit.roundlog import RoundLog, State, create_log
from flaudit.roundlog.schema import Participant
from flaudit.stages.settings import Inquiry
from flaudit.stages.similarity import similarity


def median_log(path, hidden, planted):
    torch.manual_seed(0)
    model, rng = nn.Sequential(nn.Linear(784, hidden), nn.ReLU(), nn.Linear(hidden, 10)), np.random.default_rng(0)
    np.save(path.with_suffix(".npy"), sample := rng.random((1, 784), np.float32))
    with create_log(path, preamble_of(model, sample, Aggregation(rule="median"))) as writer:
        state = writer.layout.pack({name: tensor.numpy() for name, tensor in model.state_dict().items()})
        writer.commit(0, state)
        for number in (1, 2):
            updates = 1e-3 * rng.standard_normal((3, writer.layout.size), np.float32)
            stored = [writer.put_update(number, at, update) for at, update in enumerate(updates)]
            state = State(state.values + np.median(updates, axis=0), state.counters)
            state.values[-4] += planted * (number == 2)
            writer.commit(
                number, state, [Participant(client=f"{at}", weight=1 / 3, update=one) for at, one in enumerate(stored)]
            )
    return path, Inquiry(sample=path.with_suffix(".npy"))


@pytest.mark.parametrize(("hidden", "is_kept"), [(100, False), (1500, True)], ids=["small", "large"])
def test_one_planted_bias_shows(tmp_path, hidden, is_kept):
    similarity(*median_log(tmp_path / "clean.h5", hidden, 0))
    with RoundLog(tmp_path / "clean.h5") as log:
        assert bool(len(kept_places(log))) == is_kept
    with pytest.raises(RuleError, match=r"round 2.*RL-016"):
        similarity(*median_log(tmp_path / "planted.h5", hidden, 20))
