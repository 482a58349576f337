"""A membership-inference test: how well a model's confidence tells its training data from other data.

It is the loss-threshold test, with the label's log-odds as the score. It needs no shadow models, and so
gives a floor: a stronger test may find more.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp
from scipy.stats import rankdata

from flaudit.datasets import Examples
from flaudit.errors import InvalidInputError
from flaudit.evaluation.performance import batches_of
from flaudit.evaluation.tasks.interface import Logits
from flaudit.model.arrayfiles import load_arrays
from flaudit.model.samples import as_inputs
from flaudit.roundlog.schema import Input

MIN_EXAMPLES = 20
Scores = NDArray[np.float64]


def load_examples(path: Path, expected: Input | None) -> Examples:
    """Load arrays named `x` and `y`."""
    arrays = {name.lower(): values for name, values in load_arrays(path).items()}
    if not {"x", "y"} <= set(arrays):
        raise InvalidInputError(f"{path} must hold inputs named x and their labels named y")
    kind = "tokens" if arrays["x"].dtype.kind == "i" else "values"
    inputs = as_inputs(arrays["x"], expected or Input(shape=arrays["x"].shape[1:], kind=kind), str(path))
    labels = arrays["y"].reshape(-1)
    if len(labels) != len(inputs) or len(inputs) < MIN_EXAMPLES or not (labels % 1 == 0).all():
        raise InvalidInputError(f"{path} must hold at least {MIN_EXAMPLES} inputs, and one class number for each")
    return Examples(inputs, labels.astype(np.int64))


def confidence(model: Logits, examples: Examples) -> Scores:
    """Return the log-odds of each example's own label. Unlike the loss, they do not round to a tie when sure."""
    return np.concatenate([_log_odds(model, batch) for batch in batches_of(examples)])


def _log_odds(model: Logits, examples: Examples) -> Scores:
    logits = model(examples.inputs).astype(np.float64)
    if not np.isin(examples.labels, np.arange(logits.shape[1])).all():
        raise InvalidInputError(f"the labels of members and non-members must be from 0 to {logits.shape[1] - 1}")
    if not np.isfinite(logits).all():
        raise InvalidInputError("the model's output on the members or non-members is not finite")
    is_own = np.arange(logits.shape[1]) == examples.labels[:, None]
    log_odds: Scores = logits[is_own] - logsumexp(np.where(is_own, -np.inf, logits), axis=1)
    return log_odds


def membership_metrics(members: Scores, others: Scores) -> Iterator[tuple[str, float]]:
    """Yield the AUC, half of its 95% interval by DeLong's method, and the members found at 1% false alarms."""
    ranks = rankdata(np.concatenate([members, others]))
    # For each score, the share of the other group that lies below it.
    own = (ranks[: len(members)] - rankdata(members)) / len(others)
    foreign = (ranks[len(members) :] - rankdata(others)) / len(members)
    yield "membership_auc", float(own.mean())
    yield "membership_auc_margin", 1.96 * math.sqrt(own.var(ddof=1) / len(own) + foreign.var(ddof=1) / len(foreign))
    yield "membership_tpr_at_1pct_fpr", float(np.mean(members > np.quantile(others, 0.99, method="higher")))
