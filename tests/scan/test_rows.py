"""A row that is off by one would give one client's score to another."""

import numpy as np
import pytest

from flaudit.aggregation import Aggregation
from flaudit.roundlog import RoundLog, State, create_log, rounds
from flaudit.roundlog.schema import Participant, Tensor
from flaudit.roundlog.writer import Preamble
from flaudit.scan import rows as scan
from flaudit.scan.rows import Scan, parts_of, stretches_of


@pytest.mark.parametrize("seed", range(5))
def test_every_way_to_an_updates_row_agrees(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_PART_ROWS", 3)
    monkeypatch.setattr(rounds, "_PARSED_BYTES", 1)
    rng, model = np.random.default_rng(seed), State(np.zeros(2, np.float32), np.zeros(0, np.int64))
    preamble = Preamble.without_module([Tensor(name="w", shape=(2,), dtype="float32")], Aggregation(), {})
    numbers, stored = (5 + np.cumsum(rng.integers(1, 3, 20))).tolist(), []
    with create_log(tmp_path / "log.h5", preamble) as writer:
        writer.commit(5, model)
        for number in numbers:
            entries = [Participant(client=f"{at}", status="no-reply") for at in range(rng.integers(8))]
            for at in np.flatnonzero(rng.random(len(entries)) < 0.7).tolist():
                update = writer.put_update(number, at, np.float32([number, at]))
                entries[at] = Participant(client=f"{at}", weight=at, claimed_weight=at % 3 - 1 or None, update=update)
                stored.append((number, at))
            writer.commit(number, model if number == numbers[15] or rng.random() < 0.4 else None, entries)
    with RoundLog(tmp_path / "log.h5") as log:
        stretches = stretches_of(log, numbers[15])
        whole, parts = Scan(log, stretches, np.empty(0), np.empty(0)), list(parts_of(stretches))
        updates = list(whole.updates())
        assert [(one.round, one.position) for one in updates] == [one for one in stored if one[0] <= numbers[15]]
        assert [one for part in parts for one in part.updates(log)] == updates
        steps = [part.row for part in parts if part.has_step]
        assert sorted(steps + [one.row for one in updates]) == list(range(1, stretches[-1].rows.stop))
        for row, number, position, sender in updates:
            assert whole.change(row).tolist() == [number, position]
            assert whole.rows_in(number)[position] == row
            assert sender == (f"{position}", "aggregated", position, position % 3 - 1 or None)
