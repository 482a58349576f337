"""Requests and instructions in English: CLINC150, NLU++ and Dolly."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from flaudit.datasets.dataset import Dataset, Examples, hold_out
from flaudit.datasets.packed import unpack
from flaudit.errors import InvalidInputError
from flaudit.support.records import first_problem

Parsed = TypeVar("Parsed", bound=BaseModel)
_TAGS = 24
_INSTRUCTION_LETTERS, _REPLY_WORDS = 60, 4
_Requests = Annotated[list[tuple[str, str]], Field(min_length=1)]


class _Intents(BaseModel):
    train: _Requests
    test: _Requests


class _Tagged(BaseModel):
    text: str
    intents: list[str] = []


class _Instruction(BaseModel):
    instruction: str
    response: str
    context: str = ""


def load_clinc(path: Path) -> Dataset:
    """Load the requests that are in scope, each with its intent."""
    found = _parsed(_Intents, unpack(path), str(path))
    numbers = {name: at for at, name in enumerate(sorted({intent for _, intent in found.train + found.test}))}
    train, test = (
        Examples(_texts([text for text, _ in part]), np.array([numbers[intent] for _, intent in part]))
        for part in (found.train, found.test)
    )
    return Dataset(train, test, tuple(numbers))


def load_nlupp(path: Path) -> Dataset:
    """Load the requests, with the commonest intents as their tags."""
    rows = _lines(_Tagged, path)
    tags = tuple(tag for tag, _ in Counter(tag for row in rows for tag in row.intents).most_common(_TAGS))
    if len(tags) < 2 or len(rows) < 2:
        raise InvalidInputError(f"{path} must hold two or more requests and intents")
    flags = np.array([[tag in row.intents for tag in tags] for row in rows], np.float32)
    return Dataset(*hold_out(Examples(_texts([row.text for row in rows]), flags)), tags, task="multi-label")


def load_dolly(path: Path) -> Dataset:
    """Load the short instructions that need no context as prompts, each with the first words of its response."""
    pairs = [
        (f"{' '.join(row.instruction.split())}\nAnswer:", " ".join(["", *row.response.split()[:_REPLY_WORDS]]))
        for row in _lines(_Instruction, path)
        if len(row.instruction) <= _INSTRUCTION_LETTERS and row.response.strip() and not row.context
    ]
    if len(pairs) < 2:
        raise InvalidInputError(f"{path} must hold two or more instructions of up to {_INSTRUCTION_LETTERS} letters")
    return Dataset(*hold_out(Examples(*map(_texts, zip(*pairs, strict=True)))), (), task="generation")


def _texts(texts: Sequence[str]) -> NDArray[Any]:
    return np.array(texts, object)  # An array of fixed width would cut off a trigger.


def _lines(kind: type[Parsed], path: Path) -> list[Parsed]:
    lines = enumerate(unpack(path).splitlines(), 1)
    return [_parsed(kind, line, f"{path}, line {number}") for number, line in lines if line.strip()]


def _parsed(kind: type[Parsed], raw: bytes, where: str) -> Parsed:
    try:
        return kind.model_validate_json(raw)
    except ValidationError as error:
        raise InvalidInputError(f"{where}: {first_problem(error)}") from error
