"""Copying what is intact in a damaged log into a new one, with each gap marked."""

from pathlib import Path

import numpy as np
from pydantic import JsonValue

from flaudit.convert.chain import Chain, Link, chain_of
from flaudit.errors import RuleError
from flaudit.roundlog import Layout, LogWriter, State, create_log, names
from flaudit.roundlog.arrays import describe
from flaudit.roundlog.damaged import DamagedLog, open_damaged
from flaudit.roundlog.schema import NO_GRAPH, Graph, Reference, Round
from flaudit.roundlog.stored import constants_of, frozen_of, members_of, reference_of, update_of
from flaudit.roundlog.writer import Preamble
from flaudit.support.progress import tracked
from flaudit.support.wording import counted


def salvage_log(source: Path, output: Path) -> str:
    """Write every record and array that its digest vouches for, and return the new log's digest.

    Raises:
        RuleError: The run record, a frozen tensor or every global model is lost.
    """
    remains = open_damaged(source)
    chain = chain_of(list(remains.records()))
    models = ((at, model) for at, link in enumerate(chain.links) if (model := _state(remains, link.record)))
    start, model = next(models, (0, None))
    if model is None:
        raise RuleError("RL-014", "no global model is intact")
    is_same_start = start == 0 and chain.links[0].follows
    first, *later = chain.links[start:]
    with create_log(output, _preamble(remains, chain, model, is_same_start=is_same_start)) as writer:
        record, gap = first.record, _gap(first, [] if is_same_start else ["all before this round's model is lost"])
        writer.commit(record.round, model, record.participants if is_same_start else None, time=record.time, gap=gap)
        for link in tracked(later, "salvaging", len(later)):
            _copy_round(remains, link, writer)
        if not chain.is_whole_at_end:
            # A last record without a model, so that no earlier model is taken for the released one unasked.
            last = chain.links[-1].record.round
            end = max(last + 1, chain.seal.round if chain.seal else 0)
            writer.commit(end, None, gap=f"salvaged: whatever came after round {last} is lost")
    return writer.digest


def _state(remains: DamagedLog, record: Round) -> State | None:
    members = members_of(record)
    values = remains.array(members["model"]) if "model" in members else None
    counters = remains.array(members["counters"]) if "counters" in members else np.empty(0, np.int64)
    return None if values is None or counters is None else State(values, counters)


def _copy_round(remains: DamagedLog, link: Link, writer: LogWriter) -> None:
    record, participants = link.record, list(link.record.participants or ())
    damaged = 0
    for position, participant in record.updates:
        stored = update_of(record, position)
        if stored and (values := remains.array(stored)) is not None:
            writer.put_update(record.round, position, values)
        else:
            participants[position] = participant.model_copy(update={"update": None})
            damaged += 1
    model = _state(remains, record)
    aggregate = remains.array(members_of(record)["aggregate"]) if record.aggregate else None
    lost = {
        f"the rounds between round {writer.last} and this one": not link.follows,
        counted(damaged, "update"): damaged,
        "its global model": record.model and model is None,
        "its aggregate": record.aggregate and aggregate is None,
    }
    gap = _gap(link, [f"lost {what}" for what, is_lost in lost.items() if is_lost])
    known = None if record.participants is None else participants
    writer.commit(record.round, model, known, time=record.time, aggregate=aggregate, gap=gap, source=record.source)


def _gap(link: Link, losses: list[str]) -> str | None:
    losses = losses + ["no later record confirms this one"] * (not link.is_confirmed)
    note = f"salvaged: {', '.join(losses)}" if losses else None
    return "; ".join(filter(None, [link.record.gap, note])) or None


def _preamble(remains: DamagedLog, chain: Chain, model: State, *, is_same_start: bool) -> Preamble:
    run = chain.run
    frozen, graph_arrays = frozen_of(run).values(), [*constants_of(run), *reference_of(run)]
    wanted = (*frozen, *graph_arrays)
    arrays = {stored.name: values for stored in wanted if (values := remains.array(stored)) is not None}
    if lost := [stored.place for stored in frozen if stored.name not in arrays]:
        raise RuleError("RL-013", f"{lost[0]} is damaged, and no model is whole without it")
    source: dict[str, JsonValue] = run.source | {"salvaged_from": f"sha256:{chain.seal.sha256}" if chain.seal else None}
    preamble = Preamble(run.model_copy(update={"source": source}), arrays)
    damaged = {stored.name for stored in graph_arrays} - set(arrays)
    if is_same_start and not damaged:
        return preamble
    if run.graph is not None and damaged <= {names.REFERENCE_OUTPUT}:
        return _with_new_reference(preamble, run.graph, chain.layout, model)
    source |= {NO_GRAPH: "the architecture was damaged"} if run.graph else {}
    bare = run.model_copy(update={"source": source, "graph": None, "reference": None})
    return Preamble(bare, {stored.name: arrays[stored.name] for stored in frozen})


def _with_new_reference(preamble: Preamble, graph: Graph, layout: Layout, model: State) -> Preamble:
    """The reference output belongs to the first stored model, which is now another."""
    # Deferred: only this needs torch.
    from flaudit.model.interpreter import GraphFunction
    from flaudit.model.tensors import for_analysis, to_numpy

    run, arrays = preamble.run, preamble.arrays
    tensors = {name: for_analysis(values) for name, values in layout.unpack(model, preamble.frozen).items()}
    inputs, constants = arrays[names.REFERENCE_INPUT], [arrays[stored.name] for stored in constants_of(run)]
    output = to_numpy(GraphFunction(graph, constants)(tensors, for_analysis(inputs)))
    reference = Reference(input=describe(inputs), output=describe(output))
    return Preamble(run.model_copy(update={"reference": reference}), {**arrays, names.REFERENCE_OUTPUT: output})
