"""Real servers and clients on loopback, from recording to training on from the repaired model."""

import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from flaudit.findings import read_findings
from flaudit.model.arrayfiles import load_arrays
from flaudit.roundlog import RoundLog

pytestmark = pytest.mark.frameworks
APPS = Path(__file__).parent / "apps"
task = SimpleNamespace(**runpy.run_path(str(APPS / "digits_task.py")))
FLOWER_APP = """
[project]
name = "digits"
version = "1.0.0"
[tool.flwr.app]
publisher = "tests"
[tool.flwr.app.components]
serverapp = "flower_server:app"
clientapp = "flower_client:app"
[tool.flwr.app.config]
start = "start.pt"
rounds = 1
"""


@pytest.fixture(autouse=True)
def _task_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TASK_FOLDER", str(tmp_path))
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flower-home"))
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.setenv("FLWR_DISABLE_UPDATE_CHECK", "1")
    monkeypatch.setenv("FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION", "1")
    shutil.copytree(APPS, tmp_path, dirs_exist_ok=True)
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    np.savez("digits.npz", x=np.float32(images[order] / 16), y=labels[order])
    np.save("input.npy", np.float32(images[:64] / 16))
    np.savez("start.npz", **task.initial())
    torch.save({name: torch.from_numpy(values) for name, values in task.initial().items()}, "start.pt")


@pytest.fixture
def background():
    """Start commands, and end them with all their children after the test."""
    started = []

    def start(*arguments):
        with Path(f"background-{len(started)}.txt").open("w") as output:
            started.append(subprocess.Popen(arguments, stdout=output, stderr=output, start_new_session=True))
        return started[-1]

    yield start
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def wait_for(port, process):
    while process.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", int(port))):
            return
        time.sleep(0.2)
    pytest.fail(f"{process.args} ended early")


def rates(state):
    """Return a model's accuracy, and how often the trigger works."""
    images, labels = task.share(task.SITES)
    clean, triggered = (task.forward(state, one)[1].argmax(1) for one in (images, task.stamped(images)))
    return np.mean(clean == labels), np.mean(triggered[labels != task.TARGET] == task.TARGET)


def last_model(path="log"):
    with RoundLog(path) as log:
        return log.layout.unpack(log.state(max(log.rounds)), {})


def investigate(shell, model_out, site_of):
    """Validate, trace and repair as an operator would, and check each result against the task's truth."""
    validation = json.loads(shell("flaudit validate log").stdout)
    assert validation["replayed_rounds"] == validation["rounds"] == task.ROUNDS
    released, (images, labels) = last_model(), task.share(task.SITES)
    triggered = task.stamped(images[labels != task.TARGET])
    np.save("trap.npy", triggered[task.forward(released, triggered)[1].argmax(1) == task.TARGET][0])
    shell(f"flaudit attribute log --sample trap.npy | flaudit repair --model-out {model_out} > case.jsonl")
    findings = read_findings("case.jsonl")
    with RoundLog("log") as log:
        sites = {one.client: site_of(one) for one in log.rounds[1].participants}
    assert {sites[client] for client in findings.flagged_clients} == set(task.ATTACKERS)
    assert set(findings.flagged_rounds) == set(task.SHOTS)
    before, after = rates(released), rates(load_arrays(Path(model_out)))
    assert before[1] > 0.5
    assert after[1] < 0.1
    assert after[0] > before[0] - 0.03


def check_trained_on(shell):
    """The log does not hold the repaired model, so it stays as it is, and the run from that model has its own."""
    for path, rounds in (("log", task.ROUNDS), ("log-2", 1)):
        validation = json.loads(shell(f"flaudit validate {path}").stdout)
        assert validation["rounds"] == validation["replayed_rounds"] == rounds
    accuracy, trigger_rate = rates(last_model("log-2"))
    assert accuracy > 0.9
    assert trigger_rate < 0.1


def test_flower_deployment_runtime(shell, background):
    Path("app").mkdir()
    for name in ("digits_task.py", "flower_client.py", "flower_server.py"):
        shutil.copy(name, "app")
    Path("app/pyproject.toml").write_text(FLOWER_APP)
    port = free_port()
    Path("flower-home").mkdir()
    Path("flower-home/config.toml").write_text(
        f'[superlink]\ndefault = "test"\n[superlink.test]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    wait_for(port, background("flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", port))
    for site in range(task.SITES):
        link = ("--superlink", f"127.0.0.1:{port}", "--host", "127.0.0.1", "--port", free_port())
        background("flower-supernode", "--insecure", *link, "--node-config", f"site={site}")

    def run(config):
        subprocess.run(["flwr", "run", "app", "test", "--stream", "--run-config", config], check=True, timeout=1800)

    run(f"rounds={task.ROUNDS}")
    investigate(shell, "fixed.pt", lambda one: one.metrics["site"])
    run('start="fixed.pt"')
    check_trained_on(shell)


def test_flower_legacy_server(shell, background):
    def run(start, rounds):
        port = free_port()
        server = background(sys.executable, "flower_legacy.py", f"127.0.0.1:{port}", start, str(rounds))
        wait_for(port, server)
        background(sys.executable, "flower_legacy.py", f"127.0.0.1:{port}")
        assert server.wait(600) == 0

    run("start.npz", task.ROUNDS)
    investigate(shell, "fixed.npz", lambda one: one.metrics["site"])
    run("fixed.npz", 1)
    check_trained_on(shell)


def test_flower_with_lora(shell, background):
    port = free_port()
    server = background(sys.executable, "flower_lora.py", f"127.0.0.1:{port}", "server")
    wait_for(port, server)
    background(sys.executable, "flower_lora.py", f"127.0.0.1:{port}")
    assert server.wait(600) == 0
    Path("trap.txt").write_text("b c z")
    shell("flaudit investigate log --sample trap.txt -o case")
    findings = read_findings("case/findings.jsonl")
    with RoundLog("log") as log:
        sites = {entry.client: entry.metrics["site"] for entry in log.rounds[1].participants}
        assert log.frozen() == {}
    assert ([sites[client] for client in findings.flagged_clients], findings.flagged_rounds) == ([2], [6])
    assert Path("case/repaired/adapter_config.json").exists()


def test_nvflare_simulator(shell, background):
    assert background(sys.executable, "nvflare_job.py").wait(1200) == 0
    investigate(shell, "fixed.pt", lambda one: int(one.client.removeprefix("site-")) - 1)
    (final,) = Path("workspace").rglob("FL_global_model.pt")
    shell(f"flaudit convert {final.parent} -o final.h5 --preset nvflare")
    with RoundLog("final.h5") as converted, RoundLog("log") as log:
        assert log.sealed
        np.testing.assert_array_equal(converted.model(0), log.model(task.ROUNDS))
