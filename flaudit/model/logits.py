"""Getting logits from a model that returns something else.

A confident model's probabilities round to 0 and 1, which hides every push toward a label.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode

from flaudit.errors import InsufficientEvidenceError

Forward = Callable[[], torch.Tensor]
"""Runs a model, and returns one row for each input."""
Source = Literal["output", "squashed", "log", "log-odds"]
"""Where the logits are: in the output, in what its last softmax or sigmoid took, or in a logarithm of the output."""

_SQUASHING = ("softmax", "sigmoid", "expit")
_SLACK = 2e-3  # For the small numbers with which models keep probabilities away from 0 and 1.


def logits_among(output: object) -> torch.Tensor:
    """Return the logits among a module's results: the entry of that name or torchvision's, or the only tensor."""
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out", list(output.values())))
    if isinstance(output, list | tuple) and len(tensors := [*filter(torch.is_tensor, output)]) == 1:
        output = tensors[0]
    if not isinstance(output, torch.Tensor):
        raise InsufficientEvidenceError("the model must return one tensor of logits; wrap it in a module that does")
    return output


def find_source(trials: Iterable[Forward]) -> Source | None:
    """Tell from a model's values where its logits are, or return None if no value is finite.

    Args:
        trials: Runs on weights and inputs so varied that real logits would leave [0, 1].

    Raises:
        InsufficientEvidenceError: The outputs could be either logits or probabilities.
    """
    seen, is_squashed = [], True
    for forward in trials:
        last = _LastSquash()
        with last:
            output = forward()
        if last.gave(output):
            return "squashed"
        finite = output.isfinite().all(dim=1)
        if ((output[finite] - 0.5).abs() > 0.5 + _SLACK).any():
            return "output"
        is_squashed = is_squashed and last.explains(output, finite)
        seen.append(output[finite])
    values = torch.cat(seen)
    if not len(values):
        return None
    if is_squashed:
        return "squashed"
    if values.shape[1] > 1 and ((values.sum(dim=1) - 1).abs() <= _SLACK).all():
        return "log"
    if values.max() - values.min() > 0.5:
        return "log-odds"
    raise InsufficientEvidenceError(
        "the model's outputs stay in a narrow part of [0, 1], and could be logits or probabilities; "
        "pass a --model that ends in a plain softmax or sigmoid"
    )


def logits_from(source: Source, forward: Forward) -> torch.Tensor:
    """Run a model, and return one row of logits, or one logit, for each input."""
    if source == "squashed":
        last = _LastSquash()
        with last:
            output = forward()
        return last.argument.reshape(len(output), -1)
    if source == "log":
        return forward().clamp(min=1e-30).log()
    return torch.logit(forward(), eps=1e-7) if source == "log-odds" else forward()


class _LastSquash(TorchFunctionMode):
    argument: torch.Tensor = torch.empty(0)
    result: torch.Tensor = torch.empty(0)
    is_logarithm = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "").partition(".")[0].removeprefix("special_")
        if name.removeprefix("log_") in _SQUASHING:
            self.argument, self.result = args[0] if args else kwargs["input"], result
            self.is_logarithm = name.startswith("log_")
        return result

    def gave(self, output: torch.Tensor) -> bool:
        """Return whether the output is the very tensor of probabilities, in their order."""
        is_view = output._base is self.result and output.is_contiguous() and self.result.is_contiguous()
        is_same = output is self.result or is_view
        return is_same and output.numel() == self.result.numel() and not self.is_logarithm

    def explains(self, output: torch.Tensor, rows: torch.Tensor) -> bool:
        """Return whether these rows of the output have the values of the probabilities."""
        if output.shape[1] == 2 and self.result.numel() == len(output):  # Both sides of one sigmoid.
            output = torch.stack([1 - output[:, 0], output[:, 1]], dim=1)
        elif self.result.numel() != output.numel():
            return False
        shares = (self.result.exp() if self.is_logarithm else self.result).reshape(len(output), -1)
        return bool(((shares - output)[rows].abs() <= _SLACK).all())
