"""Hugging Face transformers and their LoRA adapters, as data.

Nothing here calls `from_pretrained`, which imports and downloads what a configuration tells it to.
The libraries take seconds to import, so these functions load them only for a model that is theirs.
"""

import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flaudit.errors import InsufficientEvidenceError
from flaudit.model.huggingface.base import ADAPTER_CONFIG, first_with, model_config
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import NO_GRAPH

if TYPE_CHECKING:
    from flaudit.model.huggingface.intake import PretrainedIntake


class UnlistedError(InsufficientEvidenceError):
    """The model is not one that flaudit can build from a configuration."""


def check_installed() -> None:
    """Say how to get the libraries, before a module that imports them is loaded."""
    if not (find_spec("transformers") and find_spec("peft")):
        raise UnlistedError("a Hugging Face model needs the extra hf, from pip install 'flaudit[hf]'")


def pretrained_in(
    folders: Sequence[Path], base: str | None, first: Mapping[str, AnyArray], facts: dict[str, Any]
) -> "PretrainedIntake | None":
    """Describe a run from the configuration beside its first checkpoint.

    Returns:
        None if there is none, or if flaudit cannot build such a model. The source in `facts` then says why.
    """
    if not (base or first_with(ADAPTER_CONFIG, folders) or model_config(folders)):
        return None
    try:
        check_installed()
        from flaudit.model.huggingface.intake import PretrainedIntake
        from flaudit.model.huggingface.origin import Origin

        return PretrainedIntake(Origin.of_folders(folders, base), first, facts)
    except UnlistedError as error:
        if base:
            raise UnlistedError(f"{error}; use --model and --example in place of --base") from error
        facts["source"] |= {NO_GRAPH: str(error)}
        return None


def pretrained_of(
    module: object, base: str | None, first: Mapping[str, AnyArray], facts: Mapping[str, Any]
) -> "PretrainedIntake | None":
    """Describe a run from its live module, or return None if that is no Hugging Face model.

    Raises:
        UnlistedError: It is one that flaudit cannot build.
    """
    kinds = {"transformers": "PreTrainedModel", "peft": "PeftModel"}
    if not any(name in sys.modules and isinstance(module, getattr(sys.modules[name], kinds[name])) for name in kinds):
        return None
    check_installed()
    from flaudit.model.huggingface.intake import PretrainedIntake
    from flaudit.model.huggingface.origin import Origin

    return PretrainedIntake(Origin.of_module(module, base), first, facts)
