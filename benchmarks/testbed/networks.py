"""The test bed's models: one small example of each kind that federations train."""

import torch
from torch import nn

from testbed.data import LENGTH, SIDE, VOCABULARY

TEXT_NETWORKS = ("words", "text-transformer")


class _Residual(nn.Sequential):
    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return (features + super().forward(features)).relu()


class _Attention(nn.Module):
    """One pre-norm transformer block with two heads."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 48), nn.GELU(), nn.Linear(48, width))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(self.norm(tokens)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = (query @ key.transpose(2, 3) / query.shape[3] ** 0.5).softmax(dim=3) @ value
        tokens = tokens + self.merge(mixed.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class _Transformer(nn.Module):
    def __init__(self, embedding: nn.Module, places: int, width: int, depth: int, classes: int) -> None:
        super().__init__()
        self.embedding, self.positions = embedding, nn.Parameter(0.2 * torch.randn(1, places, width))
        self.blocks = nn.Sequential(*(_Attention(width) for _ in range(depth)), nn.LayerNorm(width))
        self.head = nn.Linear(width, classes)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        tokens = self.embedding(inputs)
        tokens = tokens.flatten(2).transpose(1, 2) if tokens.ndim == 4 else tokens
        return self.head(self.blocks(tokens + self.positions).mean(dim=1))


class _BagOfWords(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.words, self.head = _words(16), nn.Linear(16, classes)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(4 * self.words(tokens).mean(dim=1))


class LowRank(nn.Module):
    """A frozen linear layer with a trained low-rank adapter (Hu et al., 2022)."""

    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(base.in_features, rank, False), nn.Linear(rank, base.out_features, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Add the adapter's output to the base's."""
        return self.base(features) + 2 * self.up(self.down(features))


def network_of(kind: str, channels: int, classes: int) -> nn.Module:
    """Return a freshly initialised model. `adapter` is the dense model that gets adapters after pretraining."""
    pixels, pooled = channels * SIDE**2, [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    match kind:
        case "words":
            return _BagOfWords(classes)
        case "text-transformer":
            return _Transformer(_words(16), LENGTH, 16, 1, classes)
        case "vit":
            return _Transformer(nn.Conv2d(channels, 24, 4, 4), (SIDE // 4) ** 2, 24, 2, classes)
        case "shallow":
            layers = [nn.Flatten(), nn.Linear(pixels, 32), nn.ReLU()]
        case "deep" | "adapter":
            layers = [nn.Flatten(), nn.Linear(pixels, 48), nn.ReLU(), nn.Dropout(0.1), nn.Linear(48, 32), nn.ReLU()]
        case "conv":
            layers = [nn.Conv2d(channels, 8, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(2 * SIDE**2, 32), nn.ReLU()]
        case "pooled":
            layers = [*_normed(channels, 8, 2), *_normed(8, 16, 2), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU(), *pooled]
        case "residual":
            block = _Residual(*_normed(16, 16, 1), *_normed(16, 16, 1)[:2])
            layers = [*_normed(channels, 8, 2), *_normed(8, 16, 2), block, *_normed(16, 32, 2), *pooled]
    return nn.Sequential(*layers, nn.Linear(32, classes))


def _normed(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def _words(width: int) -> nn.Embedding:
    table = nn.Embedding(VOCABULARY, width, padding_idx=0)
    table.weight.data *= 0.1
    return table
