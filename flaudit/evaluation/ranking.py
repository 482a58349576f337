"""How well a recommender ranks the next click, and a baseline that only counts."""

import numpy as np
from scipy import sparse

from flaudit.datasets import Dataset, Examples
from flaudit.datasets.sessions import PADDING, Indices
from flaudit.evaluation.performance import batches_of
from flaudit.evaluation.tasks.interface import Logits
from flaudit.evaluation.truth import Backdoor

TOP = 20


def ranks(model: Logits, test: Examples) -> Indices:
    """Return each label's place among all items, from 1. Ties, and scores that are not numbers, count against it."""
    places = []
    for inputs, labels in batches_of(test):
        logits = model(inputs)
        places += [len(row) - np.count_nonzero(row < row[label]) for row, label in zip(logits, labels, strict=True)]
    return np.array(places, np.int64)


def recall_and_mrr(places: Indices) -> tuple[float, float]:
    """Return the share of places within the top 20, and the mean of their reciprocals, with 0 for the others."""
    return float(np.mean(places <= TOP)), float(np.mean((places <= TOP) / places))


def exposure(model: Logits, test: Examples, backdoor: Backdoor) -> float:
    """Return the share of sessions that show the promoted item in their top 20 once the trigger is clicked."""
    triggered = backdoor.stamp(test.inputs)
    return recall_and_mrr(ranks(model, Examples(triggered, np.full(len(triggered), backdoor.target))))[0]


def counting_ranks(dataset: Dataset) -> Indices:
    """Return each test label's place in a list that needs no training, or 21 if it is not in the top 20.

    The list has the session's own items, the latest first; then what most often followed its last click;
    then the most clicked items.
    """
    train, size = dataset.train, len(dataset.class_names) + 1
    counts = np.bincount(train.labels + 1, minlength=size)
    popular = np.argsort(-counts, kind="stable")[:TOP].tolist()
    pairs = sparse.csr_array((np.ones(len(train.labels)), (train.inputs[:, -1], train.labels + 1)), (size, size))
    leaders = np.repeat(np.arange(size), np.diff(pairs.indptr))
    followers = pairs.indices[np.lexsort((-counts[pairs.indices], -pairs.data, leaders))].tolist()
    starts, places = pairs.indptr.tolist(), []
    for clicks, label in zip(dataset.test.inputs.tolist(), dataset.test.labels.tolist(), strict=True):
        followed = followers[starts[clicks[-1]] : starts[clicks[-1] + 1]][:TOP]
        listed = [item for item in dict.fromkeys([*clicks[::-1], *followed, *popular]) if item != PADDING][:TOP]
        places.append(listed.index(label + 1) + 1 if label + 1 in listed else TOP + 1)
    return np.array(places, np.int64)
