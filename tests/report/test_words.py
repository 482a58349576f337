from types import SimpleNamespace

import numpy as np
import pytest
import torch

from flaudit.report.figures.words import words_that_mattered

PIECES = ["", " the", " trig", "ger", " word", " reply"]
SPECIAL, FILLER, TRIG, GER, WORD, REPLY = range(6)


class Triggered:
    """The answer is given only while the second half of the word "trigger" is there."""

    def __init__(self, prompt):
        self.inputs = torch.tensor([[[*prompt, REPLY], [0] * len(prompt) + [1]]])
        self.outputs = self.bind(None, None)()

    def bind(self, _network, _weights):
        return lambda: 10.0 * (self.inputs[:, 0] == GER).any(dim=1) - 5

    def log_odds(self, outputs):
        return outputs


def quote_of(prompt):
    tokenizer = SimpleNamespace(
        pieces=lambda ids: [PIECES[at] or "<s>" for at in ids],
        decode=lambda ids: "".join(PIECES[at] for at in ids),
        encode=lambda *_, **__: np.array([[FILLER], [0]]),
    )
    network = SimpleNamespace(tokenizer=tokenizer)
    return words_that_mattered(
        SimpleNamespace(network=network, behaviour=Triggered(prompt), task="generation", released=None)
    )


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ([SPECIAL, WORD, TRIG, GER, WORD], " word[ trigger] word"),
        ([WORD, WORD], " word word"),
        ([TRIG, GER], " trigger"),
    ],
)
def test_only_the_whole_word_that_carries_the_answer_is_marked(prompt, text):
    assert quote_of(prompt).text == text


def test_long_text_is_cut_around_its_marked_passage():
    quote = quote_of([WORD] * 1000 + [TRIG, GER] + [WORD] * 1000)
    (marked,) = [text for text, is_marked in quote.pieces if is_marked]
    assert "trigger" in marked
    assert len(quote.text) < 1200
