"""What Flower's own strategies do with the replies, in the log's terms."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from flwr.common import FitRes, parameters_to_ndarrays
from flwr.server import strategy as legacy
from flwr.server.strategy.aggregate import aggregate_krum
from flwr.serverapp import strategy as modern

from flaudit.aggregation import Aggregation

_CLIPPED_BY_SERVER = "DifferentialPrivacyServerSideFixedClipping"
_CLIPPED_BY_CLIENTS = "DifferentialPrivacyClientSideFixedClipping"
_SERVER_CLIPPERS = (
    legacy.DifferentialPrivacyServerSideFixedClipping,
    legacy.DifferentialPrivacyServerSideAdaptiveClipping,
    modern.DifferentialPrivacyServerSideFixedClipping,
    modern.DifferentialPrivacyServerSideAdaptiveClipping,
)
_UNWEIGHTED = (legacy.FedMedian, legacy.FedTrimmedAvg, legacy.QFedAvg, modern.FedMedian, modern.FedTrimmedAvg)
_MARK = np.float32(1e-25)  # Too small to change a distance.


def layers_of(strategy: Any) -> Iterator[Any]:
    """Yield a strategy and each that it wraps, from the outside in."""
    yield strategy
    if hasattr(strategy, "strategy"):
        yield from layers_of(strategy.strategy)


def aggregator_of(strategy: Any) -> str | None:
    """Return the name of the Flower class whose code aggregates, or None if that code is someone else's."""
    method = getattr(type(strategy), "aggregate_train", None) or type(strategy).aggregate_fit
    return str(method.__qualname__).partition(".")[0] if method.__module__.startswith("flwr.") else None


def aggregation_of(strategy: Any) -> Aggregation:
    """Return a strategy's rule. It is `unknown` unless the log can replay it; Flower's Adam is not the log's."""
    name = aggregator_of(strategy)
    if name in (_CLIPPED_BY_SERVER, _CLIPPED_BY_CLIENTS):
        inner = aggregation_of(strategy.strategy)
        noise = strategy.noise_multiplier * strategy.clipping_norm / strategy.num_sampled_clients
        clip = server_clip_of(strategy)
        # A weight can express clipping only in a sum.
        rule = inner.rule if inner.sums_updates or clip is None else "unknown"
        facts = {"rule": rule, "noise_std": float(np.hypot(noise, inner.noise_std)), "clip_norm": clip}
        return inner.model_copy(update=facts)
    match name:
        case "FedAvg" | "FaultTolerantFedAvg":
            return Aggregation()
        case "QFedAvg" if isinstance(strategy, modern.QFedAvg):
            return Aggregation()
        case "FedAvgM":
            optimizer = "momentum" if strategy.server_momentum else "sgd"
            rate, momentum = strategy.server_learning_rate, strategy.server_momentum
            return Aggregation(optimizer=optimizer, learning_rate=rate, momentum=momentum)
        case "FedMedian":
            return Aggregation(rule="median")
        case "FedTrimmedAvg":
            return Aggregation(rule="trimmed-mean", trim=strategy.beta)
        case "Krum" | "MultiKrum":
            return Aggregation(rule="multi-krum")
    return Aggregation(rule="unknown")


def server_clip_of(strategy: Any) -> float | None:
    """Return the length to which the server is about to clip each reply."""
    clips = [float(layer.clipping_norm) for layer in layers_of(strategy) if isinstance(layer, _SERVER_CLIPPERS)]
    return min(clips, default=None)


def message_shares(strategy: Any, metrics: Sequence[Any], lengths: Sequence[float]) -> list[float]:
    """Return the weights of the replies that a Message API strategy kept, from their metrics and updates' lengths."""
    if isinstance(strategy, modern.QFedAvg):
        losses = np.array([reported[strategy.train_loss_key] for reported in metrics]) + 1e-10
        pulls = losses**strategy.q / strategy.client_learning_rate
        curvatures = strategy.q * losses ** (strategy.q - 1) * np.square(lengths) / strategy.client_learning_rate**2
        return list(pulls / (pulls + curvatures).sum())
    is_even = isinstance(strategy, (*_UNWEIGHTED, modern.Bulyan))
    return _shares([1 if is_even else reported[strategy.weighted_by_key] for reported in metrics])


def legacy_shares(strategy: Any, results: Sequence[FitRes]) -> list[float]:
    """Return the weights of the results that a legacy strategy was given, as any wrapper has changed them."""
    if isinstance(strategy, legacy.Krum):
        return _krum_shares(results, strategy.num_malicious_clients, strategy.num_clients_to_keep)
    if isinstance(strategy, legacy.Bulyan):
        malicious, left = strategy.num_malicious_clients, dict(enumerate(results))
        while len(left) > 2 * malicious:
            shares = _krum_shares(list(left.values()), malicious, strategy.aggregation_rule_kwargs["to_keep"])
            del left[list(left)[np.argmax(shares)]]
        return _shares([position not in left for position in range(len(results))])
    return _shares([1 if isinstance(strategy, _UNWEIGHTED) else result.num_examples for result in results])


def _krum_shares(results: Sequence[FitRes], malicious: int, to_keep: int) -> list[float]:
    """Flower does not say whom it kept, so mark each model, and see which marks come through its own function."""
    marks = _MARK * np.eye(len(results), dtype=np.float32)
    marked = [
        ([*parameters_to_ndarrays(result.parameters), mark], result.num_examples)
        for result, mark in zip(results, marks, strict=True)
    ]
    kept = aggregate_krum(marked, malicious, to_keep)[-1] != 0
    return _shares(kept * [result.num_examples if to_keep else 1 for result in results])


def _shares(claims: Any) -> list[float]:
    weights = np.asarray(claims, np.float64)
    return list(weights / (weights.sum() or np.inf))
