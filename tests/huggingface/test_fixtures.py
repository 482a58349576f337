"""Every later release must read and run the logs in spec/fixtures, so never change them or these digests."""

import json
from pathlib import Path

import pytest
import torch

from flaudit.errors import InsufficientEvidenceError
from flaudit.inspection.validation import validate
from flaudit.model.network import Network
from flaudit.model.samples import load_samples
from flaudit.roundlog import RoundLog

FIXTURES = Path(__file__).parents[2] / "spec/fixtures/1.1/pretrained"
DIGESTS = {
    "lora": "sha256:06a45e6ab12ad215a08fc6f68acd689eae88c219f7932521d9c6a42a339a778a",
    "full": "sha256:7deb80bc038c0443e891e28f5b3c76b5fc1f8a67966d8260276c595fb5008854",
}


@pytest.mark.parametrize(
    ("name", "sample", "base"),
    [("lora", "chat.json", str(FIXTURES / "base")), ("full", "photo.png", None)],
    ids=DIGESTS,
)
def test_pretrained_log_of_version_1_1_answers_as_its_live_model_did(name, sample, base):
    result = validate(FIXTURES / f"{name}.h5", expect=DIGESTS[name])
    assert (result.sealed, len(result.residuals)) == (True, 2)
    with RoundLog(FIXTURES / f"{name}.h5") as log:
        inputs = torch.tensor(load_samples(FIXTURES / sample, log.run, base))
        logits = Network(log, base=base).outputs(torch.tensor(log.model(2)))(inputs).flatten().tolist()
    assert logits == pytest.approx(json.loads((FIXTURES / "logits.json").read_text())[name], abs=1e-4)


def test_absent_base_is_named_with_its_revision():
    advice = "hf download example/tiny-gpt2 --revision 0123456789"
    with RoundLog(FIXTURES / "lora.h5") as log, pytest.raises(InsufficientEvidenceError, match=advice):
        Network(log)
