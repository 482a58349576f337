"""Each score against its formula, on models as users end them."""

import numpy as np
import pytest
import torch
from torch import nn

from flaudit.findings.schema import Similarity
from flaudit.record import Recorder
from flaudit.report.writing import compliance_report
from flaudit.stages.settings import Inquiry
from flaudit.stages.similarity import similarity


@pytest.fixture
def measure(tmp_path):
    def measure(model, task, sample, expected):
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        with Recorder(tmp_path / "log", model=model, example=torch.randn(8, *sample.shape), task=task) as recorder:
            recorder.begin_round({name: tensor / 2 for name, tensor in state.items()})
            recorder.add_update("a", state, 1.0)
            recorder.end_round(state)
        np.save(tmp_path / "sample.npy", sample)
        np.save(tmp_path / "right.npy", expected)
        return similarity(tmp_path / "log", Inquiry(sample=tmp_path / "sample.npy", expected=tmp_path / "right.npy"))

    torch.manual_seed(0)
    return measure


def test_volume_with_a_softmax(measure):
    model, sample = nn.Sequential(nn.Conv3d(1, 3, 1), nn.Softmax(dim=1)), torch.randn(1, 4, 5, 6)
    logits, mask = model[0](sample).detach(), torch.randint(3, (4, 5, 6))
    leads = (logits.amax(dim=0) - logits.gather(0, mask[None])[0])[logits.argmax(dim=0) != mask]
    findings = measure(model, "segmentation", sample, mask)
    assert "the slice with the most" in compliance_report(findings).raw.decode()
    assert findings.of(Similarity)[-1].margin == pytest.approx(float(leads.mean()) / 2, rel=1e-3)


def test_classes_on_the_last_axis(measure):
    model, sample, mask = nn.Linear(4, 3), torch.randn(7, 4), torch.randint(3, (7,))
    logits = model(sample).detach()
    leads = (logits.amax(dim=1) - logits[range(7), mask])[logits.argmax(dim=1) != mask]
    findings = measure(model, "segmentation", sample, mask)
    assert "The red pixels" in compliance_report(findings).raw.decode()
    assert findings.of(Similarity)[-1].margin == pytest.approx(float(leads.mean()) / 2, rel=1e-3)


@pytest.mark.parametrize(
    ("task", "layer", "shape"),
    [
        ("segmentation", lambda: nn.Conv2d(3, 1, 1), (3, 5, 6)),
        ("segmentation", lambda: nn.Conv2d(3, 2, 1), (3, 5, 6)),
        ("multi-label", lambda: nn.Linear(5, 7), (5,)),
        ("multi-label", lambda: nn.Linear(5, 1), (5,)),
    ],
)
def test_answers_of_yes_or_no_with_a_sigmoid(measure, task, layer, shape):
    model, sample = nn.Sequential(layer(), nn.Sigmoid()), torch.randn(shape)
    logits = model[0](sample).detach()
    is_wrong = torch.rand(logits.shape) < 0.5
    is_wrong.view(-1)[0], divisor = True, 4 if task == "multi-label" else 2
    findings = measure(model, task, sample, (logits > 0) ^ is_wrong)
    assert findings.of(Similarity)[-1].margin == pytest.approx(float(logits[is_wrong].abs().mean()) / divisor, rel=1e-3)
