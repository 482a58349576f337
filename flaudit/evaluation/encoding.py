"""From a data set's inputs to a model's."""

import re
import zlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from flaudit.datasets import Examples
from flaudit.errors import InvalidInputError
from flaudit.roundlog.schema import Input, Pretrained, Run

if TYPE_CHECKING:
    from flaudit.model.huggingface.text import Tokenizer

WORD_COLUMNS = 512


class Encoding:
    """A Hugging Face model gets tokens, or photos of its own size and scale. Any other gets a text's hashed words."""

    def __init__(self, run: Run | None = None) -> None:
        self._run = run

    def __call__(self, inputs: NDArray[Any]) -> NDArray[Any]:
        """Return a batch as the model takes it."""
        if self._run is None or self._run.pretrained is None:
            return _hashed_words(inputs) if inputs.dtype == object else inputs
        if (inputs.dtype == object) != self._described.reads_text:
            raise InvalidInputError(f"the data does not suit a model with a {self._described.head} head")
        return self.rows(inputs, [[]] * len(inputs)) if inputs.dtype == object else _photos(inputs, self._run.input)

    def rows(self, texts: Iterable[str], replies: Sequence[Sequence[int]]) -> NDArray[np.int64]:
        """Return texts, each followed by the tokens of its reply, in the form that `PretrainedFunction` describes."""
        from flaudit.model.huggingface.rows import checked_rows, stacked  # Deferred, as below: they need torch.

        prompts = (self.tokenizer.encode(text)[0].tolist() for text in texts)
        pairs = zip(prompts, replies, strict=True)
        rows = [np.array([[*prompt, *reply], [0] * len(prompt) + [1] * len(reply)]) for prompt, reply in pairs]
        return checked_rows(stacked(rows), self._described, "a text of the data set")

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        """That of a Hugging Face model."""
        from flaudit.model.huggingface.text import Tokenizer

        return Tokenizer(self._described)

    @cached_property
    def ends(self) -> list[int]:
        """The tokens that end a reply."""
        from flaudit.model.huggingface.rows import end_tokens

        return end_tokens(self._described)

    @property
    def _described(self) -> Pretrained:
        if self._run is None or self._run.pretrained is None:
            raise InvalidInputError("only a Hugging Face model can reply to a prompt")
        return self._run.pretrained


def as_taken(examples: Examples, run: Run, what: str) -> Examples:
    """Return test examples in the shape and type that a log's model takes, unless `Encoding` sees to that."""
    from flaudit.model.samples import as_inputs

    if run.pretrained is not None:
        return examples
    inputs = as_inputs(Encoding()(examples.inputs), run.input, what)
    return examples if examples.inputs.dtype == object else examples._replace(inputs=inputs)


def _hashed_words(texts: NDArray[Any]) -> NDArray[np.float32]:
    columns = np.zeros((len(texts), WORD_COLUMNS), np.float32)
    for row, text in zip(columns, texts, strict=True):
        row[[zlib.crc32(word.encode()) % WORD_COLUMNS for word in re.findall(r"\w+", text.casefold())]] = 1
    return columns


def _photos(images: NDArray[np.float32], taken: Input | None) -> NDArray[np.float32]:
    import torch

    if taken is None or taken.preprocessing is None:
        raise InvalidInputError("the model has no image processor; its folder needs a preprocessor_config.json")
    if images.ndim != 4 or images.shape[1] not in (1, taken.shape[0]):
        raise InvalidInputError(f"the model takes photos, and the data has inputs of shape {list(images.shape[1:])}")
    resized = torch.nn.functional.interpolate(torch.from_numpy(images), taken.shape[1:], mode="bilinear").numpy()
    mean, std = (
        np.array(part, np.float32)[:, None, None] for part in (taken.preprocessing.mean, taken.preprocessing.std)
    )
    return np.asarray((resized - mean) / std)
