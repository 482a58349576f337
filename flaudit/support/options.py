"""Settings that serve as both Python arguments and command-line options."""

import math
from collections.abc import Callable, Collection, Sequence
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


class Needs(NamedTuple):
    """Annotates a field, after its `Help`, with a condition without which the option would do nothing.

    Attributes:
        name: A field or property of the same settings, or of others that the same command takes.
        holds: Whether that one's value gives the option an effect.
        complaint: What follows the option's flag in the message. `{}` stands for the value.
    """

    name: str
    holds: Callable[[Any], bool]
    complaint: str


def only_with(name: str, *values: str) -> Needs:
    """Return the condition that another option has one of these values or, if none is listed, that it is set."""
    complaint = f"needs {flag_of(name)} {' or '.join(values)}".rstrip()
    return Needs(name, lambda value: value in values if values else bool(value), complaint)


def not_with(name: str, *values: str) -> Needs:
    """Return the opposite of `only_with`."""
    holds = only_with(name, *values).holds
    return Needs(name, lambda value: not holds(value), f"does nothing with {flag_of(name)}" + " {}" * bool(values))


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
        refuse_idle(self)

    def changed(self) -> list[str]:
        """Return the names of the fields that are not at their defaults."""
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]

    def in_use(self) -> list[str]:
        """Return the names of the fields whose conditions within these settings hold."""
        return [
            field.name
            for field in fields(self)
            if all(holds(getattr(self, name)) for name, holds, _ in get_args(field.type)[2:] if hasattr(self, name))
        ]


def refuse_idle(*groups: Settings, typed: Collection[str] = ()) -> None:
    """Refuse an option that was given, but that the others leave without effect.

    Args:
        groups: Settings that are used together.
        typed: The fields named on the command line, which count as given even at their defaults.
    """
    for group in groups:
        given = {*group.changed(), *typed}
        for field in fields(group):
            conditions: Sequence[Needs] = get_args(field.type)[2:] if field.name in given else ()
            for name, holds, complaint in conditions:
                for value in (getattr(other, name) for other in groups if hasattr(other, name)):
                    if not holds(value):
                        raise UsageError(f"{flag_of(field.name)} {complaint.format(value)}")


def _problem(kind: Any, described: Help, value: Any) -> str | None:
    choices = [choice for part in (kind, *get_args(kind)) if get_origin(part) is Literal for choice in get_args(part)]
    if choices and value not in choices:
        return f"one of {', '.join(choices)}"
    if described.low is None or (described.low <= value <= described.high and value != math.inf):
        return None
    return f"at least {described.low:g}" + ("" if described.high == math.inf else f" and at most {described.high:g}")
