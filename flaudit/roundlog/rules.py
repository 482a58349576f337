"""The rules that a log's records must keep, for the reader and the writer alike."""

import math
import operator
from collections import Counter
from datetime import UTC, datetime

from flaudit.errors import RuleError
from flaudit.roundlog.arrays import FLOAT_TYPES
from flaudit.roundlog.graph import check_graph
from flaudit.roundlog.layout import Layout
from flaudit.roundlog.schema import MAX_VALUES, VERSION, Array, Participant, Round, Run

_EARLIEST, _LATEST = (limit.replace(tzinfo=UTC) for limit in (datetime.min, datetime.max))


def check_run(run: Run) -> Layout:
    """Check the run record, and return the layout of its model."""
    _check_extents(run)
    layout = Layout(run.tensors)
    if run.graph is not None:
        if run.pretrained is not None:
            raise RuleError("RL-017", "a log has a graph or a pretrained model, and not both")
        if run.input is None or run.reference is None:
            raise RuleError("RL-017", "a log with a graph must also state its input and a reference")
        check_graph(run.graph, {tensor.name for tensor in run.tensors})
    if run.reference is not None and (run.input is None or run.reference.input.shape != (1, *run.input.shape)):
        raise RuleError("RL-018", "the reference input must be a batch of one input of the stated shape")
    if run.version != "1.0" and (problem := class_names_problem(run)):
        raise RuleError("RL-018", problem)
    if run.input is not None and (scaling := run.input.preprocessing) is not None:
        channels = run.input.shape[0] if len(run.input.shape) == 3 else 0
        if not channels or not {len(scaling.mean), len(scaling.std)} <= {1, channels}:
            raise RuleError("RL-005", "preprocessing needs an input of channels, height and width that it fits")
    if run.input is not None and (usual := run.input.range) is not None:
        fits = len(usual.low) == len(usual.high) and (len(usual.low),) in ((1,), run.input.shape)
        if not fits or any(map(operator.gt, usual.low, usual.high)):
            raise RuleError("RL-005", "the input's range needs one low and one high value, or those of each column")
    if run.input is not None and (parts := run.input.parts) is not None:
        size, distinct = sum(math.prod(part.shape) for part in parts), {part.name for part in parts}
        if (run.input.shape, run.input.kind, len(distinct)) != ((size,), "values", len(parts)):
            raise RuleError("RL-005", "the input's parts need different names, and must add up to its values")
    return layout


def class_names_problem(run: Run) -> str | None:
    """Say how the class names differ in number from the reference output's logits, if they do."""
    if not run.class_names or run.reference is None:
        return None
    shape = run.reference.output.shape
    logits = shape[1] if len(shape) > 2 else math.prod(shape)  # A map has its classes first.
    fits = len(run.class_names) in (logits, max(2, logits))
    return None if fits else f"there are {len(run.class_names)} class names for {logits} logits"


def check_round(record: Round, layout: Layout, *, is_first: bool, version: str = VERSION) -> None:
    """Check one round record against the model's layout and the version that the log declares."""
    where = f"round {record.round}"
    if is_first and (record.model is None or record.updates or record.aggregate):
        raise RuleError("RL-014", f"{where} is the first, so it must hold a model and no updates")
    if record.round == 0 and record.participants and version != "1.0":
        raise RuleError("RL-014", "round 0 is the initial model, so nobody took part in it")
    if record.time is not None and not _EARLIEST <= record.time <= _LATEST:
        raise RuleError("RL-005", f"{where}'s time lies outside the years 1 to 9999 in UTC")
    _check_vector(f"{where}, global model", record.model, layout.size)
    _check_vector(f"{where}, aggregate", record.aggregate, layout.size)
    counters = ("int64", (layout.counter_count,)) if record.model and layout.counter_count else None
    if (record.counters and (record.counters.dtype, record.counters.shape)) != counters:
        raise RuleError("RL-012", f"{where}: a stored model comes with {layout.counter_count} int64 counters")
    participants = record.participants or ()
    if version == "1.0":
        for client, count in Counter(entry.client for entry in participants).items():
            if count > 1:
                raise RuleError("RL-015", f"{where} lists client {client!r} {count} times, which version 1.0 forbids")
    for entry in participants:
        _check_vector(sender := f"{where}, client {entry.client!r}", entry.update, layout.size)
        if problem := _problem(entry):
            raise RuleError("RL-015", f"{sender}: {problem}")


def _check_extents(run: Run) -> None:
    # An empty array needs no bytes, yet its other axes can overflow an index.
    constants = run.graph.constants if run.graph else ()
    reference = (run.reference.input, run.reference.output) if run.reference else ()
    for shape in [tensor.shape for tensor in run.tensors] + [array.shape for array in (*constants, *reference)]:
        if math.prod(filter(None, shape)) > MAX_VALUES:
            raise RuleError("RL-006", f"the shape {list(shape)} spans more than {MAX_VALUES} values")


def _check_vector(where: str, vector: Array | None, size: int) -> None:
    if vector is not None and (vector.shape != (size,) or vector.dtype not in FLOAT_TYPES):
        found = f"{vector.dtype} {list(vector.shape)}"
        raise RuleError("RL-012", f"{where} is {found}, but the model has {size} floating-point values")


def _problem(participant: Participant) -> str | None:
    if participant.status == "aggregated":
        needs_weight = participant.update is not None and participant.weight is None
        return "a stored update that was aggregated needs its weight" if needs_weight else None
    if participant.weight:
        return "only an aggregated update has a weight"
    if participant.status == "no-reply" and participant.update is not None:
        return "a client that did not reply has no update"
    return None
