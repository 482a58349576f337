"""Telling a classifier from a regressor or a tagger, in a log that states no task."""

import re
from collections.abc import Iterator

import numpy as np
import torch

from flaudit.behaviour.probe import Probe
from flaudit.behaviour.sampling import some_changes
from flaudit.roundlog import RoundLog
from flaudit.roundlog.arrays import AnyArray

_BALANCED, _ENOUGH = 0.02, 3  # Outputs that move independently have a balance of 1.
_UNANIMOUS = 0.03  # The share of a change that moves all outputs the same way.
_CLASSIFIERS_METRIC = re.compile(r"(?<![a-z])(acc|accuracy|auc|auroc|f1)(?![a-z])", re.IGNORECASE)


def is_classifier(log: RoundLog, probe: Probe, released: int) -> bool:
    """Return whether anything shows that the model's outputs compete for one label."""
    with torch.no_grad():
        inputs = probe.behaviour.inputs
        outputs = probe.network.outputs(probe.released)(inputs).reshape(len(inputs), -1).double()
    count, is_squashed = outputs.shape[1], probe.network.source != "output"
    has_names = bool(log.run.names_for(max(count, 2)))
    if count == 1:  # One logit is trained much as one number is.
        metrics = (name for sender in log.rounds[released].participants or () for name in sender.metrics or ())
        return is_squashed or has_names or any(map(_CLASSIFIERS_METRIC.search, metrics))
    if is_squashed or outputs.logsumexp(dim=1).abs().max() < 1e-5:
        return not is_squashed or bool(((outputs.sum(dim=1) - 1).abs() < 2e-3).all())
    return _is_trained_with_softmax(log, released, count, has_names=has_names)


def _is_trained_with_softmax(log: RoundLog, released: int, count: int, *, has_names: bool) -> bool:
    """Under a softmax, what one class gains the others lose, so the last layer's gradient sums to 0 over them.

    Plain descent keeps that sum. Adam does not, but even Adam never moves all classes the same way.
    """
    balances: dict[tuple[str, int], list[float]] = {}
    unanimities: dict[tuple[str, int], list[float]] = {}
    for _, change in some_changes(log, released):
        for layer, rows in _layers(log, change, count):
            energies, is_unanimous = np.square(rows).sum(axis=0), (rows > 0).all(axis=0) | (rows < 0).all(axis=0)
            balances.setdefault(layer, []).append(np.square(rows.sum(axis=0)).sum() / energies.sum())
            unanimities.setdefault(layer, []).append(energies[is_unanimous].sum() / energies.sum())
            if len(balances[layer]) >= _ENOUGH and max(balances[layer]) < _BALANCED:
                return True
    if not balances:
        return has_names
    last = next(reversed(balances))
    # A few hostile clients may send anything, so the two worst changes do not count.
    return bool(np.median(balances[last]) < _BALANCED or np.quantile(unanimities[last], 0.95) < _UNANIMOUS)


def _layers(log: RoundLog, change: AnyArray, count: int) -> Iterator[tuple[tuple[str, int], AnyArray]]:
    """Yield the change of each matrix that could be the last layer, with a row for each output."""
    for tensor in log.layout.tensors:
        if ".lora_" in tensor.name:  # An adapter's rank may equal the number of outputs.
            continue
        if tensor.role == "parameter" and tensor.name in log.layout.spans and len(tensor.shape) > 1:
            for axis in (axis for axis in (-1, 0) if tensor.shape[axis] == count):  # Keras keeps the outputs last.
                values = change[log.layout.spans[tensor.name]].reshape(tensor.shape)
                if np.isfinite(values).all() and values.any():
                    yield (tensor.name, axis), np.moveaxis(values, axis, 0).reshape(count, -1).astype(float)
