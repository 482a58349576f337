"""The numbers that a simulated client reports with its update."""

import numpy as np
import torch

from flaudit.datasets import Examples
from flaudit.roundlog import State
from flaudit.simulation.training import Trainer
from flaudit.support.records import rounded

Report = dict[str, float]
_EXAMPLES = 128  # A shard is in random order. Testing on all of it would slow a round by a sixth.


def about_data(trainer: Trainer, start: State, shard: Examples) -> Report:
    """Return a recommender's number of examples, or the global model's loss and accuracy on clean local data."""
    if shard.inputs.dtype.kind == "i":
        return {"examples": len(shard.labels)}
    if not len(shard.labels):
        return {}
    trainer.load(start)
    inputs, labels = shard.take(slice(_EXAMPLES))
    logits = trainer.logits(inputs)
    loss = torch.nn.functional.cross_entropy(torch.from_numpy(logits), torch.from_numpy(labels))
    return finite(inference_loss=float(loss), accuracy=float(np.mean(logits.argmax(axis=1) == labels)))


def finite(**numbers: float) -> Report:
    """Return those of the numbers that a log can hold."""
    return {name: rounded(one) for name, one in numbers.items() if np.isfinite(one)}
