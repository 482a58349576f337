"""Texts and conversations as a transformer's inputs."""

import json
from collections.abc import Mapping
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

_VARIABLES, _OPTIONS = ("tools", "documents"), "chat_template_kwargs"
_SERVING = (  # They say how to draw and deliver a reply, and do not reach the prompt.
    *("frequency_penalty", "logprobs", "max_completion_tokens", "max_tokens", "metadata", "model", "n"),
    *("presence_penalty", "seed", "stop", "stream", "stream_options", "temperature", "top_k", "top_p", "user"),
)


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
        case {"messages": [_, *_] as listed, **rest}:
            messages = [_message(path, entry, is_last=at == len(listed)) for at, entry in enumerate(listed, 1)]
            has_reply = is_writer and len(messages) > 1 and messages[-1]["role"] == "assistant"
            request = _variables(path, rest) | {"messages": messages[:-1] if has_reply else messages}
            prompt = prompt_of(request, described, base)
            texts = [prompt, messages[-1]["content"]] if has_reply else [prompt]
            ids = [tokenizer.encode(part, is_bare=True)[0] for part in texts]
            row = np.stack([np.concatenate(ids), np.repeat(range(len(ids)), [*map(len, ids)])])
        case _:
            raise InvalidInputError(
                f"the sample {path} must hold only a list of messages, a chat request with such a list, "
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


def _message(path: Path, entry: Any, *, is_last: bool) -> dict[str, Any]:
    """Return a message as templates take it. Servers differ in how they would join several parts of a content."""
    match entry:
        case {"role": str(), "content": str()}:
            return dict(entry)
        case {"role": str(), "content": [{"type": "text", "text": str(text)}]}:
            return dict(entry) | {"content": text}
        case {"role": str(), "tool_calls": list()} if not is_last and entry.get("content") is None:
            return dict(entry)
    raise InvalidInputError(f"each message in the sample {path} needs a role, and one text as its content")


def _variables(path: Path, fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Return what else a chat request gives to the template. A field that may be another input is never dropped."""
    options = fields.get(_OPTIONS) or {}
    if other := fields.keys() - {*_VARIABLES, *_SERVING, _OPTIONS}:
        raise InvalidInputError(
            f"the sample {path} has the field {min(other)!r}, which flaudit cannot give to the model; "
            "remove it if the model never saw it, or else save the prompt as the model received it in a .txt file"
        )
    if not isinstance(options, dict):
        raise InvalidInputError(f"{_OPTIONS} in the sample {path} must be an object")
    return options | {name: fields[name] for name in _VARIABLES if name in fields}
