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
_TELLING = 0.02  # The share that chance must give, for its absence to mean anything.
_SIGNIFICANT, _COMPARED = 1.8, 128  # Standard errors, and rows.
_CLASSIFIERS_METRIC = re.compile(r"(?<![a-z])(acc|accuracy|auc|auroc|f1)(?![a-z])", re.IGNORECASE)


def is_classifier(log: RoundLog, probe: Probe, released: int) -> bool:
    """Return whether anything shows that the model's outputs compete for one label."""
    with torch.no_grad():
        inputs = probe.behaviour.inputs
        outputs = probe.network.outputs(probe.released)(inputs).reshape(len(inputs), -1).double()
    count, is_squashed = outputs.shape[1], probe.network.source != "output"
    metrics = (name for sender in log.rounds[released].participants or () for name in sender.metrics or ())
    is_hinted = bool(log.run.names_for(max(count, 2))) or any(map(_CLASSIFIERS_METRIC.search, metrics))
    if count == 1:  # One logit is trained much as one number is.
        return is_squashed or is_hinted
    if is_squashed or outputs.logsumexp(dim=1).abs().max() < 1e-5:
        return not is_squashed or bool(((outputs.sum(dim=1) - 1).abs() < 2e-3).all())
    return _is_trained_with_softmax(log, released, count, is_hinted=is_hinted)


def _is_trained_with_softmax(log: RoundLog, released: int, count: int, *, is_hinted: bool) -> bool:
    """Under a softmax, what one class gains the others lose, so the last layer's gradient sums to 0 over them.

    Plain descent keeps that sum. Adam does not, but even Adam never moves all classes the same way. Many unrelated
    outputs seldom do that either, so there something more must show that they are classes.
    """
    layers: dict[tuple[str, int], _Moves] = {}
    for _, change in some_changes(log, released):
        for layer, rows in _layers(log, change, count):
            (moves := layers.setdefault(layer, _Moves())).add(rows)
            if len(moves.balances) >= _ENOUGH and max(moves.balances) < _BALANCED:
                return True
    if not layers:
        return is_hinted
    last = layers[next(reversed(layers))]
    if np.median(last.balances) < _BALANCED:
        return True
    # A few hostile clients may send anything, so the two worst changes do not count.
    is_divided = np.quantile(last.unanimities, 0.95) < _UNANIMOUS
    return bool(is_divided and (is_hinted or np.mean(last.chances) > _TELLING or last.are_rivals()))


class _Moves:
    """How the rows of one matrix move against each other, change by change.

    Attributes:
        balances: The square of the rows' sum, over the sum of their squares.
        unanimities: The share of the change that lies in columns of one sign.
        chances: What that share would be if each column's signs were drawn anew, as often positive as they are.
    """

    def __init__(self) -> None:
        self.balances, self.unanimities, self.chances = list[float](), list[float](), list[float]()
        self._before: AnyArray | None = None
        self._products: AnyArray = np.zeros((1, 1))

    def add(self, rows: AnyArray) -> None:
        energies, signs = np.square(rows).sum(axis=0), np.stack([(rows > 0).mean(axis=0), (rows < 0).mean(axis=0)])
        self.balances.append(np.square(rows.sum(axis=0)).sum() / energies.sum())
        self.unanimities.append(np.average(signs.max(axis=0) == 1, weights=energies))
        self.chances.append(np.average((signs ** len(rows)).sum(axis=0), weights=energies))
        before, self._before = self._before, rows[:_COMPARED]
        if before is not None and (difference := self._before - before).any():  # It lacks the drift that Adam adds.
            self._products = self._products + difference @ difference.T / np.square(difference).sum()

    def are_rivals(self) -> bool:
        """Return whether the rows' correlations lean negative. Those of unrelated numbers have either sign."""
        lengths = np.sqrt(self._products.diagonal()) + 1e-30
        correlations = np.triu(self._products / np.outer(lengths, lengths), 1)
        return bool(correlations.sum() < -_SIGNIFICANT * np.linalg.norm(correlations))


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
