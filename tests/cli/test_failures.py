import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from flaudit.findings import dump_findings, read_findings
from flaudit.findings.schema import Repair
from flaudit.roundlog import names
from flaudit.stages.settings import Inquiry
from flaudit.stages.similarity import similarity


def assert_refused(shell, folder, command, status, cause):
    before = set(folder.rglob("*"))
    result = shell(command, status)
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout == ""
    assert set(folder.rglob("*")) == before


@pytest.mark.parametrize("stage", ["repair --model-out fixed.pt", "investigate -o case"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("head -n 20", "cut short"),
        ("head -c 5000", "cut short"),
        ("head -c 0", "empty"),
        ("""sed 's/"flagged":true/"flagged":false/'""", "edited"),
    ],
)
def test_damaged_stream_is_no_result(piped, shell, tmp_path, stage, damage, cause):
    assert_refused(shell, tmp_path, f"{damage} {piped}/clients.jsonl | flaudit {stage}", 3, cause)


def test_failure_upstream_is_a_failure_downstream(shell, tmp_path):
    assert_refused(shell, tmp_path, "flaudit similarity gone.h5 | flaudit detect-rounds", 3, "earlier command")


@pytest.mark.parametrize("is_cached", [False, True])
def test_altered_log_is_refused(evidence, shell, tmp_path, is_cached):
    if is_cached:
        Path("saved.jsonl").write_bytes(dump_findings(similarity("run.h5", Inquiry(sample="trap.pt"))))
    times = Path("run.h5").stat()
    with h5py.File("run.h5", "r+") as file:
        file[names.update(40, 0)][5] += 1
    os.utime("run.h5", ns=(times.st_atime_ns, times.st_mtime_ns))
    source = "saved.jsonl" if is_cached else "run.h5 --sample trap.pt"
    assert_refused(shell, tmp_path, f"flaudit investigate {source} -o case", 3, "round 40")


def test_sample_of_the_wrong_shape_is_refused(evidence, shell, tmp_path):
    np.save("wide.npy", np.zeros((1, 28, 28), np.float32))
    command = "flaudit investigate run.h5 --sample wide.npy -o case"
    assert_refused(shell, tmp_path, command, 3, "[1, 28, 28], but the model takes [1, 8, 8]")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("attribute --no-such-option", 2, "--no-such-option"),
        ("attribute run.h5", 2, "--sample"),
        ("attribute run.h5 --sample trap.pt --rounds 5-3", 2, "--rounds"),
        ("attribute run.h5 --sample trap.pt --alpha nan", 2, "--alpha"),
        ("validate truth.json", 3, "RL-001"),
        ("validate run.h5 --expect sha256:00", 3, "digest"),
        ("attribute run.h5 --sample trap.pt --released 99", 4, "round 99"),
        ("attribute {piped}/rounds.jsonl --label 8", 4, "not the one deployed"),
        ("attribute run.h5 --sample gone.pt", 5, "gone.pt"),
        ("info gone.h5", 5, "gone.h5"),
        ("convert run.h5 -o gone/copy.h5", 5, "gone"),
    ],
)
def test_each_kind_of_failure_has_its_status(evidence, piped, shell, tmp_path, arguments, status, cause):
    assert_refused(shell, tmp_path, f"flaudit {arguments.format(piped=piped)}", status, cause)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_full_disk_is_a_system_failure(piped, shell, tmp_path):
    assert_refused(shell, tmp_path, f"flaudit attribute {piped}/rounds.jsonl > /dev/full", 5, "No space")


def test_bug_exits_with_1_and_keeps_its_traceback(shell):
    script = "import flaudit.cli.main as cli; cli.app = lambda **_: 1 / 0; cli.main()"
    assert "ZeroDivisionError" in shell(f"python -c '{script}'", 1).stderr


def test_fail_on_findings_exits_with_10_after_the_whole_stream(piped, shell):
    result = shell(f"flaudit attribute {piped}/rounds.jsonl --fail-on-findings", 10)
    assert result.stdout == (piped / "clients.jsonl").read_text()


def test_too_short_a_log_is_inconclusive_and_nothing_is_repaired(shell, tmp_path):
    log = Path(__file__).parents[2] / "spec/conformance/valid/fedavg.h5"
    with h5py.File(log) as file:
        np.save(tmp_path / "sample.npy", file["run/reference-input"])
    shell(f"flaudit repair {log} --sample sample.npy --model-out fixed.pt > case.jsonl")
    findings = read_findings(tmp_path / "case.jsonl")
    assert (findings.verdict.verdict, findings.of(Repair)[0].status) == ("inconclusive", "not-needed")
    assert "does not clear" in findings.of(Repair)[0].reason
    assert not (tmp_path / "fixed.pt").exists()
    shell("flaudit attribute case.jsonl", 0)
    shell("flaudit attribute case.jsonl --fail-on-findings", 4)


def test_failed_repair_exits_4_writes_no_model_and_ends_its_stream(evidence, shell):
    # The model of round 59 already holds the backdoor.
    result = shell(
        "flaudit repair run.h5 --sample trap.pt --rounds 60 --method rollback --model-out fixed.pt > case.jsonl", 4
    )
    assert read_findings("case.jsonl").of(Repair)[0].status == "failed"
    assert "no model was written" in result.stderr
    assert not Path("fixed.pt").exists()


def test_only_force_replaces_an_output_and_nothing_replaces_an_input(evidence, incident, shell, tmp_path):
    Path("copy.h5").write_text("old")
    Path("link.h5").symlink_to("run.h5")
    assert_refused(shell, tmp_path, "flaudit convert run.h5 -o copy.h5", 2, "--force")
    assert Path("copy.h5").read_text() == "old"
    shell("flaudit convert run.h5 -o copy.h5 --force")
    assert h5py.is_hdf5("copy.h5")
    assert_refused(shell, tmp_path, "flaudit convert link.h5 -o run.h5 --force", 2, "input")
    assert Path("run.h5").read_bytes() == incident.log.read_bytes()


def test_terminated_job_leaves_nothing(tmp_path):
    with subprocess.Popen(["flaudit", "simulate", "-o", "run.h5", "--rounds", "5000"], cwd=tmp_path) as job:
        while job.poll() is None and not any(tmp_path.glob("*/*.h5")):
            time.sleep(0.05)
        job.send_signal(signal.SIGTERM)
    assert (job.returncode, list(tmp_path.iterdir())) == (143, [])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_that_lands_in_a_finaliser_still_stops_the_job(tmp_path, number):
    program = f"""
import pathlib, signal
from flaudit.cli import main
from flaudit.support.outputs import publishing

class Finalised:
    def __del__(self):
        signal.raise_signal({number:d})

def job(**_):
    with publishing(pathlib.Path("out")) as partial:
        partial.write_text("half")
        Finalised()

main.app = job
main.main()
"""
    job = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=False)
    assert (job.returncode, list(tmp_path.iterdir())) == (128 + number, [])


def test_no_output_or_cache_goes_over_a_data_file_or_into_a_log(incident, tmp_path, monkeypatch, shell):
    monkeypatch.chdir(tmp_path)
    Path("train-item-views.csv").write_text("clicks")
    command = "flaudit simulate -o x.h5 --dataset diginetica --data-dir . --truth train-item-views.csv --force"
    assert_refused(shell, tmp_path, command, 2, "input")
    shell(f"flaudit convert {incident.log} -o folder")
    command = f"flaudit similarity folder --sample {incident.trap} --cache-dir folder/rounds"
    assert_refused(shell, tmp_path, command, 2, "input")
