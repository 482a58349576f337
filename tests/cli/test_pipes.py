import json
from itertools import pairwise

import pytest

from flaudit.findings import read_findings
from flaudit.findings.schema import Edited, Metric, Repair


def test_pipe_finds_the_truth_and_repairs(piped, incident, bash):
    result = bash(f"flaudit evaluate case.jsonl --truth {incident.truth} > scored.jsonl", piped)
    assert result.returncode == 0, result.stderr
    findings = read_findings(piped / "scored.jsonl")
    metrics = {one.name: one.value for one in findings.of(Metric)}
    assert findings.verdict.verdict == "backdoor"
    assert (set(findings.flagged_clients), findings.flagged_rounds) == (incident.attackers, incident.rounds)
    assert (metrics["attacker_f1"], metrics["round_f1"]) == (1, 1)
    assert metrics["attack_success_after"] < 0.2 < 0.5 < metrics["attack_success_before"]
    assert metrics["accuracy_after"] > metrics["accuracy_before"] - 0.05


def test_each_stage_copies_what_came_in(piped):
    names = ("similarity", "rounds", "clients", "case")
    streams = [(piped / f"{name}.jsonl").read_text().splitlines()[:-1] for name in names]
    for earlier, later in pairwise(streams):
        assert later[: len(earlier)] == earlier
        assert json.loads(later[len(earlier)])["type"] == "step"


def test_investigate_equals_the_pipe_whatever_the_cache_and_threads(piped, incident, shell, tmp_path):
    result = shell(
        f"flaudit investigate {incident.log} --sample {incident.trap} -o case --cache-dir new --threads 3 --json"
    )
    assert result.stdout == (tmp_path / "case/findings.jsonl").read_text()
    moved = result.stdout.replace("case/repaired.safetensors", "fixed.safetensors")
    assert moved.splitlines()[:-1] == (piped / "case.jsonl").read_text().splitlines()[:-1]
    assert (tmp_path / "case/repaired.safetensors").read_bytes() == (piped / "fixed.safetensors").read_bytes()


def test_convert_starts_a_pipe_and_both_containers_give_the_same_findings(piped, incident, shell, tmp_path):
    shell(f"flaudit convert {incident.log} -o folder | flaudit attribute --sample {incident.trap} > case.jsonl")
    copied, original = read_findings(tmp_path / "case.jsonl"), read_findings(piped / "clients.jsonl")
    assert (tmp_path / "folder").is_dir()
    assert copied.header.log.digest == original.header.log.digest
    assert copied.lines[2:] == original.lines[1:]


def test_simulate_starts_a_pipe_and_gives_the_same_bytes_again(incident, shell, tmp_path):
    result = shell("flaudit simulate -o run.h5 --trap trap.pt | flaudit attribute --sample trap.pt > case.jsonl")
    assert "the attack took" in result.stderr
    assert set(read_findings(tmp_path / "case.jsonl").flagged_clients) == incident.attackers
    assert (tmp_path / "run.h5").read_bytes() == incident.log.read_bytes()
    assert (tmp_path / "trap.pt").read_bytes() == incident.trap.read_bytes()


def test_simulate_says_when_the_attack_did_not_take(shell):
    assert "did not take" in shell("flaudit simulate -o run.h5 --rounds 20 --boost 0").stderr


def test_ordinary_error_on_a_clean_log_flags_nothing(clean, shell, tmp_path):
    shell(f"flaudit investigate {clean.log} --sample {clean.trap} -o case --fail-on-findings")
    findings = read_findings(tmp_path / "case/findings.jsonl")
    assert (findings.verdict.verdict, findings.flagged_clients, findings.flagged_rounds) == ("no-evidence", [], [])
    assert [one.status for one in findings.of(Repair)] == ["not-needed"]
    assert [path.name for path in (tmp_path / "case").glob("*.safetensors")] == []


def test_accepted_edit_stays_on_record_down_the_pipe(piped, shell, tmp_path):
    edit = f"""grep -v '"type":"push"' {piped}/similarity.jsonl"""
    shell(f"{edit} | flaudit detect-rounds --accept-edited | flaudit attribute > case.jsonl")
    assert len(read_findings(tmp_path / "case.jsonl").of(Edited)) == 1


def test_overrides_take_lists_and_ranges(piped, shell, tmp_path):
    shell(f"flaudit attribute {piped}/clients.jsonl --rounds 7,9-11 --clients '1, 2' --clients 3 > case.jsonl")
    findings = read_findings(tmp_path / "case.jsonl")
    assert (findings.flagged_rounds, sorted(findings.flagged_clients)) == ([7, 9, 10, 11], ["1", "2", "3"])


def test_saved_stream_can_be_a_named_pipe(piped, shell):
    assert shell(f"flaudit attribute <(cat {piped}/rounds.jsonl)").stdout == (piped / "clients.jsonl").read_text()


def test_head_ends_the_pipe_quietly(piped, shell):
    assert (piped / "clients.jsonl").stat().st_size > 2**16 + 2**13  # More than the pipe and head's first read hold.
    result = shell(f"flaudit attribute {piped}/rounds.jsonl | head -n 1", 141)
    assert (json.loads(result.stdout)["type"], result.stderr) == ("header", "")


@pytest.mark.parametrize(
    "arguments", ["--help", "simulate --help", "detect-rounds similarity.jsonl", "attribute rounds.jsonl"]
)
def test_light_commands_load_neither_torch_nor_scikit_learn(piped, bash, arguments):
    result = bash(f"PYTHONPROFILEIMPORTTIME=1 flaudit {arguments}", piped)
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert loaded & {"flaudit", "torch", "sklearn"} == {"flaudit"}


def test_validate_and_info_give_one_json_object(piped, incident, shell):
    digest = read_findings(piped / "case.jsonl").header.log.digest
    validation = json.loads(shell(f"flaudit validate {incident.log} --expect {digest}").stdout)
    info = json.loads(shell(f"flaudit info {incident.log}").stdout)
    assert (validation["valid"], validation["replayed_rounds"]) == (True, 62)
    assert (info["digest"], info["updates"]) == (digest, 620)


def test_investigate_gives_any_reader_the_summary_and_flaudit_can_go_on_from_it(piped, incident, shell, tmp_path):
    scored = shell(
        f"flaudit investigate {piped}/clients.jsonl -o 'the case' --pseudonymise | tee shown.txt |"
        f" flaudit evaluate --truth {incident.truth}"
    )
    shown, stream = (tmp_path / "shown.txt").read_text(), tmp_path / "the case/findings.jsonl"
    named = {line.partition(" ")[0] for line in shown.splitlines()}
    assert scored.stdout.startswith("".join(stream.read_text().splitlines(keepends=True)[:-1]))
    assert "Verdict: BACKDOOR" in shown
    assert shown.count("\n") < 30
    assert sum(name.startswith("P-") for name in named) == len(incident.attackers)
    assert not named & incident.attackers
    assert str(incident.folder) not in shown
    assert stream.stat().st_mode & 0o077 == 0
    stream.write_bytes((piped / "clients.jsonl").read_bytes())
    assert "moved or changed" in shell("flaudit attribute shown.txt", 3).stderr
