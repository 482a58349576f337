import numpy as np
import pytest

from flaudit.roundlog import RoundLog
from flaudit.simulation.loop import Rounds
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Federation, Server


def test_reports_start_at_chance_and_improve(incident):
    with RoundLog(incident.log) as log:
        first, last = (
            {
                name: np.mean([client.metrics[name] for client in record.participants])
                for name in record.participants[0].metrics
            }
            for record in (log.rounds[1], log.rounds[39])
        )
    assert first["inference_loss"] == pytest.approx(np.log(10), abs=0.2)
    assert first["loss"] < first["inference_loss"]
    assert last["loss"] < last["inference_loss"] < first["loss"] / 2
    assert last["accuracy"] > 0.7 > first["accuracy"]


def test_reporting_changes_no_weight(tmp_path, monkeypatch):
    def trained():
        federation = Federation(architecture="resnet", clients=30, per_round=3, rounds=3)
        simulate(tmp_path / "run.h5", federation, force=True, threads=1)
        with RoundLog(tmp_path / "run.h5") as log:
            return log.rounds[3].model

    reporting = trained()
    monkeypatch.setattr(Rounds, "_tested", lambda *_: {})
    assert trained() == reporting


@pytest.mark.parametrize("server", [Server(secure=True), Server(checkpoint_every=2)])
def test_no_client_is_tested_for_a_log_without_reports(tmp_path, monkeypatch, server):
    monkeypatch.setattr(Rounds, "_tested", lambda *_: pytest.fail("a report was made"))
    simulate(tmp_path / "run.h5", Federation(rounds=2), server=server)
