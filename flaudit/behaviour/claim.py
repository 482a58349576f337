"""What the user says of the samples. It needs no torch, since every stage must know the question."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from flaudit.errors import UsageError
from flaudit.roundlog.schema import Run
from flaudit.support.digests import file_sha256

WITH_EXPECTED = ("multi-label", "regression", "segmentation")


@dataclass(frozen=True)
class Claim:
    """The part of a question that is neither a sample nor a round. Each field is None unless it was given.

    Attributes:
        task: What the model's outputs mean.
        expected: What the model should have said, as it was typed: numbers, names or a file's path.
        expected_sha256: The digest of that file, if it is one.
        answer: The generated reply under inquiry.
        names: What the log calls the model's outputs, once `about` has added them.
    """

    task: str | None = None
    expected: str | None = None
    expected_sha256: str | None = None
    answer: str | None = None
    names: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def recorded(cls, params: Mapping[str, object]) -> Self:
        """Read back what `params` wrote."""
        texts = (params.get(name) for name in ("task", "expected", "expected_sha256", "answer"))
        task, expected, digest, answer = (text if isinstance(text, str) else None for text in texts)
        return cls(task, expected, digest, answer)

    @property
    def params(self) -> dict[str, str]:
        """The fields that were given, for the step that records the question."""
        return {name: value for name, value in vars(self).items() if isinstance(value, str)}

    @property
    def key(self) -> list[str | None]:
        """All that identifies it. A file that has moved is still the same."""
        return [self.task, self.expected_sha256 or self.expected, self.answer]

    @property
    def file(self) -> Path | None:
        """The file that holds the expected answer, if one does."""
        return Path(self.expected) if self.expected and self.expected_sha256 else None

    @property
    def may_be_right(self) -> bool:
        """Whether honest data can hold the very answer under inquiry, as it can a reply but not a wrong label."""
        return self.task == "generation"

    def amended(self, task: str | None, expected: str | None, answer: str | None) -> Self:
        """Return the claim with whichever of these are given in place of its own."""
        claim = replace(self, task=task or self.task, answer=self.answer if answer is None else answer)
        if expected is None:
            return claim
        is_file = Path(expected).suffix and os.path.isfile(expected)  # noqa: PTH113 - Path raises for a long list.
        return replace(claim, expected=expected, expected_sha256=file_sha256(Path(expected)) if is_file else None)

    def about(self, run: Run) -> Self:
        """Return the claim with what the log says, and refuse one that does not fit the task."""
        if self.task and run.task and self.task != run.task:
            raise UsageError(f"--task says {self.task}, but the log says that its task is {run.task}")
        task = self.task or run.task
        for flag, value, tasks in (
            ("--expected", self.expected, WITH_EXPECTED),
            ("--answer", self.answer, ("generation",)),
        ):
            if value is not None and task not in tasks:
                cause = f"the task is {task}" if task else "the log states no task; say which with --task"
                raise UsageError(f"{flag} is for {' or '.join(tasks)}, but {cause}")
        if self.expected is None and task in WITH_EXPECTED:
            raise UsageError(f"the task is {task}, so --expected must say what the model should have answered")
        return replace(self, task=task, names=run.class_names or ())
