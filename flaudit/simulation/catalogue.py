"""The attacks and the models, by their names on the command line. Each is imported when it is used."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal

_CHEATS = (
    *("sign-flip", "scaling", "noise", "alie", "ipm", "min-max", "min-sum", "fang-krum", "fang-trimmed-mean"),
    *("flipped-labels", "free-rider-zero", "free-rider-noise", "free-rider-replay", "mimic", "inflated-weight"),
)
ATTACKS = {
    "none": "attacks.plan:NoAttack",
    "cba": "attacks.plan:Plan",
    "dba": "attacks.patterns:Distributed",
    "blended": "attacks.patterns:Blended",
    "optimised": "attacks.patterns:Optimised",
    "edge-case": "attacks.semantic:EdgeCase",
    "label-flip": "attacks.semantic:LabelFlip",
    "neurotoxin": "attacks.stealthy:Neurotoxin",
    "constrain": "attacks.stealthy:ConstrainAndScale",
    "replacement": "attacks.schedules:Replacement",
    "crowd": "attacks.schedules:Crowd",
    "two": "attacks.schedules:TwoGroups",
    "unlearn": "attacks.stealthy:Unlearning",
    "evasive": "attacks.stealthy:Evasive",
    **dict.fromkeys(_CHEATS, "attacks.cheating:Cheating"),
}
"""Subclasses of `Plan`."""
ARCHITECTURES = {
    "cnn": "models.classifiers:cnn",
    "mlp": "models.classifiers:mlp",
    "tiny": "models.classifiers:tiny",
    "resnet": "models.classifiers:resnet",
    "unet": "models.unet:unet",
    "niser": "models.niser:niser",
}
"""Functions that take the data set and the federation, and return a `Model`."""
PRETRAINED = "models.transformer:Transformer"
"""The same, for a federation with a base."""

if TYPE_CHECKING:
    AttackKind = str
    ArchitectureName = str
else:
    AttackKind, ArchitectureName = Literal[*ATTACKS], Literal[*ARCHITECTURES]


def imported(entry: str) -> Any:
    """Return what an entry of a table names."""
    return resolve_name(f"{__package__}.{entry}")
