"""FLForensics (Jia et al., 2025, arXiv 2407.07221): cluster the clients by two influence scores."""

from collections import defaultdict

import numpy as np
import torch
from sklearn.cluster import HDBSCAN

from flaudit.aggregation import length
from flaudit.behaviour.probe import Probe
from flaudit.errors import InsufficientEvidenceError
from flaudit.findings.schema import ClientFinding, Finding
from flaudit.methods.interface import Case, uncalibrated_verdict
from flaudit.model.tensors import for_analysis
from flaudit.roundlog import RoundLog
from flaudit.scan.changes import Mask, Numbers
from flaudit.support.progress import tracked
from flaudit.support.records import rounded

_NOISE = -1


def judge_clients(case: Case, min_cluster_size: int, guard: float) -> list[Finding]:
    """Cluster the clients, whichever rounds were flagged."""
    clients = cluster_clients(influence(case.log, case.probe, case.released), min_cluster_size, guard)
    return [*clients, uncalibrated_verdict(case, clients, "FLForensics")]


def influence(log: RoundLog, probe: Probe, released: int) -> dict[str, Numbers]:
    """Return each client's influence on the samples' loss, and on that of uniform noise with their label.

    Each update is scaled to length 1 and taken against the gradient at the model that it started
    from. Every round is used, which is kinder to an on-off attack than the paper's one in ten.
    """
    samples = probe.classification
    if not samples.inputs.is_floating_point():
        raise InsufficientEvidenceError("FLForensics needs real-valued inputs")
    count = log.layout.parameter_count
    noise = torch.rand(samples.inputs.shape, generator=torch.Generator().manual_seed(0))
    scores: dict[str, Numbers] = defaultdict(lambda: np.zeros(2))
    numbers = [number + 1 for number in log.checkpoints if number < released and number + 1 in log.rounds]
    for number in tracked(numbers, "weighing influence", len(numbers)):
        weights = for_analysis(log.model(number - 1)).requires_grad_()
        losses = [
            torch.nn.functional.cross_entropy(probe.network.logits(weights, inputs), samples.labels)
            for inputs in (samples.inputs, noise)
        ]
        gradients = np.stack([torch.autograd.grad(loss, weights)[0].numpy()[:count] for loss in losses])
        updates = log.rounds[number].updates
        for position, sender in updates:
            update = log.update(number, position)[:count]
            if 0 < (norm := length(update)) < np.inf:
                scores[sender.client] -= np.nan_to_num(gradients @ update) / norm / len(updates)
    if not scores:
        raise InsufficientEvidenceError("FLForensics needs each client's update")
    return dict(scores)


def cluster_clients(scores: dict[str, Numbers], min_cluster_size: int, guard: float) -> list[ClientFinding]:
    """Flag the clusters, and the outliers, that serve the samples more than they serve the noise.

    Args:
        scores: From `influence`.
        min_cluster_size: HDBSCAN's; the authors use 7.
        guard: Below 1, nobody is flagged if every candidate's ratio of the two scores lies between
            this and its inverse. The authors' code leaves it at 1, which turns it off.
    """
    points = np.array(list(scores.values()))
    flagged = _malicious(points, min_cluster_size, guard)
    return [
        ClientFinding(
            client=client,
            flagged=bool(is_flagged),
            score=rounded(own),
            rounds=[],
            evidence={"noise_influence": rounded(other)},
        )
        for client, (own, other), is_flagged in zip(scores, points, flagged, strict=True)
    ]


def _malicious(points: Numbers, min_cluster_size: int, guard: float) -> Mask:
    groups = np.full(len(points), _NOISE)
    if len(points) > min_cluster_size:
        scaled = points / np.maximum(np.ptp(points, axis=0), 1e-30)
        groups = HDBSCAN(min_cluster_size=min_cluster_size, min_samples=1, copy=True).fit_predict(scaled)

    def ratio(members: Mask) -> float:
        return float(points[members, 1].sum() / points[members, 0].sum())

    candidates = [
        group
        for group in np.unique(groups)
        if points[groups == group, 0].mean() > 0 and (groups == group).sum() < len(points) / 2
    ]
    if guard < 1 and all(guard <= ratio(groups == group) <= 1 / guard for group in candidates):
        return np.zeros(len(points), bool)
    if len(candidates) <= 1:
        return np.isin(groups, candidates)
    clusters = [group for group in candidates if group != _NOISE]
    bar = ratio(np.isin(groups, clusters))
    flagged = np.isin(groups, [group for group in clusters if ratio(groups == group) <= bar])
    if _NOISE in candidates:
        flagged |= (groups == _NOISE) & (points[:, 0] > 0) & (points[:, 1] <= bar * points[:, 0])
    return flagged
