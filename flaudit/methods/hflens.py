"""HFLens's map of models (Li et al., 2021), as Zeng et al. (2022, section III-C) use it: Canberra distance, t-SNE."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import pdist, squareform
from sklearn.manifold import TSNE

from flaudit.aggregation import Vector
from flaudit.support.records import rounded

MIN_MODELS, MAX_MODELS = 4, 2000
_COORDINATES = 1024


class Features(NamedTuple):
    """What describes one model. A global model has no client.

    Attributes:
        reported: Numbers such as accuracy, training loss and sample size, by name.
        weights: The model, at the positions from `coordinates`.
        gradient: Likewise, the step that led to it.
    """

    round: int
    client: str | None
    is_suspect: bool
    reported: Mapping[str, float]
    weights: Vector
    gradient: Vector


@dataclass(frozen=True)
class Point:
    """One model on the map."""

    round: int
    client: str | None
    is_suspect: bool
    x: float
    y: float


@dataclass(frozen=True)
class ModelMap:
    """Models in a plane, where near ones are alike.

    Attributes:
        points: In the order of their rounds.
        features: What the distance was taken over.
        togetherness: The share of suspects whose nearest model, of another round and client, is a suspect too.
        chance: What that share would be if the suspects were drawn at random.
    """

    points: list[Point]
    features: list[str]
    togetherness: float | None
    chance: float | None


def coordinates(count: int) -> NDArray[np.int64]:
    """Return the parameters that stand for all. Canberra's distance is a sum over them, so a sample is unbiased."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, _COORDINATES), replace=False))


def map_models(models: Sequence[Features]) -> ModelMap | None:
    """Return the map, or None if there are too few models, or they are all the same.

    Each feature counts equally, however many numbers it has; otherwise the weights would drown the rest.
    A reported number is used only if every model has it.
    """
    if len(models) < MIN_MODELS:
        return None
    names = sorted(set.intersection(*(set(model.reported) for model in models)))
    parts = [np.array([model.weights for model in models]), np.array([model.gradient for model in models])]
    parts += [np.array([[model.reported[name]] for model in models]) for name in names]
    distances = squareform(sum(np.nan_to_num(pdist(part, "canberra")) / part.shape[1] for part in parts))
    if not distances.any():
        return None
    embedding = TSNE(metric="precomputed", init="random", perplexity=min(30, (len(models) - 1) / 3), random_state=0)
    places = embedding.fit_transform(distances.copy())
    points = [Point(*model[:3], *map(rounded, place)) for model, place in zip(models, places, strict=True)]
    return ModelMap(points, ["weights", "gradient", *names], *_togetherness(models, distances))


def _togetherness(models: Sequence[Features], distances: NDArray[np.float64]) -> tuple[float | None, float | None]:
    hits, chances = [], []
    for own, row in zip(models, distances, strict=True):
        if not own.is_suspect:
            continue
        # Models of one round or of one client are alike whether or not they are honest.
        others = [
            (distance, model.is_suspect)
            for model, distance in zip(models, row, strict=True)
            if model.round != own.round and (own.client is None or model.client != own.client)
        ]
        if any(is_suspect for _, is_suspect in others):
            hits.append(min(others)[1])
            chances.append(fmean(is_suspect for _, is_suspect in others))
    return (rounded(fmean(hits)), rounded(fmean(chances))) if hits else (None, None)
