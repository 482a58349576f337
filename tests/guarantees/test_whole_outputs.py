import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

WRITERS = [
    "convert log -o out/copy.h5",
    "convert log.h5 -o out/copy",
    "convert cut.h5 -o out/salvaged.h5 --salvage",
    "repair findings.jsonl --model-out out/fixed.pt",
    "compliance-report log.h5 --as-of 2026-12-04 -o out/report.md",
]


@pytest.fixture
def out(here):
    Path("cut.h5").write_bytes(Path("log.h5").read_bytes()[:40_000])
    Path("out").mkdir()
    return Path("out")


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize("command", WRITERS)
def test_killed_writer_leaves_its_output_whole_or_absent(flaudit, out, contents, command):
    calls = int(flaudit(command, watched="out").rpartition("\n")[2])
    whole, rng, killed = contents(out), random.Random(0), 0
    for share in range(5):
        empty(out)
        moment = rng.randint(calls * share // 5, calls * (share + 1) // 5) + 1
        killed += not flaudit(command, [0, -signal.SIGKILL], "out", moment).rpartition("\n")[2].isdigit()
        assert contents(out) in ({}, whole)
    assert whole
    assert killed >= 3


@pytest.mark.parametrize("command", WRITERS)
def test_full_disk_is_a_system_failure_that_leaves_nothing(flaudit, out, command):
    flaudit(command)
    size = max(path.stat().st_size for path in out.rglob("*") if path.is_file())
    for limit in (0, size // 2, size - 1):
        empty(out)
        assert "File too large" in flaudit(command, 5, FSIZE=limit)
        assert list(out.iterdir()) == []


def test_full_disk_does_not_crash_hdf5_at_exit(here, shell):
    assert "Traceback" not in shell("ulimit -f 20; flaudit convert log -o copy.h5", 5).stderr


@pytest.mark.parametrize(
    ("event", "number"),
    [("os.close(reading); os.write(writing, b'x')", signal.SIGPIPE), ("signal.raise_signal(1)", signal.SIGHUP)],
)
def test_closed_pipe_or_terminal_leaves_nothing(tmp_path, event, number):
    program = f"""
import os, pathlib, signal
from flaudit.cli import main
from flaudit.support.outputs import publishing

def job(**_):
    reading, writing = os.pipe()
    with publishing(pathlib.Path("out")) as partial:
        partial.write_text("half")
        {event}

signal.signal(signal.SIGHUP, signal.SIG_DFL)
main.app = job
main.main()
"""
    job = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=False)
    assert (job.returncode, list(tmp_path.iterdir())) == (128 + number, [])


def test_closed_output_is_a_failure_and_messages_never_take_its_place(here, shell):
    assert "closed" in shell("flaudit info log >&-", 5).stderr
    assert shell("flaudit info gone 2>&-", 5).stdout == ""


def test_name_that_no_stream_can_hold_is_refused_before_any_work(flaudit, out):
    assert "not UTF-8" in flaudit("convert log -o out/\udcfe.h5", 2)
    assert list(out.iterdir()) == []


@pytest.mark.parametrize("command", WRITERS[:2])
def test_next_run_clears_what_a_killed_one_left(flaudit, out, command):
    calls = int(flaudit(command, watched="out").rpartition("\n")[2])
    empty(out)
    flaudit(command, -signal.SIGKILL, "out", calls // 2)
    assert list(out.glob(".*"))
    flaudit(command)
    assert not list(out.glob(".*"))


@pytest.mark.parametrize(
    ("command", "last_step"),
    [
        ("investigate findings.jsonl -o out/new", "flaudit.report.investigation.render"),
        ("investigate findings.jsonl -o out --force", "flaudit.report.investigation.render"),
        ("repair findings.jsonl --model-out out/repaired.safetensors --force", "flaudit.cli.pipe.write_bytes"),
    ],
)
def test_signal_after_the_repair_puts_everything_back(out, command, last_step):
    earlier = dict.fromkeys(("findings.jsonl", "repaired.safetensors", "report.html"), "earlier")
    for name, text in earlier.items():
        (out / name).write_text(text)
    program = f"""
import pathlib, signal, unittest.mock
from flaudit.cli.main import main

def stop(*_):
    assert any(model.stat().st_size > 100 for model in pathlib.Path("out").rglob("repaired.safetensors"))
    signal.raise_signal(signal.SIGTERM)

with unittest.mock.patch("{last_step}", stop):
    main()
"""
    job = subprocess.run([sys.executable, "-c", program, *command.split()], stdout=subprocess.DEVNULL, check=False)
    assert (job.returncode, {path.name: path.read_text() for path in out.iterdir()}) == (143, earlier)
