from datetime import UTC, date, datetime
from itertools import count

import numpy as np
import pytest

from flaudit.aggregation import Aggregation
from flaudit.compliance.facts import Facts
from flaudit.compliance.reading import read_manifest
from flaudit.findings import Findings
from flaudit.roundlog import RoundLog, State, create_log
from flaudit.roundlog.schema import Participant, Run, Tensor
from flaudit.roundlog.writer import Preamble


def write_log(
    path,
    *,
    dated=True,
    updates=True,
    attendance=True,
    weights=(0.5, 0.5),
    status="aggregated",
    year=2026,
    rounds=(1, 2, 3),
    flawed=(),
    clients="ab",
):
    """Three rounds, at noon on 10, 20 and 30 March. The updates of `a` have length 1, and those of `b` length 4."""
    tensors = [Tensor(name="w", shape=(1,), dtype="float32")]
    run = Run(format="flaudit-round-log", version="1.1", tensors=tensors, aggregation=Aggregation())
    model = State(np.zeros(1, np.float32), np.empty(0, np.int64))
    with create_log(path, Preamble(run)) as writer:
        writer.commit(0, model)
        for number in rounds:
            stored = [writer.put_update(number, at, np.float32([4**at])) if updates else None for at in (0, 1)]
            weight = weights[1] if status == "aggregated" else None
            participants = [
                Participant(client=clients[0], weight=weights[0], update=stored[0]),
                Participant(client=clients[1], weight=weight, update=stored[1], status=status),
            ]
            time = datetime(year, 3, 10 * number, 12, tzinfo=UTC) if dated else None
            writer.commit(
                number,
                model,
                participants if attendance else None,
                time=time,
                gap="lost b" if number in flawed or number - 1 not in (0, *rounds) else None,
            )


@pytest.fixture
def facts_of(tmp_path):
    """Return the facts of a small log, a manifest's text and some findings."""
    numbers, logs = count(), []

    def build(manifest="", records=(), as_of=date(2026, 6, 1), **log_options):
        path = tmp_path / f"log{next(numbers)}.h5"
        write_log(path, **log_options)
        logs.append(log := RoundLog(path))
        (tmp_path / "manifest.toml").write_text(manifest)
        declared = read_manifest(tmp_path / "manifest.toml", log.clients()).manifest
        return Facts(log, Findings.about(path, log.digest).extended(records), declared, as_of)

    yield build
    for log in logs:
        log.close()
