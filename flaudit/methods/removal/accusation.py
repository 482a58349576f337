"""What is to be taken out of the model, and where in the log it lies."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from flaudit.aggregation import Vector
from flaudit.methods.influence.tracing import Trace
from flaudit.roundlog import RoundLog
from flaudit.scan.changes import Changes, Mask


class Located(NamedTuple):
    """Updates or steps, those that hold the attack, and those that can show what honest changes do."""

    changes: Changes
    guilty: Mask
    honest: Mask


@dataclass(frozen=True)
class Accusation:
    """Each attacker's rounds, and all attack rounds."""

    clients: Mapping[str, Collection[int]]
    rounds: Collection[int]

    @classmethod
    def of(cls, clients: Mapping[str, Collection[int]], rounds: Collection[int]) -> Self:
        """Join the rounds that were flagged with those of the accused."""
        return cls(clients, {*rounds, *(number for numbers in clients.values() for number in numbers)})

    def model_before(self, log: RoundLog) -> Vector:
        """Return a copy of the last stored model before the attack."""
        return np.array(log.model(log.checkpoint_before(min(self.rounds))))

    def locate(self, trace: Trace) -> Located:
        """Return the attack among the updates or, if any of its rounds has none to judge, among the steps."""
        scan, attacked = trace.scan, sorted(self.rounds)
        ends = np.searchsorted([stretch.after for stretch in scan.stretches], attacked)
        rows = {scan.stretches[end].row for end in ends if 0 < end < len(scan.stretches)}
        if not rows.isdisjoint(stretch.row for stretch in trace.blind_stretches):
            changes = trace.all_steps
            guilty = np.isin(changes.rows, list(rows))
            return Located(changes, guilty, ~guilty)
        changes, guilty_rows, tainted_rows = trace.all_updates, [], []
        for row, number, _, sender in scan.updates():
            shots = self.clients.get(sender.client, ()) if self.clients else self.rounds
            if number in shots and sender.status == "aggregated":
                guilty_rows.append(row)
            # An attacker's later updates may hold a little of the backdoor, which would then seem usual.
            if number in shots or (sender.client in self.clients and number >= attacked[0]):
                tainted_rows.append(row)
        return Located(changes, np.isin(changes.rows, guilty_rows), ~np.isin(changes.rows, tainted_rows))
