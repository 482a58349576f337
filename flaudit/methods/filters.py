"""Krum and FAA-DL as Zeng et al. (2022, section VI-B) use them: only for which updates they would filter out.

Both judge each round's updates against each other, and ignore the trapped sample. The paper does not say how
filtered updates become attack rounds or attackers; `judge_rounds` and `judge_clients` are flaudit's reading.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flaudit.aggregation import krum_scores
from flaudit.errors import InsufficientEvidenceError
from flaudit.findings.schema import ClientFinding, Finding, RoundFinding, Skipped, Verdict
from flaudit.methods.interface import Case
from flaudit.scan.rows import Scan
from flaudit.support.records import rounded

Filter = Literal["krum", "faa-dl"]
Matrix = NDArray[np.float64]
_MIN_UPDATES = 3
_TINY = 1e-30


class Screening(NamedTuple):
    """What a filter makes of one round. For each client: how far out its update lies, and if that is too far."""

    round: int
    clients: list[str]
    scores: list[float]
    filtered: list[bool]


def _rounds(method: Filter, case: Case, contamination: float, outliers: float) -> list[Finding]:
    screenings = screen_rounds(case.scan, method, outliers)
    unjudged = unscreened(screenings, (update.round for update in case.scan.updates()))
    return [*judge_rounds(screenings, contamination), *unjudged]


def _clients(method: Filter, case: Case, outliers: float) -> list[Finding]:
    """A filter flags a fixed share of any log, so it can follow a backdoor verdict but never make one."""
    screenings, rounds = screen_rounds(case.scan, method, outliers), set(case.findings.flagged_rounds)
    clients, earlier = judge_clients(screenings, rounds), case.findings.verdict
    count, name = sum(client.flagged for client in clients), "Krum" if method == "krum" else "FAA-DL"
    reason = f"The {name} method flags {count} of {len(clients)} clients. It flags some in any log, clean ones too."
    is_backdoor = count and earlier is not None and earlier.verdict == "backdoor"
    verdict = Verdict(verdict="backdoor" if is_backdoor else "inconclusive", reason=reason)
    return [*unscreened(screenings, rounds), *clients, verdict]


krum_rounds, faa_dl_rounds = partial(_rounds, "krum"), partial(_rounds, "faa-dl")
krum_clients, faa_dl_clients = partial(_clients, "krum"), partial(_clients, "faa-dl")


def screen_rounds(scan: Scan, method: Filter, outliers: float) -> list[Screening]:
    """Run a filter on each round with at least three measurable updates.

    Args:
        scan: Its sketches give the distances, to within a few per cent.
        method: Which filter.
        outliers: For Krum, the share of a round's updates that it takes for malicious; for FAA-DL, nu.
    """
    screen = krum if method == "krum" else faa_dl
    screenings = [Screening(number, clients, *screen(gram, outliers)) for number, clients, gram in _grams(scan)]
    if not screenings:
        raise InsufficientEvidenceError(f"{method} needs rounds with at least {_MIN_UPDATES} stored updates")
    return screenings


def krum(gram: Matrix, outliers: float) -> tuple[list[float], list[bool]]:
    """Return each update's Krum score (Blanchard et al., 2017) over the round's median, and which score highest."""
    excluded = max(1, round(outliers * len(gram)))
    scores = krum_scores(gram, excluded).clip(min=_TINY)
    return (scores / np.median(scores)).tolist(), _highest(scores, excluded)


def faa_dl(gram: Matrix, outliers: float) -> tuple[list[float], list[bool]]:
    """Return how far each update lies outside a one-class SVM of the round (Shi et al., 2021), and which do.

    The kernel is Gaussian, with the updates' total variance as its squared width. `outliers` is nu, an upper
    bound: of a few long vectors, most lie on the boundary rather than outside, unless it is large.
    """
    from sklearn.svm import OneClassSVM  # Deferred: it loads slowly, and Krum does without.

    squares = np.diag(gram)
    distances = (squares[:, None] + squares - 2 * gram).clip(min=0)
    kernel = np.exp(-distances / max(distances.mean() / 2, _TINY))
    outside = -OneClassSVM(kernel="precomputed", nu=outliers, tol=1e-6).fit(kernel).decision_function(kernel)
    return outside.tolist(), (outside > 1e-5).tolist()


def judge_rounds(screenings: Sequence[Screening], contamination: float) -> list[RoundFinding]:
    """Flag the given share of rounds: those with the farthest filtered update. Nearly every round has one."""
    scores = np.array([max(screening.scores) for screening in screenings])
    chosen = _highest(scores, max(1, round(contamination * len(scores))))
    return [
        RoundFinding(
            round=screening.round,
            flagged=is_chosen and any(screening.filtered),
            score=rounded(score),
            evidence={"updates": len(screening.clients), "filtered": sum(screening.filtered)},
        )
        for screening, score, is_chosen in zip(screenings, scores, chosen, strict=True)
    ]


def judge_clients(screenings: Iterable[Screening], attack_rounds: Collection[int]) -> list[ClientFinding]:
    """Flag every client whose update was filtered out in an attack round."""
    filtered: dict[str, list[int]] = defaultdict(list)
    for screening in screenings:
        for client, is_filtered in zip(screening.clients, screening.filtered, strict=True):
            filtered[client] += [screening.round] * (is_filtered and screening.round in attack_rounds)
    return [
        ClientFinding(client=client, flagged=bool(hits), score=len(hits), rounds=hits)
        for client, hits in filtered.items()
    ]


def unscreened(screenings: Iterable[Screening], rounds: Iterable[int]) -> Iterator[Finding]:
    """Yield a record for each of these rounds that the filter could not judge."""
    detail = f"The filter needs at least {_MIN_UPDATES} stored updates in a round."
    for number in sorted(set(rounds) - {screening.round for screening in screenings}):
        yield Skipped(reason="too-few-updates", detail=detail, round=number)


def _grams(scan: Scan) -> Iterator[tuple[int, list[str], Matrix]]:
    for number, group in groupby(
        (update for update in scan.updates() if scan.is_measurable[update.row]), attrgetter("round")
    ):
        updates = list(group)
        if len(updates) >= _MIN_UPDATES:
            sketches = np.array([scan.sketch(update.row) for update in updates], np.float64)
            yield number, [update.sender.client for update in updates], sketches @ sketches.T


def _highest(scores: Matrix, count: int) -> list[bool]:
    """Return which scores are among so many highest. A tie at the border counts for nobody."""
    chosen: list[bool] = (scores > np.sort(scores)[::-1][min(count, len(scores) - 1)]).tolist()
    return chosen
