"""ProToken (arXiv 2601.19672): name the client whose layers do most for the logits of the reply's tokens.

It runs a layer with each client's weights on the global model's activations, and takes the product with the gradient
at the layer's output. For a linear layer that is the product of those weights with their own gradient, so one backward
pass serves all clients and tokens. Two departures follow: a feed-forward block counts as its linear layers, which is
the same to first order, and an output layer that is tied to the embedding counts in both of its uses.
"""

import re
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

_BLOCK = re.compile(r".*?\.\d+\.")
_ATTENTION_INPUT = re.compile(r"\.(c_attn|qkv|[qkv]|query|key|value)[._]")


def judge_clients(case: Case) -> list[Finding]:
    """Flag the top client. There always is one, so it can follow a backdoor verdict but never make one."""
    log, totals, layers = case.log, Counter[str](), authors_layers(case.log)
    numbers = [number for number in log.checkpoints if number <= case.released and log.rounds[number].updates]
    for number in tracked(numbers, "weighing provenance", len(numbers)):
        totals.update(provenance(log, case.probe, number, layers))
    if not totals:
        raise InsufficientEvidenceError("ProToken needs a round with its global model and each client's update")
    ((top, _),), earlier = totals.most_common(1), case.findings.verdict
    clients = [ClientFinding(client=one, flagged=one == top, score=rounded(totals[one]), rounds=[]) for one in totals]
    reason = f"The ProToken method flags 1 of {len(clients)} clients. It flags one in any log, clean ones too."
    is_backdoor = earlier is not None and earlier.verdict == "backdoor"
    return [*clients, Verdict(verdict="backdoor" if is_backdoor else "inconclusive", reason=reason)]


def authors_layers(log: RoundLog) -> list[slice]:
    """Return the last adapter, or else the output layer with the last block from its attention's output on.

    A model that is no Hugging Face transformer has no such parts, and all of its parameters count.
    """
    everything, described = [slice(log.layout.parameter_count)], log.run.pretrained
    if described is None:
        return everything
    from flaudit.model.huggingface.architecture import Architecture, adapted_layers  # Deferred: it takes seconds.

    architecture = Architecture(described)
    spans = {own: log.layout.spans[name] for name, (_, own) in architecture.without_prefix(log.layout.spans).items()}
    layers = [own.removesuffix(".weight") for own, shape in architecture.shapes.items() if len(shape) > 1]
    if described.lora is not None:
        adapted = adapted_layers(spans)
        chosen = [f"{layer}.lora_" for layer in layers if layer in adapted][-1:]
    else:
        blocks = [found[0] for found in map(_BLOCK.match, layers) if found]
        last = [f"{layer}." for layer in layers if layer.startswith(tuple(blocks[-1:]))]
        output = architecture.ties.get(f"{layers[-1]}.weight", f"{layers[-1]}.")
        chosen = [output, *(layer for layer in last if not _ATTENTION_INPUT.search(layer))]
    return [span for own, span in spans.items() if own.startswith(tuple(chosen))] or everything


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
