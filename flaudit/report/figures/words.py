"""The words of a text on which the model's answer rests, for any task: each is replaced in turn."""

from copy import copy

import numpy as np
import torch

from flaudit.behaviour.probe import Probe
from flaudit.model.huggingface.rows import MASKED
from flaudit.report.blocks import Quote

_MAX_PASSAGES, _MAX_RUNS, _MAX_SHOWN = 24, 256, 600
_FILLER = " the"  # Leaving a word out would move all the later ones, which can change an answer by itself.
_LEAST_FALL = 1.0  # In log-odds. Less is no reason to point at a word.


def words_that_mattered(probe: Probe) -> Quote:
    """Return the first sample's text, marked where replacing a word lowers the answer's log-odds most."""
    tokenizer, inputs = probe.network.tokenizer, probe.behaviour.inputs
    ids, segments = inputs[0].numpy()
    places = np.flatnonzero((ids != MASKED) & ((segments == 0) | (probe.task != "generation")))
    pieces = dict(zip(places.tolist(), tokenizer.pieces(ids[places].tolist()), strict=True))
    shown = [at for at in pieces if tokenizer.decode([ids[at]])]  # Special tokens stay in, and are not shown.
    starts = [index for index, at in enumerate(shown) if index == 0 or pieces[at][:1].isspace()]
    count = max(1, min(len(starts), _MAX_PASSAGES, _MAX_RUNS // len(inputs)))
    passages = np.split(np.array(shown, int), [starts[at * len(starts) // count] for at in range(1, count)])
    falls = np.zeros(count)
    if count > 1:
        whole = float(probe.behaviour.log_odds(probe.behaviour.outputs)[0])
        released = probe.released
        falls = whole - np.array([_log_odds_without(probe, released, passage.tolist()) for passage in passages])
    marks = (falls >= max(_LEAST_FALL, falls.max() / 2)).tolist()
    texts = ["".join(pieces[at] for at in passage).replace("\n", " ") for passage in passages]
    if sum(map(len, texts)) > _MAX_SHOWN:  # Any part of a marked passage may be what matters, so the first is whole.
        kept = marks.index(True) if any(marks) else None
        texts = [text if at == kept else _cut(text, _MAX_SHOWN // count) for at, text in enumerate(texts)]
    unit = "word" if count == len(starts) else "passage"
    caption = f"No single {unit} of this text carries the answer." * (count > 1)
    if any(marks):
        caption = (
            f"Each {unit} was replaced by a neutral one in turn, and the answer weakened most without what is marked. "
            "Every answer rests on some words, so that alone shows no trigger."
        )
    return Quote(list(zip(texts, marks, strict=True)), caption)


def _log_odds_without(probe: Probe, released: torch.Tensor, places: list[int]) -> float:
    behaviour, filler = copy(probe.behaviour), probe.network.tokenizer.encode(_FILLER, is_bare=True)[0]
    behaviour.inputs = behaviour.inputs.clone()
    behaviour.inputs[0, 0, places] = int(filler[-1]) if len(filler) else 0
    with torch.no_grad():
        return float(behaviour.log_odds(behaviour.bind(probe.network, released)())[0])


def _cut(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[:room]}\N{HORIZONTAL ELLIPSIS}"
