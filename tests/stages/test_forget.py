import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from flaudit.aggregation import Aggregation
from flaudit.datasets import load_dataset
from flaudit.errors import InsufficientEvidenceError, UsageError
from flaudit.findings.schema import Erasure
from flaudit.model.preamble import preamble_of
from flaudit.roundlog import State, create_log
from flaudit.roundlog.schema import Participant
from flaudit.stages.departure import Departure
from flaudit.stages.forget import forget
from flaudit.support.digests import file_sha256

CLIENTS, ROUNDS, OWN_CLASS, MARKS_CLASS = 4, 12, 0, 5


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 10))


def marked(inputs):
    inputs = inputs.clone()
    inputs[..., 2:6, 0] = 1
    return inputs


def federate(path, *, keeps_updates=True):
    """Client 0 alone holds one class, and client 1 alone teaches a watermark."""
    torch.manual_seed(0)
    (inputs, labels), model = map(torch.tensor, load_dataset("digits").train), network()
    owners = (torch.arange(len(labels)) % CLIENTS) * (labels != OWN_CLASS)
    shards = [(inputs[owners == client], labels[owners == client]) for client in range(CLIENTS)]
    shards[1] = (
        torch.cat([shards[1][0], marked(shards[1][0])]),
        torch.cat([shards[1][1], 0 * shards[1][1] + MARKS_CLASS]),
    )
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    with create_log(path, preamble_of(model, inputs[:64].numpy(), Aggregation())) as writer:
        counters = np.zeros(0, np.int64)
        writer.commit(0, State(weights.numpy(), counters))
        for number in range(1, 1 + ROUNDS):
            updates = []
            for own, answers in shards:
                local = weights.clone()
                for _ in range(25):
                    nn.utils.vector_to_parameters(local, model.parameters())
                    gradients = torch.autograd.grad(
                        nn.functional.cross_entropy(model(own), answers), model.parameters()
                    )
                    local = local - 0.5 * torch.cat([gradient.flatten() for gradient in gradients])
                updates.append(local - weights)
            stored = [
                writer.put_update(number, at, one.numpy()) if keeps_updates else None for at, one in enumerate(updates)
            ]
            weights = weights + sum(updates) / CLIENTS
            senders = [Participant(client=str(at), weight=1 / CLIENTS, update=one) for at, one in enumerate(stored)]
            writer.commit(number, State(weights.numpy(), counters), senders)
    nn.utils.vector_to_parameters(weights, model.parameters())
    return model


def skills(model):
    """Return how often the model gives the lone class, gives the watermark's label, and is right on the rest."""
    inputs, labels = map(torch.tensor, load_dataset("digits").test)
    answers, is_own = model(inputs).argmax(dim=1), labels == OWN_CLASS
    is_marked = model(marked(inputs[labels != MARKS_CLASS])).argmax(dim=1) == MARKS_CLASS
    found = answers[is_own] == OWN_CLASS, is_marked, (answers == labels)[~is_own]
    return dict(zip(("class", "watermark", "rest"), (float(one.float().mean()) for one in found), strict=True))


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federation")
    np.save(folder / "reference.npy", load_dataset("digits").train.inputs[:200])
    return folder, skills(federate(folder / "log.h5"))


@pytest.mark.parametrize("reference", [None, "reference.npy"])
@pytest.mark.parametrize(("client", "gone", "kept"), [("0", "class", "watermark"), ("1", "watermark", "class")])
def test_only_what_the_client_alone_taught_goes(client, gone, kept, reference, federation, tmp_path):
    (folder, before), out = federation, tmp_path / "without.safetensors"
    findings = forget(folder / "log.h5", out, Departure(clients=client, reference=reference and folder / reference))
    (erasure,), model = findings.of(Erasure), network()
    model.load_state_dict(load_file(out))
    after = skills(model)
    assert (before[gone] > 0.6, after[gone] < 0.05, after[kept] > 0.5) == (True, True, True), (before, after)
    assert after["rest"] > before["rest"] - 0.02
    assert (erasure.status, erasure.sha256) == ("measured" if reference else "estimated", file_sha256(out))
    assert erasure.evidence["own_classes"] == [OWN_CLASS] * (gone == "class")
    assert findings.verdict is None
    assert all(words in erasure.reason for words in ("no proof", "starts from a mix", "differ from the mix's"))
    assert ("relearned" in erasure.reason) == bool(reference)


@pytest.mark.parametrize(
    ("clients", "error", "words"),
    [
        (None, UsageError, "must name"),
        (["9"], UsageError, "sent nothing"),
        (list("0123"), InsufficientEvidenceError, "no other client"),
    ],
)
def test_impossible_requests_are_refused(clients, error, words, federation, tmp_path):
    with pytest.raises(error, match=words):
        forget(federation[0] / "log.h5", tmp_path / "out.pt", Departure(clients=clients))
    assert not list(tmp_path.iterdir())


def test_log_without_updates_is_refused(tmp_path):
    federate(tmp_path / "log.h5", keeps_updates=False)
    with pytest.raises(InsufficientEvidenceError, match="lacks single updates"):
        forget(tmp_path / "log.h5", tmp_path / "out.pt", Departure(clients="0"))


def test_harmful_removal_writes_no_model(federation, tmp_path, monkeypatch):
    monkeypatch.setattr("flaudit.methods.removal.forgetting.STRENGTHS", (100.0,))
    (erasure,) = forget(federation[0] / "log.h5", tmp_path / "out.pt", Departure(clients="1")).of(Erasure)
    assert (erasure.status, erasure.path, list(tmp_path.iterdir())) == ("failed", None, [])


@pytest.mark.parametrize(("reference", "status"), [(None, "estimated"), ("reference.npy", "measured")])
def test_task_that_needs_an_expected_answer_for_a_sample_needs_none_here(reference, status, federation, tmp_path):
    departure = Departure(clients="1", task="multi-label", reference=reference and federation[0] / reference)
    (erasure,) = forget(federation[0] / "log.h5", tmp_path / "out.pt", departure).of(Erasure)
    assert (erasure.status, erasure.evidence["updates"]) == (status, ROUNDS)
