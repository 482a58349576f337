"""NISER+, a session recommender (Gupta et al., 2019, on the graph network of Wu et al., 2019)."""

from typing import Literal

import numpy as np
import torch
from torch import nn
from torch.nn.functional import embedding, normalize

from flaudit.datasets import Dataset
from flaudit.datasets.sessions import PADDING, WINDOW, Indices
from flaudit.errors import UsageError
from flaudit.simulation.models.model import Model
from flaudit.simulation.recipes import Recipe
from flaudit.simulation.settings import Federation

WIDTH = 100
SCALE = 16.0
"""Turns a cosine into a logit."""
_MIN_NEGATIVES = 512  # Fewer would save no time.


def niser(dataset: Dataset, federation: Federation) -> Model:
    """Return a recommender for the data set's items."""
    if not dataset.is_sessions:
        raise UsageError("needs click sessions")
    precision = getattr(torch, federation.precision or fastest_precision())
    return Niser(len(dataset.class_names), federation.width or WIDTH, federation.training, precision)


def fastest_precision() -> Literal["float32", "bfloat16"]:
    """Return bfloat16 if this CPU multiplies in it. Elsewhere it would be emulated, and far slower than float32."""
    return "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"


class Niser(Model):
    """Scores every item as the next click. Token k + 1 is the item of class k.

    Padding may stand anywhere, and the session reads as if those clicks had not happened.
    Positions count back from the last click.
    """

    def __init__(self, items: int, width: int, recipe: Recipe, precision: torch.dtype) -> None:
        super().__init__()
        self._recipe, self._precision = recipe, precision
        self.items = nn.Embedding(items + 1, width, PADDING)
        self.positions = nn.Embedding(WINDOW, width)
        self.incoming, self.outgoing = nn.Linear(width, width), nn.Linear(width, width)
        self.message_gates, self.state_gates = nn.Linear(2 * width, 3 * width), nn.Linear(width, 3 * width)
        self.query, self.key = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.attention = nn.Linear(width, 1, bias=False)
        self.readout = nn.Linear(2 * width, width)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(width**-0.5), width**-0.5)
        if recipe.item_scale is not None:
            self._start_as_average(recipe.item_scale)

    def _start_as_average(self, item_scale: float) -> None:
        """Make a session's vector about the mean of its items' vectors, so that these learn from the first step.

        At random, the biases outweigh the clicks, and many rounds go to finding this state.

        Args:
            item_scale: Shrinks the items' vectors. Only their directions count, so each step turns them further.
        """
        width = self.items.embedding_dim
        with torch.no_grad():
            for name, parameter in self.named_parameters():
                if name.endswith("bias"):
                    parameter.zero_()
            self.positions.weight.zero_()
            self.items.weight.mul_(item_scale)
            self.attention.weight.add_(2 / width - self.attention.weight.mean())
            self.readout.weight.copy_(torch.eye(width).repeat(1, 2))

    def forward(self, clicks: torch.Tensor) -> torch.Tensor:
        """Return logits of shape (batch, items) for tokens of shape (batch, clicks)."""
        session = self.encode(clicks, normalize(self.items(clicks), dim=2))
        table = self.items.weight[1:]
        lengths: torch.Tensor = torch.linalg.vector_norm(table, dim=1)
        return (SCALE * session) @ table.T / lengths.clamp(min=1e-12)

    def encode(self, clicks: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        """Return each session as a unit vector, given the unit vector of each of its clicks."""
        is_real = clicks != PADDING
        later = is_real.sum(dim=1, keepdim=True) - is_real.cumsum(dim=1)
        inward, outward = (edges.to(vectors.dtype) for edges in _adjacency(clicks, is_real, later))
        messages = torch.cat([inward @ self.incoming(vectors), outward @ self.outgoing(vectors)], dim=2)
        heard, own = self.message_gates(messages).chunk(3, dim=2), self.state_gates(vectors).chunk(3, dim=2)
        reset, keep = torch.sigmoid(heard[0] + own[0]), torch.sigmoid(heard[1] + own[1])
        fresh = torch.tanh(heard[2] + reset * own[2])
        states = fresh + keep * (vectors - fresh) + self.positions(later * is_real).to(vectors.dtype)
        last = (states * (is_real & (later == 0))[:, :, None]).sum(dim=1)
        weights = self.attention(torch.sigmoid(self.query(last)[:, None] + self.key(states))) * is_real[:, :, None]
        return normalize(self.readout(torch.cat([(weights * states).sum(dim=1), last], dim=1)).float(), dim=1)

    def lengths(self, inputs: Indices) -> Indices:
        """Return each session's number of clicks."""
        return np.asarray(np.count_nonzero(inputs != PADDING, axis=1))

    def loss(
        self, inputs: torch.Tensor, labels: torch.Tensor, rng: np.random.Generator, criterion: object = None
    ) -> torch.Tensor:
        """Return the mean cross-entropy of the next click, by a sampled softmax (Jean et al., 2015).

        The candidates are the session's own items, the next click, and a uniform sample that the batch shares.
        Each is weighted by the inverse of its chance of being there, so a sample of everything gives the full
        softmax. Only the candidates' rows of the item table get a gradient.
        """
        recipe, precision, items = self._recipe, self._precision, self.items.num_embeddings - 1
        clicks, targets = inputs[:, (inputs != PADDING).any(dim=0)], labels[:, None] + 1
        own = torch.cat([targets, clicks], dim=1)
        drawn = rng.permutation(items)[: max(_MIN_NEGATIVES, round(recipe.negatives * items))]
        sample = torch.from_numpy(np.sort(drawn) + 1)
        rows = embedding(torch.cat([own.flatten(), sample]), self.items.weight, sparse=True)
        own_rows, sample_rows = rows.split([own.numel(), len(sample)])
        own_rows = own_rows.view(*own.shape, -1)
        clicked = own_rows[:, 1:]
        is_kept = torch.from_numpy(rng.integers(256, size=clicked.shape, dtype=np.uint8) >= 256 * recipe.item_dropout)
        with torch.autocast("cpu", enabled=precision == torch.bfloat16):
            sessions = SCALE * self.encode(clicks, normalize(clicked * is_kept, dim=2).to(precision))

        stands_for = items / len(sample)
        weights = ((own != PADDING) & ~(own[:, :, None] == own[:, None]).tril(-1).any(dim=2)).float()
        weights[:, 0] = torch.where((clicks == targets).any(dim=1), 1, stands_for)
        # Logits lie within SCALE of 0, so their exponentials cannot overflow.
        logits = (own_rows * sessions[:, None]).sum(dim=2) / own_rows.norm(dim=2).clamp(min=1e-12)
        odds: torch.Tensor = logits.exp() * weights
        others = sessions.to(precision) @ normalize(sample_rows, dim=1).to(precision).T
        columns = torch.searchsorted(sample, own).clamp(max=len(sample) - 1)
        is_sampled = sample[columns] == own
        others.detach()[is_sampled.nonzero()[:, 0], columns[is_sampled]] = -torch.inf  # Own items count once.
        total = odds.sum(dim=1) + stands_for * others.exp_().sum(dim=1).float()
        return (total.log() - odds[:, 0].log()).mean()


def _adjacency(clicks: torch.Tensor, is_real: torch.Tensor, later: torch.Tensor) -> list[torch.Tensor]:
    """Return the weights that average over each click's predecessors, and over its successors.

    The graph has one node for each item. Here each click stands for its item's node, which keeps all
    shapes fixed, and the clicks on one item share that node's weight.
    """
    same = ((clicks[:, :, None] == clicks[:, None]) & is_real[:, None]).float()
    edges = (same @ (later[:, :, None] == later[:, None] + 1).float() @ same > 0).float()
    repeats = same.sum(dim=1, keepdim=True).clamp(min=1)
    shares = (edges.mT / repeats, edges / repeats)
    return [share / share.sum(dim=2, keepdim=True).clamp(min=1) for share in shares]
