"""Published filters, as screens. Each scores and flags the updates of one round. Their papers name no clients.

A client is named if most of its updates were flagged or, given the number of attackers, if its mean rank in its
rounds is among the highest. Distances come from the sketches.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from flaudit.aggregation import Vector
from flaudit.findings.schema import Alert
from flaudit.methods.filters import Matrix, krum
from flaudit.methods.screening.history import History, cosines
from flaudit.scan.changes import Mask, Numbers
from flaudit.support.records import rounded

Judged = Iterator[tuple[Numbers, Mask]]
"""For each group of peers, its updates' scores and flags."""
_USUAL_SHARE = 0.3  # Of attackers, for Multi-Krum when it is not told.
_MEMORY = 10  # FLDetector's window, in rounds.


def multi_krum(history: History, share: float) -> Judged:
    """Blanchard et al. (2017)."""
    for group in history.groups:
        sketches = _sketches(history, group)
        scores, flags = krum(sketches @ sketches.T, share)
        yield np.array(scores), np.array(flags)


def flame(history: History, _: float) -> Judged:
    """Nguyen et al. (2022): outside the majority's cluster, by the cosine between the clients' models."""
    from sklearn.cluster import HDBSCAN

    for group in history.groups:
        models = _sketches(history, group) + history.profiles.rows["sketch"][history.starts[group]]
        distances = np.nan_to_num(cdist(models, models, "cosine"), nan=1.0).clip(min=0)
        clusters = HDBSCAN(len(models) // 2 + 1, 1, metric="precomputed", allow_single_cluster=True, copy=True)
        yield np.median(distances, axis=1), clusters.fit_predict(distances) < 0


def foolsgold(history: History, _: float) -> Judged:
    """Fung et al. (2020): a summed history that resembles another's. A weight below a half is a flag."""
    sums = np.zeros((len(history.clients), history.column("sketch", slice(1)).shape[1]))
    for group in history.groups:
        senders = history.senders[group]
        np.add.at(sums, senders, _sketches(history, group) / history.column("norm", group).clip(min=1)[:, None])
        alike = np.nan_to_num(1 - cdist(sums[senders], sums[senders], "cosine")) * (senders[:, None] != senders)
        highest = alike.max(axis=1).clip(min=1e-9)
        trust = (1 - (alike * np.minimum(1, highest[:, None] / highest)).max(axis=1)).clip(1e-9, 1)
        trust = (trust / trust.max()).clip(max=0.99)
        yield -trust, np.log(trust / (1 - trust)) + 0.5 < 0.5


def alignins(history: History, _: float) -> Judged:
    """Xu et al. (2025): an unusual cosine with the model, or unusual agreement with the majority's signs."""
    for start, updates in _read(history):
        start, updates = (values[..., : history.profiles.log.layout.parameter_count] for values in (start, updates))
        is_large = np.abs(updates) >= np.quantile(np.abs(updates), 0.7, axis=1, keepdims=True)
        agreeing = np.mean(np.sign(updates) == np.sign(np.sign(updates).sum(axis=0)), axis=1, where=is_large)
        measures = np.nan_to_num([cosines(updates, start), agreeing])
        z = np.nan_to_num(np.abs(measures - np.median(measures, axis=1)[:, None]) / measures.std(axis=1)[:, None])
        yield z.max(axis=0), z.max(axis=0) >= 1


def mars(history: History, _: float) -> Judged:
    """Wan et al. (2025): the cluster with the larger channel Lipschitz values. Layers without BatchNorm count too."""
    layout = history.profiles.log.layout
    tensors = [(tensor, layout.spans[tensor.name]) for tensor in layout.tensors if tensor.name in layout.spans]
    for start, updates in _read(history):
        models, tops = start + updates, []
        for at, (tensor, span) in enumerate(tensors):
            if len(tensor.shape) > 1 and tensor.role == "parameter" and tensor.size:
                kernels = models[:, span].reshape(len(models), *tensor.shape[:2], -1)
                values = np.sqrt(np.linalg.eigvalsh(kernels.mT.astype(np.float64) @ kernels)[..., -1])
                after = {other.name.rpartition(".")[2]: models[:, place] for other, place in tensors[at + 1 : at + 6]}
                if after.get("running_var", start[:0]).shape == after.get("weight", start).shape == values.shape:
                    values *= np.abs(after["weight"]) / np.sqrt(np.abs(after["running_var"]) + 1e-5)
                tops.append(np.sort(values, axis=1)[:, -1 - values.shape[1] // 20 :])
        energies = np.sort(np.concatenate(tops or [models], axis=1), axis=1)
        is_high = _upper_cluster(cdist(energies, energies, "cityblock"), energies.sum(axis=1))
        gap = np.abs(energies[is_high].mean(axis=0) - energies[~is_high].mean(axis=0)).mean() if is_high.any() else 0
        yield energies.sum(axis=1), is_high & (gap > 0.03)


def fldetector(history: History, _: float) -> Judged:
    """Zhang et al. (2022): far from what L-BFGS predicts from its sender's last. The upper cluster is flagged."""
    models = history.profiles.rows["sketch"]
    past: list[tuple[Numbers, Numbers]] = []
    errors: dict[int, list[float]] = {}
    for group in history.groups:
        sketches, previous = _sketches(history, group), history.previous[group]
        predicted = history.column("sketch", previous).astype(np.float64)
        if len(past) > 1:
            steps, changes = (np.array([b[at] - a[at] for a, b in pairwise(past)]) for at in (0, 1))
            predicted += _hessian_times(
                steps, changes, models[history.starts[group]] - models[history.starts[previous]]
            )
        distances = np.linalg.norm(sketches - predicted, axis=1) * (previous >= 0)
        for sender, error in zip(history.senders[group].tolist(), distances / (distances.sum() or 1), strict=True):
            errors[sender] = [*errors.get(sender, []), *[error] * bool(error > 0)][-_MEMORY:]
        scores = np.array([np.mean(errors[sender] or 0.0) for sender in history.senders[group].tolist()])
        past = [*past, (models[history.starts[group.start]].astype(np.float64), sketches.mean(axis=0))][-_MEMORY - 1 :]
        yield scores, _upper_cluster(scores[:, None], scores)


RIVALS: dict[str, Callable[[History, float], Judged]] = {
    rival.__name__.replace("_", "-"): rival for rival in (multi_krum, flame, foolsgold, alignins, mars, fldetector)
}


@np.errstate(all="ignore")  # Updates may be anything.
def judged_by(method: str, history: History, attackers: int | None) -> tuple[Numbers, Mask]:
    """Return each update's rank among its peers, from 0 to 1, and its flag."""
    share = min(0.49, attackers / len(history.clients)) if attackers else _USUAL_SHARE
    scores, flags = zip(*RIVALS[method](history, share), strict=True)
    ranks = [(rankdata(np.nan_to_num(values)) - 0.5) / len(values) for values in scores]
    return np.concatenate(ranks), np.concatenate(flags)


def rival_alerts(method: str, history: History, attackers: int | None) -> Iterator[Alert]:
    """Yield an alert, without a p-value, for each client that a filter names."""
    ranks, flags = judged_by(method, history, attackers)
    mean_ranks, shares = (
        np.bincount(history.senders, values) / np.bincount(history.senders) for values in (ranks, flags)
    )
    verb = f"ranks it among the {attackers:,} oddest, and flags" if attackers else "flags"
    for sender in np.argsort(-mean_ranks, kind="stable")[:attackers] if attackers else np.flatnonzero(shares > 0.5):
        yield Alert(
            client=history.clients[sender],
            kind="outlier",
            rounds=tuple(np.unique(history.rounds[flags & (history.senders == sender)]).tolist()),
            reason=f"The filter {verb} {shares[sender]:.0%} of its updates. It flags honest clients too.",
            evidence={"flagged_share": rounded(shares[sender]), "mean_rank": rounded(mean_ranks[sender])},
        )


def _sketches(history: History, group: slice) -> Matrix:
    return history.column("sketch", group).astype(np.float64)


def _read(history: History) -> Iterator[tuple[Vector, Vector]]:
    """Yield each group's starting model and its updates, whole."""
    log = history.profiles.log
    sent = log.rounds.updates_from(0)
    for group in history.groups:
        updates = np.array([log.update(*next(sent)[:2]) for _ in range(group.start, group.stop)])
        start = log.model(log.checkpoint_before(int(history.rounds[group.start])))
        yield np.nan_to_num(start).clip(-1e15, 1e15), np.nan_to_num(updates).clip(-1e15, 1e15)


def _upper_cluster(points: Matrix, sizes: Numbers) -> Mask:
    """Return the larger-valued of two k-means clusters, which start from the smallest and the largest point."""
    ends = points[[sizes.argmin(), sizes.argmax()]]
    if not np.linalg.norm(ends[1] - ends[0]) > 1e-12:
        return np.zeros(len(points), bool)
    is_second: Mask = kmeans2(points, ends, minit="matrix")[1] == 1
    return is_second


def _hessian_times(steps: Matrix, changes: Matrix, vectors: Matrix) -> Matrix:
    """By the compact form of L-BFGS (Byrd et al., 1994)."""
    products = steps @ changes.T
    scale, lower = products[-1, -1] / (steps[-1] @ steps[-1] or 1.0), np.tril(products, -1)
    middle = np.block([[scale * steps @ steps.T, lower], [lower.T, -np.diag(np.diag(products))]])
    both = np.vstack([scale * steps, changes])
    result: Matrix = scale * vectors - vectors @ both.T @ np.linalg.pinv(middle) @ both
    return result
