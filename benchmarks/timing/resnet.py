"""ResNet-18 (He et al., 2016), with the usual stem for 32 by 32 images or the original one for photographs."""

import torch
from torch import nn

INPUT, PHOTOGRAPH = (3, 32, 32), (3, 224, 224)


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = _convolution(inputs, outputs, 3, stride), _convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(values).relu()) + self.shortcut(values)).relu()


def resnet18(width: int = 64, *, for_photographs: bool = False) -> nn.Module:
    """Return the network: 11.2 million parameters at the usual width, and a tenth of that at 20."""
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    blocks = map(_Block, widths, widths[1:])
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)
    stem = [_convolution(3, width, 7, 2), nn.MaxPool2d(3, 2, 1)] if for_photographs else [_convolution(3, width, 3, 1)]
    return nn.Sequential(*stem, nn.ReLU(), *blocks, *head)
