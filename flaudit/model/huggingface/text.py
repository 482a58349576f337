"""Between text and token ids."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tokenizers

from flaudit.errors import FlauditError, InsufficientEvidenceError, InvalidInputError
from flaudit.model.huggingface.base import first_with, require_base
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import Pretrained
from flaudit.support.tables import read_text

MAX_TEXT_BYTES = 2**18
_MAX_TOKENIZER_BYTES = 48 * 2**20


def tokenizer_json(folders: Iterable[Path]) -> str | None:
    """Return the nearest tokenizer.json, which is data alone, without padding or truncation."""
    if (path := first_with("tokenizer.json", folders)) is None:
        return None
    with _tokenizing(f"{path} is damaged"):
        return str(_parsed(read_text(path, _MAX_TOKENIZER_BYTES)).to_str())


class Tokenizer:
    """A log's tokenizer, or else that of the base that the operator gave."""

    def __init__(self, described: Pretrained, base: str | None = None) -> None:
        stored = described.tokenizer or (base and tokenizer_json([require_base(base, None)]))
        if not stored:
            raise InsufficientEvidenceError(
                "the log holds no tokenizer. Save the clients' own, with any tokens that they added, into the first "
                "global model's folder with its save_pretrained, and convert again; or pass as --base the model that "
                "they started from, with that tokenizer.json in its folder"
            )
        with _tokenizing("the log's tokenizer is damaged"):
            self._tokenizer = _parsed(stored)

    def encode(self, text: str, second: str | None = None, *, is_bare: bool = False) -> AnyArray:
        """Return the ids and the segments of a text or a pair, with the model's special tokens unless it is bare."""
        with _tokenizing("the log's tokenizer fails on the text"):
            bare = self._tokenizer.encode(text, second, add_special_tokens=False)
            whole = self._tokenizer.encode(text, second)
        # A prompt that was copied from a chat template already starts with the token that would be added.
        is_marked = bool(bare.ids) and whole.special_tokens_mask[0] and whole.ids[0] == bare.ids[0]
        chosen = bare if is_bare or is_marked else whole
        return np.array([chosen.ids, chosen.type_ids], np.int64).reshape(2, -1)

    def decode(self, ids: Sequence[int], *, with_special: bool = False) -> str:
        """Return the text of some tokens."""
        with _tokenizing("the log's tokenizer fails on the model's tokens"):
            return str(self._tokenizer.decode([int(token) for token in ids], skip_special_tokens=not with_special))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Return the text that each token adds, for showing them side by side."""
        pairs = ((ids[max(0, at - 1) : at], ids[max(0, at - 1) : at + 1]) for at in range(len(ids)))
        texts = ([self.decode(part, with_special=True) for part in pair] for pair in pairs)
        return [both.removeprefix(before) for before, both in texts]


def _parsed(text: str) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(text)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


@contextmanager
def _tokenizing(failure: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # The library raises plain Exception, and a panic is not even that.
        is_theirs = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if not is_theirs or isinstance(error, FlauditError | OSError):
            raise
        raise InvalidInputError(f"{failure}: {error}") from error
