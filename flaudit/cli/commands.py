"""The commands, by job and with an example each, as `--help` shows them."""

import inspect
from collections.abc import Callable
from typing import Any

from typer.core import TyperCommand, TyperGroup

from flaudit.cli.attribute import attribute
from flaudit.cli.compliance_report import compliance_report
from flaudit.cli.convert import convert
from flaudit.cli.detect_rounds import detect_rounds
from flaudit.cli.disclose import disclose
from flaudit.cli.evaluate import evaluate
from flaudit.cli.forget import forget
from flaudit.cli.info import info
from flaudit.cli.investigate import investigate
from flaudit.cli.repair import repair
from flaudit.cli.screen import screen
from flaudit.cli.similarity import similarity
from flaudit.cli.simulate import simulate
from flaudit.cli.stealth import stealth
from flaudit.cli.triage import triage
from flaudit.cli.validate import validate

JOBS: dict[str, dict[Callable[..., None], str]] = {
    "Handle an incident": {
        investigate: "log.h5 --sample trap.pt -o case/",
        triage: "log.h5 --sample a.png --sample b.png",
        compliance_report: "case/findings.jsonl -o report.md",
        disclose: "case/findings.jsonl --client 17 -o bundle/",
    },
    "Look after a federation": {
        screen: "log --fail-on-findings",
        forget: "log.h5 --clients 17 --model-out without.safetensors",
    },
    "Run one stage of an investigation": {
        similarity: "log.h5 --sample trap.pt > 1.jsonl",
        detect_rounds: "log.h5 --sample trap.pt",
        attribute: "log.h5 --sample trap.pt",
        repair: "case/findings.jsonl --model-out fixed.pt",
    },
    "Prepare and check a log": {
        convert: "saved/ --preset flower -o log.h5",
        validate: "log.h5",
        info: "log.h5",
    },
    "Study attacks and methods": {
        simulate: "-o log.h5 --trap trap.pt",
        evaluate: "case/findings.jsonl --truth truth.json",
        stealth: "case/findings.jsonl --plot stealth.svg",
    },
}
"""Each command's function, and the arguments of its example."""


def name_of(command: Callable[..., None]) -> str:
    """Return a command's name as it is typed."""
    return command.__name__.replace("_", "-")


def example_of(command: Callable[..., None], arguments: str) -> str:
    """Return an example as a paragraph of help, which the mark before it keeps from being wrapped."""
    return f"\b\nExample:\n  flaudit {name_of(command)} {arguments}"


class Program(TyperGroup):
    """Lists the commands by job."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Write each command's example above its purpose."""
        for job, commands in JOBS.items():
            with formatter.section(job):
                for command, arguments in commands.items():
                    formatter.write_text(f"flaudit {name_of(command)} {arguments}")
                    formatter.write(f"      {inspect.getdoc(command)}\n")


class Command(TyperCommand):
    """Help as plain text."""

    def get_help(self, ctx: Any) -> str:
        """Undo the escapes that Typer adds whenever rich is installed, even where it is not used."""
        return super().get_help(ctx).replace("\\[", "[")
