"""The settings of `forget`. Each field is also a command-line option."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from flaudit.stages.settings import ModelFactory
from flaudit.support.options import Help, Settings, only_with


@dataclass(frozen=True, kw_only=True)
class Departure(Settings):
    """Who is to be forgotten, and by which model."""

    clients: Annotated[Sequence[str] | None, Help("The clients to forget, such as 17,23.", metavar="LIST")] = None
    released: Annotated[int | None, Help("Round of the deployed model (the last).", 0, metavar="ROUND")] = None
    reference: Annotated[Path | None, Help("Ordinary inputs that are not theirs; optional.")] = None
    trust_scale: Annotated[bool, Help("Take those inputs to be on the model's scale."), only_with("reference")] = False
    task: Annotated[
        Literal["classification", "multi-label", "regression", "segmentation", "generation"] | None,
        Help("What the model's outputs mean, for a log that does not say."),
    ] = None
    model: ModelFactory = None
    base: Annotated[
        str | None, Help("A Hugging Face model's frozen base, if not where the log says.", metavar="DIR|NAME")
    ] = None
    device: Annotated[str, Help("Where the model runs: cpu, cuda or cuda:N.", metavar="NAME")] = "cpu"
