"""Gradient descent on one tensor. Importing `torch.optim` takes longer than a small investigation."""

import torch


class Adam:
    """Kingma and Ba (2015), with their usual decay rates."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._steps = 0
        self._first = self._second = torch.zeros(())

    def step(self, values: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        """Return the values, detached, after one step down the loss."""
        return values.detach() - self.stride(torch.autograd.grad(loss, values, materialize_grads=True)[0].nan_to_num())

    def stride(self, gradient: torch.Tensor) -> torch.Tensor:
        """Return the next step up this gradient."""
        self._steps += 1
        self._first = 0.9 * self._first + 0.1 * gradient
        self._second = 0.999 * self._second + 0.001 * gradient.square()
        scale = (self._second / (1 - 0.999**self._steps)).sqrt() + 1e-8
        return self._rate * self._first / (1 - 0.9**self._steps) / scale
