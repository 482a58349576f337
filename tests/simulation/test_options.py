import shlex

import pytest
from typer.testing import CliRunner

from flaudit.cli.main import app
from flaudit.errors import UsageError


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--attack none --shots 5", "--shots does nothing with --attack none"),
        ("--attack none --poison-fraction 0.3125", "--poison-fraction does nothing"),
        ("--source 1", "--source does nothing with --attack cba"),
        ("--attack blended --trigger-offset 0", "--trigger-offset does nothing"),
        ("--attack label-flip --opacity 0.5", "--opacity does nothing"),
        ("--attack constrain --boost 3", "--boost does nothing"),
        ("--trigger-item 3", "--trigger-item needs click sessions"),
        ("--trim 0.2", "--trim does nothing with --aggregator mean"),
        ("--aggregator median --weighting size", "--weighting does nothing"),
        ("--aggregator median --clip 1", "--clip needs --aggregator mean"),
        ("--server-momentum 0.5", "--server-momentum does nothing"),
        ("--data-dir .", "--data-dir does nothing with --dataset digits"),
        ("--dataset diginetica --data-dir . --download", "--download does nothing"),
        ("--dataset clicks.csv --dirichlet 0.1", "--dirichlet does nothing with click sessions"),
        ("--dataset clicks.csv --trigger-size 2", "--trigger-size does nothing with click sessions"),
        ("--dataset clicks.csv --recipe central --attack none --clients 5", "--clients does nothing"),
        ("--architecture niser", "needs click sessions"),
        ("--jobs 2", "--jobs needs --sweep"),
        ("--device tpu", "--device must be"),
        ("--trap trap.png", "must end in"),
        ("--truth truth.csv", "must end in"),
        ("-o run.npz", "cannot be written as .npz"),
    ],
)
def test_simulate_refuses_an_option_that_would_do_nothing(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=cause):
        CliRunner().invoke(app, shlex.split(f"simulate -o run.h5 --rounds 1 {options}"), catch_exceptions=False)
    assert list(tmp_path.iterdir()) == []
