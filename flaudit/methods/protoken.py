"""ProToken (arXiv 2601.19672): name the client whose layers do most for the logits of the reply's tokens.

It runs a layer with each client's weights on the global model's activations, and takes the product with the gradient
at the layer's output. For a linear layer that is the product of those weights with their own gradient, so one backward
pass serves all clients and tokens. Two departures follow: a feed-forward block counts as its linear layers, which is
the same to first order, and an output layer that is tied to the embedding counts in both of its uses.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from flaudit.behaviour.probe import Probe
from flaudit.errors import InsufficientEvidenceError
from flaudit.findings.schema import ClientFinding, Finding, Verdict
from flaudit.methods.interface import Case
from flaudit.model.tensors import for_analysis
from flaudit.roundlog import RoundLog
from flaudit.support.progress import tracked
from flaudit.support.records import rounded


def judge_clients(case: Case) -> list[Finding]:
    """Flag the top client. There always is one, so it can follow a backdoor verdict but never make one."""
    log, totals = case.log, Counter[str]()
    numbers = [number for number in log.checkpoints if number <= case.released and log.rounds[number].updates]
    for number in tracked(numbers, "weighing provenance", len(numbers)):
        totals.update(provenance(log, case.probe, number, [slice(log.layout.parameter_count)]))
    if not totals:
        raise InsufficientEvidenceError("ProToken needs a round with its global model and each client's update")
    ((top, _),), earlier = totals.most_common(1), case.findings.verdict
    clients = [ClientFinding(client=one, flagged=one == top, score=rounded(totals[one]), rounds=[]) for one in totals]
    reason = f"The ProToken method flags 1 of {len(clients)} clients. It flags one in any log, clean ones too."
    is_backdoor = earlier is not None and earlier.verdict == "backdoor"
    return [*clients, Verdict(verdict="backdoor" if is_backdoor else "inconclusive", reason=reason)]


def provenance(log: RoundLog, probe: Probe, number: int, layers: Sequence[slice]) -> dict[str, float]:
    """Return each client's score in one round, less the round's mean, which the paper's softmax ignores too."""
    if probe.task not in ("generation", "classification"):
        raise InsufficientEvidenceError(f"ProToken needs a reply or a label, and the task is {probe.task}")
    weights, chosen = for_analysis(log.model(number)).requires_grad_(), probe.behaviour.outputs.argmax(1, keepdim=True)
    logits = probe.behaviour.bind(probe.network, weights)().gather(1, chosen)
    gradient = torch.autograd.grad(logits.sum(), weights)[0].numpy()
    scores = {}
    for position, sender in log.rounds[number].updates:
        update = log.update(number, position)
        with np.errstate(over="ignore", invalid="ignore"):
            if np.isfinite(score := sum(float(gradient[span] @ update[span]) for span in layers)):
                scores[sender.client] = score
    return {client: score - sum(scores.values()) / len(scores) for client, score in scores.items()}
