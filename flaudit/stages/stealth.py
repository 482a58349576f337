"""How an attack looks to the usual checks during training (Zeng et al., 2022, section III-C)."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np

from flaudit.aggregation import Vector
from flaudit.findings import Findings
from flaudit.findings.schema import Edited, LogReference, Sample
from flaudit.methods.fedcav import LossCheck, check_losses
from flaudit.methods.hflens import MAX_MODELS, MIN_MODELS, Features, ModelMap, coordinates, map_models
from flaudit.methods.likeness import Comparison, Likeness, compare, likeness_of
from flaudit.roundlog import RoundLog
from flaudit.roundlog.attendance import attendance_of
from flaudit.roundlog.schema import Participant
from flaudit.stages.analyst import check_clients, check_rounds
from flaudit.stages.settings import Stealth
from flaudit.stages.source import Source, open_source
from flaudit.support.progress import tracked
from flaudit.support.wording import counted, listed

Sending = tuple[int, str]
"""An update's round and client."""
Item = TypeVar("Item")
_SIZE = "claimed_weight"


@dataclass(frozen=True, kw_only=True)
class Visibility:
    """How suspect updates look to three checks that need no trapped sample. It accuses and clears nobody.

    Attributes:
        log: The log that this is about.
        suspect_rounds: The rounds that are marked.
        suspect_updates: How many updates are marked.
        likeness: The clients' models against the global model: the paper's Table I.
        losses: FedCav's check.
        global_models: HFLens's map of the global models.
        local_models: The same, of the clients' models.
        notes: What was left out, and why.
    """

    log: LogReference
    suspect_rounds: list[int]
    suspect_updates: int
    likeness: list[Comparison]
    losses: list[LossCheck]
    global_models: ModelMap | None
    local_models: ModelMap | None
    notes: list[str]


def stealth(source: Source, settings: Stealth = Stealth()) -> Visibility:
    """Run the three checks on a log, in one pass. The suspects are the stream's, unless the settings name some.

    Raises:
        UsageError: The settings name a round or a client that the log lacks.
    """
    findings, log = open_source(source, settings.log, accept_edited=settings.accept_edited)
    with log:
        released = next((sample.released for sample in findings.of(Sample)), max(log.rounds))
        rounds, suspects = _suspects(findings, log, released, settings)
        updates, local_features, unusable = _read_updates(log, released, suspects)
        losses = check_losses(log, released, settings.loss_name)
        global_models = map_models(list(_global_features(log, released, rounds)))
        local_models = map_models(local_features)
        reported = sorted({name for record in log.rounds.values() for name in _reported(record.participants or ())})
    notes = {
        "The findings were edited, and accepted with --accept-edited.": findings.of(Edited),
        "The log was not sealed; later rounds may be missing.": not log.sealed,
        "The log marks gaps; flaudit info says why.": any(record.gap for record in log.rounds.values()),
        "No update is suspect. Pipe in findings that name attackers, or pass --clients.": updates and not suspects,
        "The log holds no update together with the model that it started from.": not updates and not unusable,
        f"Left out: {counted(unusable, 'update')}, zero, not finite or without its starting model.": unusable,
        f"FedCav needs clients to report {settings.loss_name!r}, or another metric named by --loss-name. "
        f"The log has: {listed([name for name in reported if name != _SIZE], 10) or 'none'}.": not losses,
        f"A map needs at least {MIN_MODELS} different models.": not global_models or (updates and not local_models),
        f"A map shows at most {MAX_MODELS:,} models, chosen at random.": max(len(updates), released) > MAX_MODELS,
    }
    return Visibility(
        log=findings.header.log,
        suspect_rounds=sorted(rounds),
        suspect_updates=sum((update.round, update.client) in suspects for update in updates),
        likeness=compare(updates, suspects),
        losses=losses,
        global_models=global_models,
        local_models=local_models,
        notes=[note for note, applies in notes.items() if applies],
    )


def _suspects(findings: Findings, log: RoundLog, released: int, settings: Stealth) -> tuple[set[int], set[Sending]]:
    sent = attendance_of(log, released).sent
    check_rounds(settings.rounds or (), log, released)
    check_clients(sorted(settings.clients or ()), sent, released)
    rounds = set(findings.flagged_rounds if settings.rounds is None else settings.rounds)
    accused = {suspect.client: () if settings.rounds else suspect.rounds for suspect in findings.accused}
    if settings.clients is not None:
        accused = dict.fromkeys(settings.clients, ())
    suspects = {
        (number, client)
        for client, shots in accused.items()
        for number in sent.get(client, ())
        if number in (shots or rounds or [number])
    }
    return rounds | {number for number, _ in suspects}, suspects


def _read_updates(
    log: RoundLog, released: int, suspects: Collection[Sending]
) -> tuple[list[Likeness], list[Features], int]:
    """Return each update's likeness, the features of those to be mapped, and how many could not be used."""
    count, checkpoints = log.layout.parameter_count, set(log.checkpoints)
    numbers = [number for number, outline in log.rounds.outlines.items() if number <= released and outline.stored]
    stored = [(number, sender.client) for number in numbers for _, sender in log.rounds[number].updates]
    mapped, kept = _sample(stored, suspects), coordinates(count)
    updates, features = [], []
    for record in tracked((log.rounds[number] for number in numbers), "comparing updates", len(numbers)):
        if record.round - 1 not in checkpoints:
            continue
        start = log.model(record.round - 1)[:count]
        for position, sender in record.updates:
            update, sending = log.update(record.round, position)[:count], (record.round, sender.client)
            if (measures := likeness_of(start, update)) is None:
                continue
            updates.append(Likeness(*sending, *measures))
            if sending in mapped:
                step = update[kept]
                features.append(Features(*sending, sending in suspects, _reported([sender]), start[kept] + step, step))
    return updates, features, len(stored) - len(updates)


def _global_features(log: RoundLog, released: int, rounds: Collection[int]) -> Iterator[Features]:
    kept = coordinates(log.layout.parameter_count)
    previous = {after: before for before, after in pairwise(log.checkpoints) if after <= released}
    marked = {after for after, before in previous.items() if any(before < number <= after for number in rounds)}
    chosen = sorted(_sample(list(previous), marked))
    models: dict[int, Vector] = {
        number: log.model(number)[kept] for number in {*chosen, *(previous[number] for number in chosen)}
    }
    for number in chosen:
        weights, before = models[number], models[previous[number]]
        if np.isfinite([weights, before]).all():
            reported = _reported(log.rounds[number].participants or ())
            yield Features(number, None, number in marked, reported, weights, weights - before)


def _reported(participants: Sequence[Participant]) -> dict[str, float]:
    """Return the mean of each number that these clients reported."""
    numbers = defaultdict(list)
    for sender in participants:
        size = {} if sender.claimed_weight is None else {_SIZE: sender.claimed_weight}
        for name, value in ((sender.metrics or {}) | size).items():
            numbers[name].append(value)
    return {name: sum(value / len(values) for value in values) for name, values in numbers.items()}


def _sample(items: Sequence[Item], marked: Collection[Item]) -> set[Item]:
    """Return as many items as a map can show, at random, except that marked ones get half the room first."""
    shuffled = [items[at] for at in np.random.default_rng(0).permutation(len(items))]
    first = [place for place in shuffled if place in marked][: MAX_MODELS // 2]
    return set(list(dict.fromkeys(first + shuffled))[:MAX_MODELS])
