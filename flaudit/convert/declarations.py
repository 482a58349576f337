"""What the operator declared about a run, as the log's records."""

import unicodedata
from collections.abc import Mapping

from flaudit.aggregation import Aggregation
from flaudit.convert.settings import Conversion
from flaudit.errors import UsageError
from flaudit.roundlog.schema import Preprocessing


def aggregation_of(settings: Conversion, known: Aggregation = Aggregation()) -> Aggregation:
    """Return the server's rule: what is known, with each option that was given in its place."""
    if settings.rule == "trimmed-mean" and settings.trim is None:
        raise UsageError("--rule trimmed-mean needs --trim")
    if settings.clip is not None and settings.rule in ("median", "trimmed-mean"):
        raise UsageError("clipping can be replayed only under the mean; use --rule unknown")
    given = {
        "rule": settings.rule,
        "trim": settings.trim,
        "clip_norm": settings.clip,
        "noise_std": settings.noise,
        "learning_rate": settings.server_lr,
        "momentum": settings.server_momentum,
        "optimizer": None if settings.server_momentum is None else "momentum" if settings.server_momentum else "sgd",
    }
    declared = {name: value for name, value in given.items() if value is not None}
    return Aggregation.model_validate(known.model_dump() | declared)


def preprocessing_of(settings: Conversion) -> Preprocessing | None:
    """Return how images become inputs, if the operator said."""
    given = {name: values for name in ("mean", "std") if (values := getattr(settings, name))}
    try:
        return Preprocessing.model_validate(given) if given else None
    except ValueError as error:
        raise UsageError("--mean and --std take numbers, separated by commas, and --std must be above 0") from error


def aliases_of(settings: Conversion) -> Mapping[str, str]:
    """Return the name for each id that has one."""
    pairs = [unicodedata.normalize("NFC", text).rpartition("=")[::2] for text in settings.alias or ()]
    if not all(all(pair) for pair in pairs):
        raise UsageError("--alias must be written ID=NAME")
    return dict(pairs)
