"""What local training asks of a model."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from flaudit.datasets import Examples
from flaudit.datasets.sessions import Indices


class Model(nn.Module):
    """Maps a batch of inputs to logits. By default it learns from shuffled batches, by cross-entropy."""

    def epoch(self, data: Examples, batch_size: int, rng: np.random.Generator) -> Iterable[Indices]:
        """Return the rows of each batch in one pass over the data."""
        order = rng.permutation(len(data.labels))
        return (order[start : start + batch_size] for start in range(0, len(order), batch_size))

    def loss(self, inputs: torch.Tensor, labels: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        """Return the mean loss on a batch. Any randomness must come from `rng`, since threads share torch's."""
        return nn.functional.cross_entropy(self(inputs), labels)
