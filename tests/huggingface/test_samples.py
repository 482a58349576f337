"""Texts, conversations and photos become what the deployed model received."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from flaudit.errors import InsufficientEvidenceError, InvalidInputError
from flaudit.model.huggingface import chat
from flaudit.model.samples import load_samples
from flaudit.roundlog import RoundLog
from flaudit.stages.settings import Inquiry
from flaudit.stages.similarity import similarity

TEMPLATE = "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }}{% endfor %} assistant"


def converted(site, kind):
    model = site.build(kind)
    site.federate(model, clients="a")
    site.convert()
    return model


def load(site, name, contents=None, base=None):
    if contents is not None:
        (site.folder / name).write_text(contents if isinstance(contents, str) else json.dumps(contents))
    with RoundLog(site.log) as log:
        return load_samples(site.folder / name, log.run, base)


def test_text_that_is_renamed_to_json_is_a_new_question(site):
    def measured(name, cache):
        (site.folder / name).write_text('{"text": "a b"}')
        return similarity(site.log, Inquiry(sample=site.folder / name, cache_dir=site.folder / cache))

    converted(site, "bert")
    measured("x.txt", "used")
    assert measured("x.json", "used") == measured("x.json", "fresh")


def test_text_is_taken_whole_or_refused(site):
    converted(site, "bert")
    assert load(site, "x.txt", "\ufeffa b\r\nc d e\n").tolist() == [[[3, 4, 5, 6, 7, 8, 1], [0] * 7]]
    assert load(site, "x.txt", "a " * 22).shape == (1, 2, 24)
    assert load(site, "x.json", {"text": "a", "text_pair": "b"}).tolist() == [[[3, 4, 1, 5, 1], [0, 0, 0, 1, 1]]]
    for name, contents, cause in [
        ("x.txt", "a " * 23, "25 tokens, and the limit for this model is 24"),
        ("x.txt", "a" * 300_000, "larger than the limit"),
        ("x.txt", " \n", "holds no text"),
        ("x.json", {"text": "a", "image": "b"}, "must hold only a list of messages"),
        ("x.json", '{"text": "\\ud800"}', "not JSON"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            load(site, name, contents)


def test_every_array_of_a_tokenizer_reaches_the_model(site):
    model = converted(site, "bert")
    arrays = {"input_ids": [[3, 9, 4, 0, 1]], "attention_mask": [[1, 0, 1, 1, 1]], "token_type_ids": [[0, 0, 0, 1, 1]]}
    np.savez(site.folder / "x.npz", **arrays)
    expected = model(**{name: torch.tensor(values) for name, values in arrays.items()}).logits.detach()
    torch.testing.assert_close(site.outputs(torch.from_numpy(load(site, "x.npz"))), expected, atol=1e-4, rtol=1e-4)
    for change, cause in [({"position_ids": [[0] * 5]}, "'position_ids'"), ({"input_ids": [[99] * 5]}, "id 99")]:
        np.savez(site.folder / "x.npz", **arrays | change)
        with pytest.raises(InvalidInputError, match=cause):
            load(site, "x.npz")


def test_chat_template_runs_only_from_the_operators_base_and_within_limits(site, monkeypatch):
    site.federate(site.build("gpt2"), clients="a")
    messages = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]

    def render(template, base=str(site.base)):
        (site.base / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "bos_token": "<s>"}))
        site.convert()
        return load(site, "x.json", messages, base)

    assert render(TEMPLATE).tolist() == [[[3, 30, 4, 5, 31, 6], [0, 0, 0, 0, 0, 1]]]
    with pytest.raises(InsufficientEvidenceError, match="runs none from the evidence"):
        render(TEMPLATE, base=None)
    with pytest.raises(InvalidInputError, match="SecurityError"):
        render("{{ messages.__class__.__base__.__subclasses__() }}")
    monkeypatch.setattr(chat, "_SECONDS", 0.3)
    with pytest.raises(InvalidInputError, match="ran for more than"):
        render("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")


def test_classifier_of_a_conversation_is_not_prompted_to_reply(site):
    site.federate(site.build("bert"), clients="a")
    (site.base / "chat_template.jinja").write_text("{{ messages[0].content }}{{ ' b' * add_generation_prompt }}")
    site.convert()
    assert load(site, "x.json", [{"role": "user", "content": "a"}], str(site.base))[0, 0].tolist() == [4]


def test_photo_goes_through_the_bases_own_processor(site):
    converted(site, "vit")
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8))
    photo.save(site.folder / "x.png")
    expected = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})(photo)["pixel_values"]
    np.testing.assert_array_equal(load(site, "x.png"), expected)
    with pytest.raises(InvalidInputError, match="is text"):
        load(site, "x.txt", "a")
    (site.base / "preprocessor_config.json").write_text('{"size": 99999}')
    with pytest.raises(InvalidInputError, match="more than 4096 pixels"):
        site.convert()


def test_chat_request_gives_the_prompt_that_the_library_makes(site):
    template = (
        "{% if tools is not none %}{{ tools[0].name }} {% endif %}{% if documents is not none %}x {% endif %}"
        "{% for m in messages %}{{ m.role }} {%+ generation %}{{ m.content or m.tool_calls[0] }} {% endgeneration -%}"
        "{% endfor %}assistant{% if enable_thinking is false %} n{% endif %}"
    )
    site.federate(site.build("gpt2"), clients="a")
    (site.base / "chat_template.jinja").write_text(template)
    site.convert()
    before = [{"role": "user", "content": "a"}, {"role": "assistant", "content": None, "tool_calls": ["c"]}]
    request = {"messages": [*before, {"role": "user", "content": [{"type": "text", "text": "b"}]}]}
    request |= {"tools": [{"name": "t"}], "chat_template_kwargs": {"enable_thinking": False}, "temperature": 0}
    library = transformers.PreTrainedTokenizerFast(tokenizer_file=str(site.base / "tokenizer.json"))
    expected = library.apply_chat_template(
        [*before, {"role": "user", "content": "b"}], request["tools"], chat_template=template, enable_thinking=False
    )
    assert load(site, "x.json", request, str(site.base))[0, 0].tolist() == expected["input_ids"]
    photo = {"role": "user", "content": [{"type": "text", "text": "b"}, {"type": "image_url"}]}
    for change, cause in [({"system": "a"}, "field 'system'"), ({"messages": [photo]}, "one text as its content")]:
        with pytest.raises(InvalidInputError, match=cause):
            load(site, "x.json", request | change, str(site.base))
