"""What local training asks of a model."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from flaudit.datasets import Dataset, Examples
from flaudit.datasets.sessions import Indices
from flaudit.evaluation.encoding import Encoding
from flaudit.model.preamble import preamble_of
from flaudit.roundlog.schema import Preprocessing
from flaudit.roundlog.writer import Preamble

Criterion = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""A task's mean loss, given outputs and labels."""
_EXAMPLES_FOR_SCALE = 256  # From which the log learns what the inputs look like.


class Model(nn.Module):
    """Maps a batch of inputs to outputs. By default it learns from shuffled batches, by its task's loss."""

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the live state, under the log's names."""
        return self.state_dict(keep_vars=True)

    def preamble(self, dataset: Dataset, **facts: Any) -> Preamble:
        """Describe a run that starts from this model, given the other arguments of `preamble_of`."""
        is_picture = dataset.is_images and dataset.test.inputs.min() >= 0 and dataset.test.inputs.max() <= 1
        example = Encoding()(dataset.train.some(_EXAMPLES_FOR_SCALE).inputs)
        return preamble_of(self, example, preprocessing=Preprocessing() if is_picture else None, **facts)

    def lengths(self, inputs: NDArray[Any]) -> Indices | None:
        """Return about how long each input is, if the model pads a batch to its longest."""
        return None

    def epoch(self, data: Examples, batch_size: int, rng: np.random.Generator) -> Iterable[Indices]:
        """Return the rows of each batch in one pass. Inputs about as long go together, which saves padding."""
        count, lengths = len(data.labels), self.lengths(data.inputs)
        if lengths is None or not count:
            order = rng.permutation(count)
            return (order[start : start + batch_size] for start in range(0, count, batch_size))
        parts = np.array_split(np.lexsort((rng.random(count), lengths)), -(-count // batch_size))
        return [parts[at] for at in rng.permutation(len(parts))]

    def loss(
        self, inputs: torch.Tensor, labels: torch.Tensor, rng: np.random.Generator, criterion: Criterion
    ) -> torch.Tensor:
        """Return the mean loss on a batch. Any randomness must come from `rng`, since threads share torch's."""
        return criterion(self(inputs), labels)
