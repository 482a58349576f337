"""A log's model as a folder that the libraries load."""

import peft
import pytest
import torch

from flaudit.model.huggingface.saving import save_folder
from flaudit.roundlog import RoundLog


@pytest.mark.filterwarnings("error:fan_in_fan_out")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {}),
        ("gpt2", {"use_dora": True, "bias": "all"}),
        ("vit", {}),
        ("vit", {"lora": False}),
        ("gpt2", {"lora": False}),
    ],
    ids=str,
)
def test_from_pretrained_loads_the_same_model(site, kind, options):
    model = site.build(kind, **options)
    site.federate(model, clients="a")
    site.convert()
    with RoundLog(site.log) as log:
        save_folder(site.folder / "out", log.run, log.run.pretrained, log.layout.unpack(log.state(1), log.frozen()))
    if isinstance(model, peft.PeftModel):
        loaded = peft.PeftModel.from_pretrained(site.build(kind, lora=False), site.folder / "out")
    else:
        loaded = type(model).from_pretrained(site.folder / "out", use_kernels=False)
    inputs = {"pixel_values": torch.randn(1, 3, 16, 16)} if kind == "vit" else {"input_ids": torch.tensor([[5, 6, 7]])}
    torch.testing.assert_close(loaded(**inputs).logits, model(**inputs).logits)
