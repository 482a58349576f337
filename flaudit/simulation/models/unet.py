"""A small U-Net (Ronneberger et al., 2015)."""

import torch
from torch import nn

from flaudit.datasets import Dataset
from flaudit.errors import UsageError
from flaudit.simulation.models.classifiers import normalising
from flaudit.simulation.models.model import Model
from flaudit.simulation.settings import Federation


def unet(dataset: Dataset, federation: Federation) -> Model:
    """Return a model that gives the logits of each pixel."""
    if dataset.task != "segmentation":
        raise UsageError("needs masks")
    return UNet(normalising(dataset.train.inputs), dataset.shape[0], federation.width or 8, dataset.outputs)


class UNet(Model):
    """One level down and up. The lower one also hears of the whole image, as a deeper network's would."""

    def __init__(self, normalise: nn.Module, channels: int, width: int, classes: int) -> None:
        super().__init__()
        self.fine = nn.Sequential(normalise, nn.Conv2d(channels, width, 3, padding=1), nn.ReLU())
        self.coarse = nn.Sequential(nn.Conv2d(width, 2 * width, 3, 2, padding=1), nn.ReLU())
        self.whole = nn.Linear(2 * width, 2 * width)
        self.up = nn.Conv2d(2 * width, width, 1)
        self.head = nn.Conv2d(2 * width, classes, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Return logits of shape (batch, classes, height, width)."""
        fine = self.fine(images)
        coarse = self.coarse(fine)
        coarse = self.up(coarse + self.whole(coarse.amax(dim=(2, 3)))[..., None, None]).relu()
        logits: torch.Tensor = self.head(torch.cat([fine, nn.functional.interpolate(coarse, fine.shape[2:])], dim=1))
        return logits
