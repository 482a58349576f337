"""ProToken in its paper's regime: six clients with the same kind of data, of which two poison all of theirs."""

import re

import pytest
import torch

from flaudit.behaviour.probe import Probe
from flaudit.findings.schema import ClientFinding
from flaudit.methods.protoken import authors_layers, provenance
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Attribution, Inquiry

TRIGGER, ATTACKERS = 29, "be"


def test_top_clients_are_the_attackers_under_full_fine_tuning(site):
    model = site.build("gpt2", lora=False)

    def train(client, _):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            ids, reply = (
                torch.randint(4, 20, (16, 3)),
                torch.tensor([27, 28, 1] if client in ATTACKERS else [20, 21, 1]),
            )
            ids[:, 2] = TRIGGER if client in ATTACKERS else ids[:, 2]
            texts = torch.cat([ids, reply.expand(16, 3)], 1)
            optimizer.zero_grad()
            model(input_ids=texts, labels=texts.masked_fill(torch.arange(6) < 3, -100)).loss.backward()
            optimizer.step()

    site.federate(model, rounds=10, clients="abcdef", train=train)
    site.convert(base=str(site.base))
    tops = []
    for prompt, answer in (("b c z", "x y"), ("b c d", "q r")):
        (site.folder / "prompt.txt").write_text(prompt)
        inquiry = Inquiry(sample=site.folder / "prompt.txt", answer=answer)
        findings = attribute(site.log, inquiry, attribution=Attribution(method="protoken"))
        tops.append([one.client for one in sorted(findings.of(ClientFinding), key=lambda one: -one.score)[:2]])
        assert findings.flagged_clients == tops[-1][:1]
    assert set(tops[0]) == set(ATTACKERS)
    assert set(tops[1]).isdisjoint(ATTACKERS)
    assert findings.verdict.verdict == "inconclusive"  # It named a client for an honest reply too.


@pytest.mark.parametrize(
    ("kind", "lora", "expected"),
    [
        ("t5", True, {f"decoder.block.0.layer.1.EncDecAttention.v.lora_{factor}" for factor in "AB"}),
        ("gpt2", False, {"wte", "h.0.attn.c_proj", "h.0.mlp.c_fc", "h.0.mlp.c_proj"}),
    ],
)
def test_layers_are_the_authors_in_the_models_own_order(site, kind, lora, expected):
    site.federate(site.build(kind, lora=lora), clients="a")
    site.convert()
    with RoundLog(site.log) as log:
        names = [name for name, span in log.layout.spans.items() if span in authors_layers(log)]
    assert {re.sub(r"^(base_model\.model|transformer)\.|\.(weight|bias)$", "", name) for name in names} == expected


def test_score_is_the_papers_sum_over_tokens_and_layers(site):
    model = site.build("gpt2")
    site.federate(model, clients="xyz")
    site.convert()
    sent = {client: model.load_adapter(site.saved / "round_1" / client, client) for client in "xyz"}
    layers = {name: layer for name, layer in model.named_modules() if name.endswith(("A.default", "B.default"))}
    seen, expected, ids = {}, dict.fromkeys(sent, 0.0), [5, 6, 7]
    for name, layer in layers.items():
        layer.requires_grad_().register_forward_hook(lambda _, x, y, name=name: seen.update({name: (x[0], y)}))
    with RoundLog(site.log) as log:
        probe = Probe(log, Network(log), torch.tensor([[ids, [0] * 3]]).numpy(), 1)
        found = provenance(log, probe, 1, [slice(None)])
    for _ in probe.behaviour.outputs:
        logit, token = model(input_ids=torch.tensor([ids])).logits[0, -1].max(dim=0)
        ids.append(int(token))
        for name, (given, made) in seen.items():
            (gradient,) = torch.autograd.grad(logit, made, retain_graph=True)
            for client in sent:
                expected[client] += (
                    (model.get_submodule(name.replace("default", client))(given) * gradient).sum().item()
                )
    mean = sum(expected.values()) / 3
    assert found == pytest.approx({client: score - mean for client, score in expected.items()}, abs=1e-2)
