"""Each stage's methods, by their names under `--method`. A method's libraries load only when it is used."""

from pkgutil import resolve_name
from typing import Any

DETECTORS = {
    "default": "influence.records:judge_rounds",
    "ensemble": "ensemble:judge_rounds",
    "faa-dl": "filters:faa_dl_rounds",
    "krum": "filters:krum_rounds",
}
ATTRIBUTORS = {
    "default": "influence.records:judge_clients",
    "co-occurrence": "cooccurrence:judge_clients",
    "faa-dl": "filters:faa_dl_clients",
    "krum": "filters:krum_clients",
    "flforensics": "flforensics:judge_clients",
    "protoken": "protoken:judge_clients",
}
REPAIRERS = {
    "default": "removal.candidates:default_candidates",
    "subtract": "unlearning:subtracted",
    "rollback": "unlearning:rolled_back",
    "fast-fedul": "unlearning:fast_fedul_corrected",
    "distil": "unlearning:distilled",
}
FOLLOWS = {"co-occurrence": "ensemble", "faa-dl": "faa-dl", "krum": "krum", "subtract": "co-occurrence"}
"""The same authors' method for the stage before, which runs if that stage has not. Otherwise the default does."""


def load(table: dict[str, str], name: str) -> Any:
    """Return a method's function."""
    return resolve_name(f"{__package__}.{table[name]}")
