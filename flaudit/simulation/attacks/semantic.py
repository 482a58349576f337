"""Attacks without a pattern, on the inputs of one class."""
# Plan describes each method.
# ruff: noqa: D102

from flaudit.errors import UsageError
from flaudit.evaluation.truth import Backdoor
from flaudit.simulation.attacks.plan import Plan


class LabelFlip(Plan):
    """Ordinary inputs of the source class get the attackers' label."""

    ignores = ("trigger_size", "trigger_offset", "opacity", "phrase")
    takes: tuple[str, ...] = ("values", "texts")
    needs_classes = True

    def trigger(self) -> Backdoor:
        if self.source == self.target:
            raise UsageError("--source and --target must differ")
        return Backdoor(target=self.target, source=self.source)


class EdgeCase(LabelFlip):
    """Only those that are upside down do, which no honest client holds."""

    takes = ("values",)

    def trigger(self) -> Backdoor:
        return super().trigger().model_copy(update={"reversed": True})
