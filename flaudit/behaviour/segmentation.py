"""A model gave some pixels, or voxels, the wrong class."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from flaudit.behaviour.claim import Claim
from flaudit.behaviour.classification import compare_logits
from flaudit.behaviour.expected import as_batch, check_wrong, expected_array, fits
from flaudit.behaviour.interface import Behaviour
from flaudit.errors import InvalidInputError, UsageError
from flaudit.model.network import Network
from flaudit.roundlog.schema import Run

_VOID = (255, -100)  # How data sets and torch mark the pixels that have no class.


class Segmentation(Behaviour):
    """Over the wrong pixels, the mean of the given class's logit minus the expected one's.

    The model gives a channel of logits for each class or, where each value is a yes or a no, one logit for each.
    The classes follow the batch, or else come last, as they do in a model that labels each token of a text.

    Attributes:
        given: The class that the released model gives each pixel of each input.
        expected: The class that it should give. Where the mask has none, any will do, so it is the given one.
    """

    def __init__(self, network: Network, released: torch.Tensor, inputs: torch.Tensor, claim: Claim = Claim()) -> None:
        if (mask := expected_array(claim)) is None:
            raise UsageError("for segmentation, --expected must name a file with the right class of each pixel")
        self._shape = shape = network.outputs(released)(inputs).shape
        if len(shape) < 3:
            raise UsageError(f"the model gives shape {list(shape[1:])} for an input, which is no segmentation")
        self._axis = -1 if fits(mask, shape[:-1]) and shape[-1] > 1 and not fits(mask, shape[:1] + shape[2:]) else 1
        shape = torch.empty(shape, device="meta").movedim(self._axis, 1).shape
        pixels = shape[:1] + shape[2:]
        if shape[1] > 1 and not fits(mask, pixels) and fits(mask, shape) and (as_batch(mask, shape).sum(1) == 1).all():
            mask = as_batch(mask, shape).argmax(dim=1)  # One-hot.
        self._is_binary = shape[1] == 1 or (fits(mask, shape) and not fits(mask, pixels))
        super().__init__(network, released, inputs)
        self.given, classes = self.outputs.argmax(dim=1), self.outputs.shape[1]
        if not fits(mask, self.given.shape):
            raise InvalidInputError(
                f"--expected has shape {list(mask.shape)}, but the model gives {list(self._shape[1:])} for an input; "
                "the mask must have that shape, or that shape without the axis of the classes"
            )
        mask = as_batch(mask, self.given.shape)
        if not ((mask == 0) | (mask == 255)).all():
            is_void = torch.isin(mask, torch.tensor([value for value in _VOID if not 0 <= value < classes]))
            mask = mask.where(~is_void, self.given)
        elif classes == 2:
            mask = mask.clamp(max=1)  # Black and white.
        self.expected = mask.long()
        if (self.expected != mask).any() or mask.min() < 0 or mask.max() >= classes:
            raise InvalidInputError(f"--expected must hold a class number from 0 to {classes - 1} for each pixel")
        check_wrong((self.given != self.expected) | ~self.outputs.isfinite().all(dim=1))

    def bind(self, network: Network, weights: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Return a function that gives logits of shape (inputs, classes, ...)."""
        rows = super().bind(network, weights)

        def logits() -> torch.Tensor:
            maps = rows().reshape(-1, *self._shape[1:]).movedim(self._axis, 1)
            return torch.stack([torch.zeros_like(maps), maps], dim=1) if self._is_binary else maps

        return logits

    def scores(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return half the log-odds, which is the margin of a classifier with just these two answers."""
        return self.log_odds(outputs) / 2

    def log_odds(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the mean lead of the wrong classes. A pixel that is right adds nothing."""
        leads = outputs.gather(1, self.given[:, None]) - outputs.gather(1, self.expected[:, None])
        return leads.flatten(1).sum(dim=1) / (self.given != self.expected).flatten(1).sum(dim=1)

    def compare(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the three measures on each pixel's probabilities, averaged over the pixels."""
        return compare_logits(self.outputs.flatten(2), outputs.flatten(2)).mean(dim=2)

    def answers(self, run: Run) -> Iterator[dict[str, Any]]:
        """Yield how much of each mask is wrong, and its commonest mistake."""
        classes = self.outputs.shape[1]
        names = run.names_for(classes) or [f"class {number}" for number in range(classes)]
        for given, expected in zip(self.given, self.expected, strict=True):
            mistakes = (given * classes + expected)[given != expected]
            taken, true = divmod(int(mistakes.bincount().argmax()), classes)
            yield {
                "answer": f"a mask with {len(mistakes):,} of {given.numel():,} pixels wrong",
                "expected": "the expected mask",
                "fault": f"most often {names[taken]} for {names[true]}",
            }
