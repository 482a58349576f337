"""The command lines that give some findings again."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import PurePath

from pydantic import JsonValue

from flaudit.findings.schema import Step
from flaudit.methods.screening.settings import Screening
from flaudit.report.content import Incident
from flaudit.roundlog import RoundLog
from flaudit.stages.settings import Attribution, Detection, Inquiry, Judgement, Remedy
from flaudit.support.options import flag_of

REFERENCE = "REFERENCE"
"""Stands for the file of clean data, which a step knows only by its digest."""
_STAGES = ("similarity", "detect-rounds", "attribute", "repair")
_SETTINGS = (Inquiry, Judgement, Detection, Attribution, Remedy, Screening)
_OPTIONS = {field.name for group in _SETTINGS for field in fields(group)}


def commands_for(steps: Sequence[Step], incident: Incident, path: str, log: RoundLog) -> list[str]:
    """Return a command for each step that judged or wrote something. Each reads the output of the one before."""
    commands: list[str] = []
    known = {step.command: step.params for step in steps if step.command in (*_STAGES, "screen", "forget")}
    for command, params in known.items():
        words = ["flaudit", command, *[path] * (not commands)]
        if command == "similarity":
            words += [
                word for path in dict.fromkeys(one.path for one in incident.samples) for word in ("--sample", path)
            ]
        if command in _STAGES:  # A stream never makes a later stage import a factory.
            params = params | {"model": known.get("similarity", {}).get("model")}
        words += _options(params)
        if result := {"repair": incident.repair, "forget": incident.erasure}.get(command):
            target = PurePath(result.path or "model.safetensors")
            is_folder = log.run.pretrained and target.parent.name and target.stem in ("adapter_model", "model")
            words += ["--model-out", str(target.parent if is_folder else target)]
        commands.append(" ".join(map(_quoted, words)))
    return commands


def _options(params: dict[str, JsonValue]) -> Iterator[str]:
    for name, value in params.items():
        is_implied = name == "method" and value in ("default", "analyst")
        if name not in _OPTIONS or is_implied or value is None or value is False:
            continue
        yield flag_of(name)
        if value is not True:
            items = value if isinstance(value, list) else [REFERENCE if name == "reference" else value]
            yield ",".join(map(str, items))


def _quoted(word: str) -> str:
    """A page spells a control character out, so it must be one that the shell reads back."""
    if word.isprintable():
        return shlex.quote(word)
    spelled = (one if one.isprintable() and one not in "'\\" else f"\\U{ord(one):08x}" for one in word)
    return f"$'{''.join(spelled)}'"
