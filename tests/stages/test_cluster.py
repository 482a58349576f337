"""A real Dask scheduler and workers, each in its own process, on the loopback interface."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pytest
from dask import config
from distributed import Client

from flaudit import cluster
from flaudit.cluster import cluster_executor
from flaudit.datasets import load_dataset
from flaudit.errors import InvalidInputError, RuleError, UsageError
from flaudit.inspection.summary import info
from flaudit.methods.screening.settings import Screening
from flaudit.roundlog import RoundLog
from flaudit.scan import rows as scan
from flaudit.scan.scanner import Scanner
from flaudit.stages.attribution import attribute
from flaudit.stages.casefile import open_case
from flaudit.stages.screen import screen
from flaudit.stages.settings import Inquiry
from flaudit.stages.triage import triage
from flaudit.support import progress

# Unless it is told its host, Dask finds its own address by pointing a socket at a public one.
LOOPBACK_ONLY = """
import os, runpy, sys

def check(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        if arguments[1][0] != "127.0.0.1":
            print("left the loopback interface:", event, arguments[1], file=sys.stderr, flush=True)
            os._exit(99)

sys.addaudithook(check)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def started(module, *arguments, folder):
    command = [sys.executable, "-c", LOOPBACK_ONLY, module, *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, env=os.environ | {"DASK_TEMPORARY_DIRECTORY": str(folder)}) as process:
        try:
            yield process
        finally:
            process.kill()


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.workers = folder, stack, []
        file = folder / "scheduler.json"
        scheduler = self.start("distributed.cli.dask_scheduler", "--port", 0, "--scheduler-file", file)
        while not (file.exists() and file.read_text().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.05)
        self.address = json.loads(file.read_text())["address"]
        self.client = stack.enter_context(Client(self.address, set_as_default=False, timeout=300))

    def start(self, module, *arguments):
        return self.stack.enter_context(started(module, *arguments, *LOCAL, folder=self.folder))

    def grow_to(self, count):
        while len(self.workers) < count:
            self.workers.append(self.start("distributed.cli.dask_worker", self.address, "--no-nanny", "--nthreads", 2))
        self.client.wait_for_workers(count, timeout=300)


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with ExitStack() as stack:
        running = Cluster(tmp_path_factory.mktemp("dask"), stack)
        running.grow_to(3)
        yield running


@pytest.fixture
def inquiry(incident, dask, tmp_path):
    return Inquiry(sample=incident.trap, cache_dir=tmp_path / "remote", scheduler=dask.address)


def local_lines(incident, inquiry):
    return attribute(incident.log, replace(inquiry, scheduler=None, cache_dir=inquiry.cache_dir / "local")).lines


def test_workers_read_the_log_and_give_the_local_findings(incident, inquiry, monkeypatch):
    monkeypatch.setattr(scan, "_SURVEY_ROWS", 200)
    expected = local_lines(incident, inquiry)
    monkeypatch.setattr(Scanner, "_measure", lambda *_: pytest.fail("the client scanned a stretch itself"))
    assert attribute(incident.log, inquiry).lines == expected


def test_workers_give_the_local_triage(incident, inquiry, tmp_path, monkeypatch):
    np.save(tmp_path / "plain.npy", load_dataset("digits").test.inputs[0])
    inquiry = replace(inquiry, sample=[incident.trap, tmp_path / "plain.npy"])
    expected = triage(incident.log, replace(inquiry, scheduler=None, cache_dir=tmp_path / "local"))
    monkeypatch.setattr(Scanner, "_measure", lambda *_: pytest.fail("the client scanned a stretch itself"))
    assert triage(incident.log, inquiry) == expected


def test_workers_give_the_local_screen(incident, dask, tmp_path, monkeypatch):
    expected = screen(incident.log, Screening(cache_dir=tmp_path / "local"))
    monkeypatch.setattr(RoundLog, "update", lambda *_: pytest.fail("the client read an update itself"))
    assert screen(incident.log, Screening(cache_dir=tmp_path / "remote", scheduler=dask.address)) == expected


def test_command_needs_only_the_scheduler_and_a_relative_path(incident, inquiry, tmp_path):
    arguments = [
        "attribute",
        "run.h5",
        "--sample",
        "trap.pt",
        "--cache-dir",
        tmp_path,
        "--scheduler",
        inquiry.scheduler,
    ]
    command = [sys.executable, "-c", LOOPBACK_ONLY, "flaudit", *arguments]
    result = subprocess.run(command, cwd=incident.folder, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    records = map(json.loads, result.stdout.splitlines())
    assert {one["client"] for one in records if one["type"] == "client" and one["flagged"]} == incident.attackers


def test_sweep_gives_the_local_runs(dask, shell, tmp_path):
    (tmp_path / "sweep.toml").write_text("clients = 10\nper-round = 4\nrounds = 3\nattack = 'none'\nseed = [1, 2, 3]")
    shell(f"flaudit simulate --sweep sweep.toml -o remote --scheduler {dask.address}")
    shell("flaudit simulate --sweep sweep.toml -o local --jobs 1")
    remote, local = (
        [info(log).digest for log in sorted(tmp_path.glob(f"{one}/*/log.h5"))] for one in ("remote", "local")
    )
    assert len(set(remote)) == 3
    assert remote == local


def test_worker_reports_an_altered_update(incident, inquiry, tmp_path):
    with RoundLog(incident.log) as log:
        update = log.update(30, 2).tobytes()
    (tmp_path / "altered.h5").write_bytes(incident.log.read_bytes().replace(update, bytes(len(update))))
    with pytest.raises(RuleError, match=r"in round 30 was altered.*RL-013"):
        attribute(tmp_path / "altered.h5", inquiry)


def test_worker_refuses_another_log_at_the_same_path(incident, clean, inquiry, tmp_path):
    path = shutil.copy(incident.log, tmp_path / "log.h5")
    with open_case(path, inquiry) as case:
        shutil.copy(clean.log, tmp_path / "other.h5").replace(path)
        with pytest.raises(InvalidInputError, match="a worker finds another log"):
            _ = case.scan


def test_worker_of_another_version_is_refused(dask, monkeypatch):
    monkeypatch.setattr(cluster, "__version__", "0.0")
    with cluster_executor(dask.address) as executor, pytest.raises(UsageError, match="a Dask worker has flaudit"):
        list(executor.map(abs, [-1]))


def test_call_with_the_whole_process_has_our_working_directory(dask, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with cluster_executor(dask.address, whole_process=True) as executor:
        assert set(executor.map(os.path.realpath, ["log"] * 30)) == {os.path.realpath("log")}


def test_map_keeps_the_order(dask):
    with cluster_executor(dask.address) as executor:
        assert list(executor.map(divmod, range(50), [7] * 50)) == [divmod(one, 7) for one in range(50)]
        assert list(executor.map(abs, [])) == []


@pytest.mark.parametrize("address", ["", "scheduler.json", "inproc://127.0.0.1/1/1", "tcp://127.0.0.1"])
def test_malformed_address_is_a_usage_error(address):
    with pytest.raises(UsageError, match="--scheduler must be an address"), cluster_executor(address):
        pass


def test_absent_scheduler_is_a_system_error():
    with socket.socket() as unheard, config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        unheard.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(OSError, match="no Dask scheduler answers"), cluster_executor(address):
            pass


def test_missing_dask_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(UsageError, match=r"flaudit\[dask\]"), cluster_executor("tcp://127.0.0.1:1"):
        pass


def test_killed_workers_change_no_finding(incident, inquiry, dask, monkeypatch):
    monkeypatch.setattr(scan, "_SURVEY_ROWS", 100)
    expected = local_lines(incident, inquiry)

    def kill_the_busiest(items, description, total):
        for at, item in enumerate(items):
            if at == 1 and description in ("surveying", "scanning"):
                pids, held, running = dask.client.run(os.getpid), dask.client.has_what(), dask.client.processing()
                load = {worker: len(held[worker]) + len(running[worker]) for worker in pids}
                busiest = max(load, key=load.get)
                assert load[busiest]
                (victim,) = (one for one in dask.workers if one.pid == pids[busiest])
                victim.kill()
                while busiest in dask.client.nthreads():
                    time.sleep(0.05)
            yield item

    token = progress.reporter.set(kill_the_busiest)
    try:
        assert attribute(incident.log, inquiry).lines == expected
    finally:
        progress.reporter.reset(token)
    assert len(dask.client.nthreads()) == 1
