"""Small models that give a row of logits or numbers. Each normalises its own input."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from flaudit.datasets import Dataset
from flaudit.errors import UsageError
from flaudit.evaluation.encoding import Encoding
from flaudit.simulation.models.model import Model
from flaudit.simulation.settings import Federation


class Classifier(nn.Sequential, Model):
    """Layers in a row."""


class Normalise(nn.Module):
    """Shifts and scales the input by fixed numbers."""

    def __init__(self, mean: float, std: float) -> None:
        super().__init__()
        self.mean, self.std = mean, std

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the normalised batch."""
        return (inputs - self.mean) / self.std


class BatchNorm(nn.BatchNorm2d):
    """Also trains on one value for each channel, which torch refuses: a batch of one example on a 1x1 map."""

    running_mean: torch.Tensor
    running_var: torch.Tensor
    momentum: float

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the normalised batch. A lone value is its own mean and has no variance."""
        if not self.training or inputs.numel() > self.num_features:
            return super().forward(inputs)
        self.running_mean.lerp_(inputs.detach().flatten(), self.momentum)
        self.running_var.mul_(1 - self.momentum)
        return (inputs - inputs) * self.weight[:, None, None] + self.bias[:, None, None]


class Residual(nn.Module):
    """Two convolutions with BatchNorm, and a shortcut around them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_normed(channels, channels, 1), nn.ReLU(), *_normed(channels, channels, 1))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the block's output."""
        return torch.relu(inputs + self.body(inputs))


def mlp(dataset: Dataset, federation: Federation) -> Model:
    """Return two linear layers."""
    return classifier(dataset, [], hidden=federation.width or 64)


def cnn(dataset: Dataset, federation: Federation) -> Model:
    """Return two convolutions and two linear layers. Padding lets a trigger in the corner be seen."""
    first, second = nn.Conv2d(dataset.shape[0], 8, 5, padding=2), nn.Conv2d(8, 16, 5, padding=2)
    return classifier(dataset, [*_pooled(first), *_pooled(second)], hidden=federation.width or 64)


def tiny(dataset: Dataset, _: Federation) -> Model:
    """Return two small convolutions and one linear layer."""
    first, second = nn.Conv2d(dataset.shape[0], 8, 5, 2, padding=2), nn.Conv2d(8, 12, 3, padding=1)
    return classifier(dataset, [*_pooled(first), *_pooled(second)])


def resnet(dataset: Dataset, _: Federation) -> Model:
    """Return a convolution and two residual blocks."""
    stem = _pooled(*_normed(dataset.shape[0], 16, 2))
    return classifier(dataset, [*stem, Residual(16), nn.MaxPool2d(2, ceil_mode=True), Residual(16)])


def classifier(dataset: Dataset, image_layers: list[nn.Module], hidden: int | None = None) -> Model:
    """Return the layers behind a normalisation, and before a head with or without a hidden layer."""
    if dataset.is_sessions or dataset.task == "segmentation":
        raise UsageError(f"is not for {'click sessions' if dataset.is_sessions else dataset.task}")
    if image_layers and not (dataset.is_images and min(dataset.shape[1:]) >= 8):
        raise UsageError("needs images of 8x8 or more")
    some = Encoding()(dataset.train.inputs[:5000])
    with torch.no_grad():
        width = nn.Sequential(*image_layers).eval()(torch.zeros(1, *some.shape[1:])).numel()
    head: list[nn.Module] = [nn.Linear(width, hidden), nn.ReLU()] if hidden else []
    head.append(nn.Linear(hidden or width, dataset.outputs))
    if dataset.task == "regression":  # It answers in the labels' own unit.
        labels = normalising(dataset.train.labels)
        head.append(Normalise(-labels.mean / labels.std, 1 / labels.std))
    return Classifier(normalising(some), *image_layers, nn.Flatten(), *head)


def normalising(values: NDArray[np.float32]) -> Normalise:
    """Return the layer that gives these values a mean of 0 and a standard deviation of 1."""
    return Normalise(round(float(values.mean()), 4), float(f"{values.std():.4g}") or 1.0)


def _pooled(*layers: nn.Module) -> list[nn.Module]:
    """Pooling before ReLU gives the same result for less work."""
    return [*layers, nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]


def _normed(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), BatchNorm(outputs)]
