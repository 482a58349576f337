import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from flaudit.errors import InvalidInputError, UsageError
from flaudit.roundlog import RoundLog
from flaudit.simulation.processes import process_pool
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Federation
from flaudit.simulation.sweep import plan_sweep, run_sweep
from flaudit.simulation.sweep_file import Variant, read_sweep
from flaudit.simulation.training import Client

SMALL = "clients = 10\nper-round = 4\nrounds = 8\nfirst-round = 6\nshots = 1\n"


@pytest.fixture
def read(tmp_path):
    def saved_and_read(text, base=Variant()):
        (tmp_path / "sweep.toml").write_text(text)
        return read_sweep(tmp_path / "sweep.toml", base)

    return saved_and_read


@pytest.fixture
def swept(read, tmp_path):
    def run(text, part=(1, 1)):
        with process_pool(1) as pool:
            return run_sweep(plan_sweep(read(text), tmp_path / "runs", part), pool)

    return run


@pytest.fixture
def trainings(monkeypatch):
    """A list that grows by one for each local training."""
    calls, train = [], Client.train
    monkeypatch.setattr(Client, "train", lambda *given, **named: calls.append(1) or train(*given, **named))
    return calls


def test_lists_multiply_and_cases_add(read):
    variants = read("\ufeffSeed = [1, 2]\nshots = 3\n[[case]]\n[[case]]\nshots = [3, 4]\n")
    assert [(run.federation.seed, run.attack.shots) for run in variants] == [(1, 3), (2, 3), (1, 4), (2, 4)]


def test_name_follows_the_settings_and_the_data_but_not_the_spelling(read, tmp_path):
    assert read("boost = 2\nper-round = 5\nrounds = 62")[0].name == read("Per_Round = 5\nboost = 2.0")[0].name
    assert len({variant.name for variant in read("boost = [2, 3]\nlr = [0.1, 0.2]")}) == 4
    names = set()
    for value in ([0], [0, 1]):
        np.savez(tmp_path / "own.npz", x=value)
        names.add(read('dataset = "own.npz"')[0].name)
    assert len(names) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("shots = ", "not TOML"),
        pytest.param("shots = " + "[" * 5000, "nested", id="nested"),
        ("shot = 3", "'shot' is not a setting"),
        ("shots = 2.5", "valid integer"),
        ("shots = true", "valid integer"),
        ("shots = []", "empty"),
        ("shots = 0", "at least 1"),
        ("lr = nan", "lr"),
        ('attack = "cbaa"', "'cba'"),
        ("per-round = 1\nper_round = 2", "twice"),
        ("[case]\nshots = 1", r"\[\[case\]\]"),
        pytest.param(
            "".join(f"{key} = {list(range(1, 999))}\n" for key in ("seed", "shots", "lr")), "limit", id="huge"
        ),
    ],
)
def test_bad_file_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read(text)


def test_each_run_keeps_only_the_options_that_it_can_use(read):
    variants = read('attack = ["cba", "none"]\nshots = [1, 2]\naggregator = ["mean", "multi-krum"]\ntrim = 0.3')
    assert [(run.attack.shots, run.server.trim) for run in variants] == [
        (shots, trim) for shots in (1, 2, None) for trim in (None, 0.3)
    ]
    with pytest.raises(UsageError, match="--source does nothing with --attack"):
        read('attack = ["cba", "dba"]\nsource = 2')


def test_option_given_twice_is_refused(read):
    assert read("shots = 2", Variant(Federation(seed=3)))[0].federation.seed == 3
    with pytest.raises(UsageError, match="--seed is also set"):
        read("seed = [1, 2]", Variant(Federation(seed=3)))


def test_runs_share_their_first_rounds_and_equal_those_made_alone(swept, trainings, tmp_path):
    runs = swept(SMALL + '[[case]]\nattack = ["cba", "dba"]\n[[case]]\nsecure = true\n')
    assert len(trainings) == 4 * (5 + 3 * 3)
    for run in runs:
        variant = run.variant
        alone = simulate(tmp_path / "alone.h5", variant.federation, variant.attack, variant.server, force=True)
        with RoundLog(run.log) as log:
            assert log.digest == alone.findings.header.log.digest


def test_rerun_trains_only_what_is_missing(swept, trainings):
    text = SMALL + 'attack = ["cba", "dba"]'
    lost, _ = swept(text)
    shutil.rmtree(lost.folder)
    trainings.clear()
    assert all(run.log.exists() for run in swept(text))
    assert len(trainings) == 4 * 3


@pytest.mark.parametrize("count", [1, 2, 4, 9])
def test_parts_cover_each_run_once(read, tmp_path, count):
    variants = read("shots = [1, 2, 3]\nseed = [0, 1]")
    parts = [plan_sweep(variants, tmp_path, (index + 1, count)) for index in range(count)]
    assert sorted(run.folder.name for part in parts for run in part) == sorted(variant.name for variant in variants)
    assert count != 2 or [{run.variant.federation.seed for run in part} for part in parts] == [{0}, {1}]


def test_impossible_run_is_refused_before_any_is_made(swept, tmp_path):
    with pytest.raises(UsageError, match='"attackers": 11'):
        swept(SMALL + "attackers = [1, 11]")
    with pytest.raises(UsageError, match="counts from 1"):
        swept(SMALL, (0, 2))
    assert not (tmp_path / "runs").exists()


def test_command_runs_in_parallel_and_goes_on_after_a_failure(shell, tmp_path):
    (tmp_path / "sweep.toml").write_text(SMALL + "boost = [1e38, 2]")
    result = shell("flaudit simulate --sweep sweep.toml -o runs --jobs 2 --seed 3", status=4)
    failed, done = map(json.loads, result.stdout.splitlines())
    assert (failed["status"], done["status"], done["options"]["seed"]) == ("failed", "done", 3)
    assert "diverged" in result.stderr
    assert {path.name for path in (tmp_path / "runs").iterdir()} == {"trunks", done["name"]}
    listed = shell("flaudit simulate --sweep sweep.toml -o runs --seed 3 --dry-run").stdout.splitlines()
    assert [json.loads(line)["status"] for line in listed] == ["pending", "done"]


def test_workers_end_with_the_command_and_leave_no_partial_run(tmp_path):
    (tmp_path / "sweep.toml").write_text("rounds = 100000\nfirst-round = 1\nseed = [0, 1]")
    command = ["flaudit", "simulate", "--sweep", "sweep.toml", "-o", "runs", "--jobs", "2"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            while not list(tmp_path.glob("runs/.flaudit-*")) and process.poll() is None:
                time.sleep(0.1)
            process.terminate()
            process.communicate(timeout=300)  # The workers hold the pipe open for as long as they live.
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 128 + signal.SIGTERM
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["trunks"]


def test_the_papers_sweeps_share_their_main_run():
    files = [path for path in (Path(__file__).parents[2] / "benchmarks/paper_sweeps").iterdir() if path.stem != "clean"]
    assert len(set.intersection(*({variant.name for variant in read_sweep(path)} for path in files))) == 1


def test_manuals_example_runs(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/sweeps.md").read_text()
    sweep, code = (re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("toml", "python"))
    monkeypatch.chdir(tmp_path)
    Path("sweep.toml").write_text(sweep)
    exec(code, {"__name__": "__main__"})
    assert capsys.readouterr().out.count("log.h5") == len(list(tmp_path.glob("runs/*/log.h5"))) == 5
