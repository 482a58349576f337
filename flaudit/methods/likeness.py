"""Whether suspect updates resemble the global model less than others do (Zeng et al., 2022, Table I)."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.stats import ttest_ind

from flaudit.aggregation import Vector, length
from flaudit.support.records import rounded

Measure = Literal["cosine", "euclidean"]
Peers = Literal["all", "same-rounds"]


class Likeness(NamedTuple):
    """One client's model against the global model that it started from."""

    round: int
    client: str
    cosine: float
    euclidean: float
    """The inverse of the distance."""


@dataclass(frozen=True)
class Comparison:
    """The mean of one measure over two groups of updates. An empty group has none.

    Attributes:
        measure: A field of `Likeness`.
        peers: Whether the others are from all rounds, or from the suspects' own. Early updates are much
            longer than late ones, so only the second compares like with like.
        others: Their mean.
        suspects: The suspects' mean.
        p_value: Of Welch's two-sided t-test, if each group has two updates. The paper names no test.
    """

    measure: Measure
    peers: Peers
    others: float | None
    suspects: float | None
    p_value: float | None


def likeness_of(start: Vector, update: Vector) -> tuple[float, float] | None:
    """Return the two measures, or None if the update or a model is zero or not finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        local = start + update
    lengths = length(start), length(local), length(update)
    if not all(1e-30 < norm < np.inf for norm in lengths):
        return None
    first, second, distance = lengths
    return (first**2 + second**2 - distance**2) / (2 * first * second), 1 / distance


def compare(updates: Sequence[Likeness], suspects: Collection[tuple[int, str]]) -> list[Comparison]:
    """Return Table I for the updates with these rounds and clients."""
    accused = [update for update in updates if (update.round, update.client) in suspects]
    rounds = {update.round for update in accused}
    groups: dict[Peers, list[Likeness]] = {
        "all": [update for update in updates if (update.round, update.client) not in suspects]
    }
    if accused:
        groups["same-rounds"] = [update for update in groups["all"] if update.round in rounds]
    measures: tuple[Measure, ...] = ("cosine", "euclidean")
    return [_compared(measure, peers, groups[peers], accused) for measure in measures for peers in groups if updates]


def _compared(measure: Measure, peers: Peers, *groups: Sequence[Likeness]) -> Comparison:
    values = [[getattr(update, measure) for update in group] for group in groups]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Tiny or constant groups give NaN.
        numbers = [*map(np.mean, values), ttest_ind(*values, equal_var=False).pvalue]
    return Comparison(measure, peers, *(rounded(float(number)) if np.isfinite(number) else None for number in numbers))
