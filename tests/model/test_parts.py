"""Models with several named inputs."""

import numpy as np
import pytest
import torch
from torch import nn

from flaudit.aggregation import Aggregation
from flaudit.errors import InvalidInputError, RuleError
from flaudit.model.network import Network
from flaudit.model.samples import load_samples
from flaudit.record import Recorder
from flaudit.roundlog import RoundLog
from flaudit.roundlog.rules import check_run
from flaudit.roundlog.schema import Input, Part, Tensor
from flaudit.roundlog.writer import Preamble


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 2), nn.Linear(7, 3)

    def forward(self, scan, notes, age, is_known):
        read = (self.words(notes) * is_known[..., None]).sum(dim=1)
        return self.head(torch.cat([scan.flatten(1), read, age[:, None]], dim=1))


class Dictionary(Keywords):
    def forward(self, batch):
        return super().forward(**batch)


def batch(count):
    notes = torch.randint(9, (count, 5))
    return {"age": torch.rand(count), "notes": notes, "is_known": notes > 2, "scan": torch.randn(count, 2, 2)}


@pytest.mark.parametrize("kind", [Keywords, Dictionary])
def test_each_input_reaches_the_graph_and_the_operators_module(kind, tmp_path, monkeypatch):
    torch.manual_seed(0)
    model, inputs, path = kind(), batch(3), tmp_path / "x.npz"
    with Recorder(tmp_path / "log", model=model, example=batch(8)) as recorder:
        recorder.begin_round(model.state_dict())
        recorder.end_round(model.state_dict())
    expected = Keywords.forward(model, **inputs).detach().numpy()
    monkeypatch.setattr("flaudit.model.network.build_module", lambda _: kind())
    with RoundLog(tmp_path / "log") as log:
        np.savez(path, **inputs)
        for network in (Network(log), Network(log, "nets:build")):
            np.testing.assert_allclose(network.evaluate(log.model(1), load_samples(path, log.run)), expected, atol=1e-5)
        np.savez(path, **{name: values[1] for name, values in reversed(inputs.items())})
        np.testing.assert_allclose(
            network.evaluate(log.model(1), load_samples(path, log.run)), expected[1:2], atol=1e-5
        )
        for arrays, cause in [
            (inputs | {"sex": inputs["age"]}, "exactly the arrays"),
            ({"scan": inputs["scan"]}, "exactly the arrays"),
            (inputs | {"age": inputs["age"][:2]}, "different numbers"),
            (inputs | {"notes": inputs["notes"] / 7}, "whole numbers"),
        ]:
            np.savez(path, **arrays)
            with pytest.raises(InvalidInputError, match=cause):
                load_samples(path, log.run)


@pytest.mark.parametrize(("names", "size"), [("ab", 5), ("aa", 4)])
def test_parts_must_make_up_the_input(names, size):
    parts = [Part(name=name, shape=(2,), dtype="float32") for name in names]
    run = Preamble.without_module([Tensor(name="w", shape=(1,), dtype="float32")], Aggregation(), {}).run
    with pytest.raises(RuleError, match="parts"):
        check_run(run.model_copy(update={"input": Input(shape=(size,), parts=parts)}))
