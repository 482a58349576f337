"""Replies as behaviours."""

import pytest
import torch

from flaudit.behaviour.claim import Claim
from flaudit.behaviour.generation import Generation
from flaudit.errors import InsufficientEvidenceError
from flaudit.model.huggingface.rows import stacked
from flaudit.model.network import Network
from flaudit.record import Recorder
from flaudit.roundlog import RoundLog

PROMPTS = [[5, 6, 7], [9, 8, 7, 6, 5]]


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_reply_is_the_one_that_the_library_generates(site, kind):
    model = site.build(kind, seed=3)
    site.federate(model, clients="a")
    site.convert()
    written = [
        model.generate(
            input_ids=torch.tensor([prompt]), max_new_tokens=32, return_dict_in_generate=True, output_logits=True
        )
        for prompt in PROMPTS
    ]
    rows = torch.from_numpy(stacked([torch.tensor([prompt, [0] * len(prompt)]).numpy() for prompt in PROMPTS]))
    with RoundLog(site.log) as log, torch.no_grad():
        network, weights = Network(log), torch.tensor(log.model(1))
        behaviour = Generation(network, weights, rows)
        answers = list(behaviour.answers(log.run))
        for answer, score, output in zip(answers, behaviour.scores(behaviour.outputs), written, strict=True):
            logits = torch.cat(output.logits)
            logits = logits[logits.argmax(dim=1) != 1]
            assert answer["answer"] == network.tokenizer.decode(logits.argmax(dim=1).tolist()) != ""
            assert float(score) == pytest.approx(float((logits.amax(dim=1) - logits.mean(dim=1)).mean()), abs=1e-3)
        start = " ".join(answers[0]["answer"].split()[:2])
        (given,) = Generation(network, weights, rows[:1], Claim(answer=f" {start}\n")).answers(log.run)
        assert (given["text"], given["answer"]) == ("b c d", start)
        with pytest.raises(InsufficientEvidenceError, match=f"reply starts '{start}.*quantised"):
            Generation(network, weights, rows[:1], Claim(answer=f"{start} zebra"))


@pytest.mark.parametrize("is_recorded", [False, True])
def test_reply_ends_at_a_token_that_only_the_generation_settings_name(site, is_recorded):
    model = site.build("gpt2", seed=3)
    site.federate(model, clients="a")
    written = model.generate(input_ids=torch.tensor(PROMPTS[:1]), max_new_tokens=32)[0, len(PROMPTS[0]) :].tolist()
    end = next(token for token in written if token not in (1, written[0]))
    model.generation_config.eos_token_id = [1, end]
    if is_recorded:
        with Recorder(path := site.folder / "live", model=model) as recorder:
            recorder.begin_round(model.state_dict())
            recorder.end_round(model.state_dict())
    else:
        model.generation_config.save_pretrained(site.base)
        site.convert()
    with RoundLog(path if is_recorded else site.log) as log, torch.no_grad():
        rows = torch.tensor([[PROMPTS[0], [0] * len(PROMPTS[0])]])
        behaviour = Generation(Network(log), torch.tensor(log.model(1)), rows)
    assert behaviour.inputs[0, 0].tolist() == PROMPTS[0] + written[: written.index(end)]
