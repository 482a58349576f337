"""Attack rounds by a vote of three outlier detectors (Zeng et al., 2022, section V-A)."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.neighbors import LocalOutlierFactor
from sklearn.preprocessing import StandardScaler
from sklearn.svm import OneClassSVM

from flaudit.errors import InsufficientEvidenceError
from flaudit.findings.schema import Measures, RoundFinding, Similarity
from flaudit.methods.interface import Case

_MIN_ROUNDS = 4


def judge_rounds(case: Case, **options: Any) -> list[RoundFinding]:
    """Vote on the similarities in the findings."""
    return vote_on_rounds(case.findings.of(Similarity), **options)


def vote_on_rounds(
    series: Sequence[Similarity],
    contamination: float,
    *,
    measures: Collection[str] = tuple(Measures.model_fields),
    detectors: Collection[str] = ("oc_svm", "lof", "isolation_forest"),
    votes: int = 2,
    any_direction: bool = False,
) -> list[RoundFinding]:
    """Flag the rounds whose change of similarity is an outlier to enough detectors.

    The paper gives no settings. Here the differences are standardised. Some rounds are always
    outliers, so this cannot say that there was no attack.

    Args:
        series: Each stored model against the released after.
        contamination: OC-SVM's nu, and the other detectors' expected share of outliers.
        measures: The fields of `Measures` that the detectors see.
        detectors: Which of them vote.
        votes: How many must agree.
        any_direction: Whether a round counts even if it moved the model away from the released after's
            answer, by the last of the chosen measures in the paper's order.
    """
    changed = [(before.round + 1, after) for before, after in pairwise(series) if after.difference]
    if len(changed) < _MIN_ROUNDS:
        raise InsufficientEvidenceError(f"the ensemble needs at least {_MIN_ROUNDS} rounds with a stored model")
    names = [name for name in Measures.model_fields if name in measures]
    differences = np.array([[getattr(after.difference, name) for name in names] for _, after in changed])
    points = StandardScaler().fit_transform(differences)
    known = {
        "oc_svm": OneClassSVM(nu=contamination),
        "lof": LocalOutlierFactor(min(20, len(points) - 1), contamination=contamination),
        "isolation_forest": IsolationForest(contamination=contamination, random_state=0),
    }
    ballots = np.transpose([known[name].fit_predict(points) == -1 for name in detectors]).tolist()
    toward = 1 if names[-1] == "cosine" else -1
    return [
        RoundFinding(
            round=after.round,
            since=first if first < after.round else None,
            flagged=sum(cast) >= votes and (any_direction or toward * change > 0),
            score=sum(cast),
            evidence=dict(zip(detectors, cast, strict=True)) | {f"{names[-1]}_difference": change},
        )
        for (first, after), change, cast in zip(changed, differences[:, -1].tolist(), ballots, strict=True)
    ]
