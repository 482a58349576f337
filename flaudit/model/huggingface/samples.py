"""Texts and conversations as a transformer's inputs."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from flaudit.errors import InvalidInputError
from flaudit.model.huggingface.chat import prompt_of
from flaudit.model.huggingface.rows import checked_rows
from flaudit.model.huggingface.text import MAX_TEXT_BYTES, Tokenizer
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import Pretrained
from flaudit.support.tables import read_text


def load_text(path: Path, described: Pretrained, base: str | None) -> AnyArray:
    """Return a batch of one: the whole of a .txt file, or the chat messages or the pair of texts in a .json file."""
    text, tokenizer, is_writer = read_text(path, MAX_TEXT_BYTES), Tokenizer(described, base), described.generates
    if not text.strip():
        raise InvalidInputError(f"the sample {path} holds no text")
    contents = {"text": text} if path.suffix.lower() == ".txt" else _parsed(path, text)
    match {"messages": contents} if isinstance(contents, list) else contents:
        case {"text": str(first), **rest} if not rest:
            row = tokenizer.encode(first)
            row[1] *= not is_writer  # Some tokenizers give one text the type 1, which here marks a reply.
        case {"text": str(first), "text_pair": str(second), **rest} if not rest and not is_writer:
            row = tokenizer.encode(first, second)
            row[1] *= described.config.get("type_vocab_size") not in (None, 0, 1)
        case {"messages": [_, *_] as messages, **rest} if not rest and all(map(_is_message, messages)):
            has_reply = is_writer and len(messages) > 1 and messages[-1]["role"] == "assistant"
            prompt = prompt_of(messages[:-1] if has_reply else messages, described, base)
            texts = [prompt, messages[-1]["content"]] if has_reply else [prompt]
            ids = [tokenizer.encode(part, is_bare=True)[0] for part in texts]
            row = np.stack([np.concatenate(ids), np.repeat(range(len(ids)), [*map(len, ids)])])
        case _:
            raise InvalidInputError(
                f"the sample {path} must hold only a list of messages, each with a role and a text as its content, "
                "or for a classifier an object with a text and a text_pair"
            )
    return checked_rows(row[None], described, f"the sample {path}")


def _parsed(path: Path, text: str) -> Any:
    try:
        contents = json.loads(text)
        json.dumps(contents, ensure_ascii=False).encode()  # JSON can spell half of a character.
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"the sample {path} is damaged or not JSON: {error}") from error
    return contents


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
