"""Updates that cannot be measured are named, and the rest is still judged."""

import numpy as np
import pytest

from flaudit.errors import InsufficientEvidenceError, RuleError
from flaudit.findings.schema import Skipped
from flaudit.roundlog import RoundLog, create_log
from flaudit.roundlog.schema import Participant
from flaudit.roundlog.writer import Preamble
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Inquiry


def rewrite(source, target, change, last_model=62):
    """Copy a log, passing each round's list of (participant, update) through `change`."""
    with RoundLog(source) as log:
        arrays = {stored.name: log.read(stored) for stored in log.run_arrays()}
        with create_log(target, Preamble(log.run, arrays)) as writer:
            writer.commit(0, log.state(0))
            for number, record in list(log.rounds.items())[1:]:
                sent = change(number, [(one, log.update(number, at)) for at, one in record.updates])
                participants = [
                    one.model_copy(update={"update": writer.put_update(number, at, update)})
                    for at, (one, update) in enumerate(sent)
                ]
                writer.commit(number, log.state(number) if number <= last_model else None, participants)
    return target


def test_rejected_garbage_is_named_and_blinds_nothing(incident, tmp_path):
    values = {"nan": np.nan, "infinite": np.inf, "enormous": 3e38, "zero": 0.0}

    def add_garbage(number, sent):
        garbage = [
            (Participant(client=name, status="rejected"), np.full_like(sent[0][1], value))
            for name, value in values.items()
        ]
        return sent + garbage * (number == 44)

    findings = attribute(rewrite(incident.log, tmp_path / "log.h5", add_garbage), Inquiry(sample=incident.trap))
    assert {(one.round, one.client) for one in findings.of(Skipped)} == {(44, name) for name in values}
    assert (set(findings.flagged_clients), findings.flagged_rounds) == (incident.attackers, incident.rounds)


def test_log_whose_last_models_are_lost_is_not_judged_on_an_earlier_one_unasked(incident, tmp_path):
    log = rewrite(incident.log, tmp_path / "log.h5", lambda _, sent: sent, last_model=39)
    with pytest.raises(InsufficientEvidenceError, match="--released 39"):
        attribute(log, Inquiry(sample=incident.trap))
    assert attribute(log, Inquiry(sample=incident.trap, released=39)).flagged_clients == []


def test_log_that_hides_the_attackers_updates_is_refused_not_called_clean(incident, tmp_path):
    def hide(number, sent):
        return [
            (one, update)
            for one, update in sent
            if number not in incident.rounds or one.client not in incident.attackers
        ]

    with pytest.raises(RuleError, match=r"round 40.*RL-016"):
        attribute(rewrite(incident.log, tmp_path / "log.h5", hide), Inquiry(sample=incident.trap))
