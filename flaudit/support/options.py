"""Settings that serve as both Python arguments and command-line options."""

import math
from collections.abc import Sequence
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from flaudit.errors import UsageError


class Help(NamedTuple):
    """Annotates a dataclass field with its description and, for a number, its closed range."""

    text: str
    low: float | None = None
    high: float = math.inf
    metavar: str | None = None


def flag_of(name: str) -> str:
    """Return a field's name as it is typed on the command line."""
    return "--" + name.rstrip("_").replace("_", "-")


def parts_of(field: Field[Any]) -> tuple[Any, Help]:
    """Return a field's type and its description."""
    annotation: Any = field.type
    return annotation.__origin__, annotation.__metadata__[0]


@dataclass(frozen=True)
class Settings:
    """The base of each group of settings. A path may be given as a string, and one item without a list."""

    def __post_init__(self) -> None:
        for field in fields(self):
            kind, described = parts_of(field)
            value = getattr(self, field.name)
            if value is None:
                continue
            if kind == Path | None:
                object.__setattr__(self, field.name, Path(value))
            elif kind == Sequence[Path]:
                paths = [value] if isinstance(value, str | Path) else value
                object.__setattr__(self, field.name, tuple(map(Path, paths)))
            elif kind == Sequence[str] | None:  # Taken letter by letter, "17" would name clients 1 and 7.
                object.__setattr__(self, field.name, tuple(map(str, [value] if isinstance(value, str) else value)))
            elif problem := _problem(kind, described, value):
                raise UsageError(f"{flag_of(field.name)} must be {problem}, not {value!r}")


def _problem(kind: Any, described: Help, value: Any) -> str | None:
    choices = [choice for one in (kind, *get_args(kind)) if get_origin(one) is Literal for choice in get_args(one)]
    if choices and value not in choices:
        return f"one of {', '.join(choices)}"
    if described.low is None or (described.low <= value <= described.high and value != math.inf):
        return None
    return f"at least {described.low:g}" + ("" if described.high == math.inf else f" and at most {described.high:g}")
