"""Recording a Flower server, under the Message API or the legacy one."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import flwr
import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.common import FitRes, Parameters, parameters_to_ndarrays
from flwr.serverapp.strategy import QFedAvg

from flaudit.record.flower_rules import aggregation_of, layers_of, legacy_shares, message_shares, server_clip_of
from flaudit.record.recorder import Recorder
from flaudit.record.states import as_arrays
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.open_round import Reply

AnyStrategy = TypeVar("AnyStrategy")


def recorded(strategy: AnyStrategy, path: Path | str, **options: Any) -> AnyStrategy:
    """Make a strategy record its rounds, and return it. Apply this last, outside any privacy wrapper.

    The strategy's own methods are wrapped in place, so it keeps its class, its attributes and its own `start`.

    Args:
        strategy: From `flwr.serverapp.strategy` or `flwr.server.strategy`, or a subclass.
        path: The log's directory.
        **options: As for `Recorder`. `aggregation` defaults to what Flower's class does, and to `unknown`
            for a class that aggregates in its own way.
    """
    defaults: dict[str, Any] = {"aggregation": aggregation_of(strategy), "framework": f"flwr {flwr.__version__}"}
    hooks = _MessageHooks if hasattr(strategy, "aggregate_train") else _LegacyHooks
    hooks(strategy, Recorder(path, **defaults | options)).attach()
    return strategy


class _Entry(NamedTuple):
    """A recorded reply, with its update's length after the server's clipping if the weights depend on that."""

    reply: Reply
    length: float


class _Hooks:
    def __init__(self, strategy: Any, recorder: Recorder) -> None:
        self._strategy, self._recorder = strategy, recorder
        *_, self._inner = layers_of(strategy)
        self._sent: Mapping[str, AnyArray] = {}

    def _begin(self, number: int, model: ArrayRecord | Parameters) -> None:
        with self._recorder.guarded("a round's start"):
            self._sent = _arrays(model)
            self._recorder.begin_round(self._sent, number)

    def _add(self, client: object, model: ArrayRecord | Parameters, claim: Any, metrics: Mapping[str, Any]) -> _Entry:
        arrays, length, clip = _arrays(model), 0.0, server_clip_of(self._strategy) or math.inf
        if clip < math.inf or isinstance(self._inner, QFedAvg):
            # Flower's length takes in every array, even counters.
            pairs = zip(arrays.values(), self._sent.values(), strict=True)
            length = math.hypot(*(np.linalg.norm(np.subtract(new, old, dtype=np.float64)) for new, old in pairs))
        scale = None if clip == math.inf else clip / max(length, clip)
        return _Entry(self._recorder.add_update(client, arrays, claim, scale=scale, metrics=metrics), min(length, clip))

    @contextmanager
    def _watching(self, hook: str) -> Iterator[list[Any]]:
        """Collect what the strategy passes to its function for metrics, which is told of the replies that it used."""
        seen: list[Any] = []
        if hook not in getattr(self._inner, "__dict__", ()):
            yield seen
            return
        original: Callable[..., Any] | None = getattr(self._inner, hook)

        def watch(used: list[Any], *args: Any, **kwargs: Any) -> Any:
            seen.extend(used)
            return original(used, *args, **kwargs) if original else {}

        setattr(self._inner, hook, watch)
        try:
            yield seen
        finally:
            setattr(self._inner, hook, original)

    @staticmethod
    def _weigh(entries: Mapping[int, _Entry], shares: Mapping[int, float]) -> None:
        for key, (reply, _) in entries.items():
            reply.effective_weight = shares.get(key, 0.0) * (1.0 if reply.scale is None else reply.scale)

    def _end(self, model: ArrayRecord | Parameters | None) -> None:
        with self._recorder.guarded("a round's end"):
            self._recorder.end_round(None if model is None else _arrays(model))


class _MessageHooks(_Hooks):
    def attach(self) -> None:
        strategy = self._strategy
        configure, aggregate, start = strategy.configure_train, strategy.aggregate_train, strategy.start

        def configure_train(server_round: int, arrays: ArrayRecord, config: Any, grid: Any) -> list[Message]:
            self._begin(server_round, arrays)
            messages = list(configure(server_round, arrays, config, grid))
            self._recorder.add_sampled(message.metadata.dst_node_id for message in messages)
            return messages

        def aggregate_train(server_round: int, replies: Iterable[Message]) -> Any:
            replies, entries = list(replies), {}
            for reply in (message for message in replies if not message.has_error()):
                with self._recorder.guarded(f"the update of '{reply.metadata.src_node_id}'"):
                    entries[id(reply.content)] = self._add_reply(reply)
            with self._watching("train_metrics_aggr_fn") as used:
                result = aggregate(server_round, replies)
            with self._recorder.guarded("the weights"):
                if used and all(id(content) in entries for content in used):
                    lengths = [entries[id(content)].length for content in used]
                    shares = message_shares(self._inner, [_metrics(content) for content in used], lengths)
                    self._weigh(entries, dict(zip(map(id, used), shares, strict=True)))
            self._end(result[0])
            return result

        @wraps(start)
        def start_and_seal(*args: Any, **kwargs: Any) -> Any:
            with self._recorder:
                return start(*args, **kwargs)

        strategy.configure_train, strategy.aggregate_train = configure_train, aggregate_train
        strategy.start = start_and_seal

    def _add_reply(self, reply: Message) -> _Entry:
        metrics, records = _metrics(reply.content), reply.content.array_records
        claim = metrics.pop(getattr(self._inner, "weighted_by_key", "num-examples"), None)
        model = records.get(getattr(self._inner, "arrayrecord_key", "arrays")) or next(iter(records.values()))
        return self._add(reply.metadata.src_node_id, model, claim, metrics)


class _LegacyHooks(_Hooks):
    def attach(self) -> None:
        configure, aggregate = self._strategy.configure_fit, self._strategy.aggregate_fit

        def configure_fit(server_round: int, parameters: Parameters, client_manager: Any) -> Any:
            self._begin(server_round, parameters)
            instructions = configure(server_round, parameters, client_manager)
            self._recorder.add_sampled(proxy.cid for proxy, _ in instructions)
            if not instructions:  # The server then skips `aggregate_fit`.
                self._end(None)
            return instructions

        def aggregate_fit(server_round: int, results: list[Any], failures: list[Any]) -> Any:
            replies: list[FitRes] = [reply for _, reply in results]
            entries = {}
            for proxy, reply in results:
                with self._recorder.guarded(f"the update of {proxy.cid!r}"):
                    entries[id(reply)] = self._add(proxy.cid, reply.parameters, reply.num_examples, reply.metrics)
            with self._watching("fit_metrics_aggregation_fn") as reports:
                result = aggregate(server_round, results, failures)
            with self._recorder.guarded("the weights"):
                order = {id(metrics): position for position, (_, metrics) in enumerate(reports)}
                used = [reply for reply in replies if id(reply.metrics) in order]
                used.sort(key=lambda reply: order[id(reply.metrics)])  # Krum breaks ties by order.
                if used:
                    self._weigh(entries, dict(zip(map(id, used), legacy_shares(self._inner, used), strict=True)))
            self._end(result[0])
            return result

        self._strategy.configure_fit, self._strategy.aggregate_fit = configure_fit, aggregate_fit


def _metrics(content: RecordDict) -> dict[str, Any]:
    return dict(next(iter(content.metric_records.values()), {}))


def _arrays(model: ArrayRecord | Parameters) -> dict[str, AnyArray]:
    if isinstance(model, Parameters):
        return as_arrays(parameters_to_ndarrays(model))
    return {name: array.numpy() for name, array in model.items()}
