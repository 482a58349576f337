"""Options that commands share, and settings classes turned into options."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import Field, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from flaudit.errors import UsageError
from flaudit.stages.settings import parse_rounds
from flaudit.support.options import flag_of, parts_of, refuse_idle

Input = Annotated[
    Path | None,
    typer.Argument(
        metavar="[LOG|FINDINGS]",
        help="A round log or a saved stream; absent or - reads standard input.",
        readable=False,
    ),
]
Log = Annotated[Path, typer.Argument(metavar="LOG", help="A round log, in either container.", readable=False)]
LogOutput = Annotated[
    Path, typer.Option("--output", "-o", help="The new log: HDF5 if it ends in .h5, else a directory.")
]
Json = Annotated[bool, typer.Option("--json", help="Write the stream even on a terminal.")]
PlainJson = Annotated[bool, typer.Option("--json", help="Write one JSON object even on a terminal.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw the figures: .svg, .png or .pdf.")]
Force = Annotated[bool, typer.Option("--force", help="Replace outputs that exist.")]
FailOnFindings = Annotated[
    bool,
    typer.Option("--fail-on-findings", help="Exit with 10 if anything is flagged, and with 4 if inconclusive."),
]


def _split(texts: Sequence[str]) -> list[str]:
    return [item.strip() for text in texts for item in text.split(",")]


_OUTPUTS = ("output", "model_out", "plot", "key_out", "trigger_out")
_LISTS: dict[Any, tuple[Any, Callable[[Any], Any]]] = {
    Sequence[Path]: (list[Path] | None, lambda paths: tuple(paths or ())),
    Sequence[str] | None: (list[str] | None, lambda texts: _split(texts) if texts else None),
    Sequence[int] | None: (list[str] | None, lambda texts: parse_rounds(_split(texts)) if texts else None),
}


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Return the command with each settings parameter replaced by one option for each of its fields.

    A parameter of the type `Annotated[Settings, "name"]` leaves out a field that the command has no use for.
    """
    own = inspect.signature(command).parameters
    groups: dict[str, tuple[Any, list[Field[Any]]]] = {}
    for name, parameter in own.items():
        group, *unused = get_args(parameter.annotation) or [parameter.annotation]
        if is_dataclass(group):
            groups[name] = group, [field for field in fields(group) if field.name not in unused]
    parameters = [inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)]
    for name, parameter in own.items():
        parameters += map(_option, groups[name][1]) if name in groups else [parameter]

    @wraps(command)
    def run(context: typer.Context, **given: Any) -> None:
        typed = [name for name in given if (source := context.get_parameter_source(name)) and source.name != "DEFAULT"]
        settings = {
            name: group(**{field.name: _value(field, given.pop(field.name)) for field in offered})
            for name, (group, offered) in groups.items()
        }
        refuse_idle(*settings.values(), typed=typed)
        outputs = [given[name] for name in _OUTPUTS if name in given]
        if given.get("force") and not any(outputs):
            raise UsageError("--force does nothing without a file to write")
        command(**given, **settings)

    keyword_only = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    run.__signature__ = inspect.Signature(keyword_only)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _option(field: Field[Any]) -> inspect.Parameter:
    kind, described = parts_of(field)
    # Unreadable files are left to fail where they are opened, with the status for that.
    option = typer.Option(flag_of(field.name), help=described.text, metavar=described.metavar, readable=False)
    kind, default = (_LISTS[kind][0], None) if kind in _LISTS else (kind, field.default)
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def _value(field: Field[Any], given: Any) -> Any:
    kind, _ = parts_of(field)
    return _LISTS[kind][1](given) if kind in _LISTS else given
