"""The command lines that give some findings again."""

import shlex
from collections.abc import Iterator
from dataclasses import fields
from pathlib import PurePath

from pydantic import JsonValue

from flaudit.findings import Findings
from flaudit.findings.schema import Erasure, Repair, Sample, Step
from flaudit.methods.screening.settings import Screening
from flaudit.roundlog import RoundLog
from flaudit.stages.settings import Attribution, Detection, Inquiry, Judgement, Remedy
from flaudit.support.options import flag_of

REFERENCE = "REFERENCE"
"""Stands for the file of clean data, which a step knows only by its digest."""
_STAGES = ("similarity", "detect-rounds", "attribute", "repair")
_COMMANDS = (*_STAGES, "screen", "forget")
_SETTINGS = (Inquiry, Judgement, Detection, Attribution, Remedy, Screening)
_OPTIONS = {field.name for group in _SETTINGS for field in fields(group)} | {"trigger_out"}


def standing_steps(findings: Findings) -> list[Step]:
    """Return the steps that judged or wrote something, and are not outdated."""
    commands = dict.fromkeys(step.command for step in findings.ever(Step) if step.command in _COMMANDS)
    return [step for step in map(findings.step, commands) if step]


def commands_for(findings: Findings, log: RoundLog) -> list[str]:
    """Return a command for each of those steps. Each reads the output of the one before."""
    commands: list[str] = []
    known = {step.command: step.params for step in standing_steps(findings)}
    for command, params in known.items():
        words = ["flaudit", command, *[findings.header.log.path] * (not commands)]
        if command == "similarity":
            paths = dict.fromkeys(sample.path for sample in findings.each(Sample))
            words += [word for path in paths for word in ("--sample", path)]
        if command in _STAGES:  # A stream never makes a later stage import a factory.
            params = params | {"model": known.get("similarity", {}).get("model")}
        words += _options(params)
        if command in ("repair", "forget"):
            results = findings.of(Repair) if command == "repair" else findings.of(Erasure)
            target = PurePath(next((one.path for one in results if one.path), "model.safetensors"))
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
