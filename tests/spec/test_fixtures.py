"""Every later release must read the files in spec/fixtures, so never change them or this digest."""

from pathlib import Path

import pytest

from flaudit.inspection.validation import validate
from flaudit.roundlog import RoundLog

FIXTURES = Path(__file__).parents[2] / "spec/fixtures/1.1"
DIGEST = "sha256:052f7f4ec3c1ef77ed2e381efc9aea41087364e31b02c991caea8715912eb169"


@pytest.mark.parametrize("name", ["log", "log.h5"])
def test_log_of_version_1_1_opens_whole(name):
    result = validate(FIXTURES / name, expect=DIGEST)
    assert (result.sealed, len(result.residuals), result.has_architecture, result.cautions) == (True, 2, True, [])
    with RoundLog(FIXTURES / name) as log:
        assert (log.run.version, log.run.task, len(log.run.input.range.low)) == ("1.1", "classification", 4)
        assert [entry.client for entry in log.rounds[2].participants] == ["north", "south", "north"]
