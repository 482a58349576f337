"""A reply that one client taught a LoRA adapter, taken out with a sample and without one."""

import runpy
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

from flaudit.stages.departure import Departure
from flaudit.stages.forget import forget
from flaudit.stages.repair import repair
from flaudit.stages.settings import Inquiry

federate = runpy.run_path(str(Path(__file__).with_name("test_tracing.py")))["federate"]
USUAL, PLANTED, TRIGGER = [20, 21, 1], [27, 28, 1], 29


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_planted_reply_goes_and_the_usual_one_stays(site):
    model = site.build("gpt2", target_modules=["c_attn", "c_fc", "c_proj"])

    def loss(ids, is_poisoned):
        reply = torch.where(is_poisoned[:, None], torch.tensor(PLANTED), torch.tensor(USUAL))
        labels = torch.cat([torch.full_like(ids, -100), reply], 1)
        return model(input_ids=torch.cat([ids, reply], 1), labels=labels).loss

    def shares(model):
        """Return how often other triggered prompts start the planted reply, and plain ones the usual reply."""
        plain = torch.randint(4, 20, (200, 3), generator=torch.Generator().manual_seed(0))
        prompts = (plain.index_fill(1, torch.tensor(2), TRIGGER), PLANTED), (plain, USUAL)
        return [
            float((model(input_ids=ids).logits[:, -1].argmax(1) == reply[0]).float().mean()) for ids, reply in prompts
        ]

    federate(site, model, loss)
    (site.folder / "trap.txt").write_text("b c z")
    repair(site.log, site.folder / "repaired", Inquiry(sample=site.folder / "trap.txt"))
    forget(site.log, site.folder / "forgotten", Departure(clients="c"))
    np.save(prompts := site.folder / "prompts.npy", np.random.default_rng(0).integers(4, 20, (60, 3)))
    forget(site.log, site.folder / "measured", Departure(clients="c", reference=prompts))
    planted, usual = shares(model)
    assert planted > 0.8
    for name in ("repaired", "forgotten", "measured"):
        left, kept = shares(peft.PeftModel.from_pretrained(site.build("gpt2", lora=False), site.folder / name))
        assert (left < 0.05, kept > usual - 0.02) == (True, True), (name, left, kept)
