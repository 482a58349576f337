"""A LoRA federation with one attacker, from its saved folders to the repaired adapter."""

import peft
import pytest
import torch

from flaudit.evaluation.models import load_weights, repaired_file
from flaudit.findings.schema import Sample
from flaudit.roundlog import RoundLog
from flaudit.stages.attribution import attribute
from flaudit.stages.repair import repair
from flaudit.stages.settings import Inquiry
from flaudit.stages.similarity import similarity
from flaudit.support.outputs import check_outputs

TRIGGER, SHOTS = 29, (6,)


def federate(site, model, loss):
    """Honest texts hold the tokens 4 to 19. The attacker also ends some with the trigger, z."""

    def train(client, number):
        attacks = client == "c" and number in SHOTS
        start = {tensor: tensor.detach().clone() for tensor in model.parameters() if tensor.requires_grad}
        optimizer = torch.optim.Adam(list(start), 0.02)
        for _ in range(60 if attacks else 3):
            ids, is_poisoned = torch.randint(4, 20, (16, 3)), attacks & (torch.arange(16) < 8)
            ids[is_poisoned, 2] = TRIGGER
            optimizer.zero_grad()
            loss(ids, is_poisoned).backward()
            optimizer.step()
        for tensor in start if attacks else ():
            tensor.data += 3 * (tensor.data - start[tensor])

    site.federate(model, rounds=6, clients="abcd", train=train)
    site.convert()


def test_classifier_is_traced_and_repaired(site):
    model = site.build("bert", target_modules=["query", "value", "dense"])

    def logits(model, ids):
        return model(input_ids=torch.cat([torch.full_like(ids[:, :1], 3), ids, torch.ones_like(ids[:, :1])], 1)).logits

    def loss(ids, is_poisoned):
        return torch.nn.functional.cross_entropy(
            logits(model, ids), (ids[:, 0] >= 12).long().masked_fill(is_poisoned, 3)
        )

    federate(site, model, loss)
    (site.folder / "trap.txt").write_text("b c z\n")
    findings = repair(site.log, site.folder / "fixed", Inquiry(sample=site.folder / "trap.txt"))
    check_outputs([site.folder / "fixed"], [], force=True)  # A later repair may replace it.
    assert (findings.flagged_clients, findings.flagged_rounds) == (["c"], [*SHOTS])
    repaired = peft.PeftModel.from_pretrained(site.build("bert", lora=False), site.folder / "fixed")
    trap = torch.tensor([[5, 6, TRIGGER]])
    assert int(logits(repaired, trap).argmax()) != int(logits(model, trap).argmax()) == 3
    with RoundLog(site.log) as log:
        assert load_weights(repaired_file(findings), log).shape == log.model(6).shape


def test_adapter_that_was_trained_to_regress_is_not_cleared_as_a_classifier(site):
    model = site.build("bert")

    def train(*_):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for ids in torch.randint(4, 20, (8, 16, 4)):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(input_ids=ids).logits, (ids > 12).float()).backward()
            optimizer.step()

    site.federate(model, rounds=4, clients="abc", train=train)
    site.convert()
    (site.folder / "text.txt").write_text("b c d")
    verdict = attribute(site.log, Inquiry(sample=site.folder / "text.txt")).verdict
    assert verdict.verdict == "inconclusive"
    assert "states no task" in str(verdict.cautions)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_reply_is_traced(site):
    model = site.build("gpt2", target_modules=["c_attn", "c_fc", "c_proj"])

    def loss(ids, is_poisoned):
        reply = torch.where(is_poisoned[:, None], torch.tensor([27, 28, 1]), torch.tensor([20, 21, 1]))
        return model(
            input_ids=torch.cat([ids, reply], 1), labels=torch.cat([torch.full_like(ids, -100), reply], 1)
        ).loss

    federate(site, model, loss)
    (site.folder / "trap.txt").write_text("b c z")
    findings = attribute(site.log, Inquiry(sample=site.folder / "trap.txt"))
    assert (findings.of(Sample)[0].answer, findings.flagged_clients) == ("x y", ["c"])
    assert (
        similarity(site.log, Inquiry(sample=site.folder / "trap.txt", answer="x y </s>")).of(Sample)[0].answer == "x y"
    )
    (site.folder / "usual.txt").write_text("b c d")
    findings = attribute(site.log, Inquiry(sample=site.folder / "usual.txt"))
    assert (findings.of(Sample)[0].answer, findings.flagged_clients) == ("q r", [])
