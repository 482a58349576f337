"""Each kind of findings is called what it is, in the terminal and in every format."""

import json
import re
from pathlib import Path

import pytest

from flaudit.cli.summary import summarise
from flaudit.findings import Findings, dump_findings, read_findings
from flaudit.findings.schema import Alert, Caution, ClientFinding, Erasure, Repair, Verdict
from flaudit.methods.influence.calibration import calibration
from flaudit.methods.screening.settings import SCOPE
from flaudit.report.settings import Audit
from flaudit.report.writing import compliance_report
from flaudit.roundlog import RoundLog
from flaudit.stages.attribution import attribute
from flaudit.stages.repair import repair
from flaudit.stages.settings import Inquiry, Judgement
from flaudit.support.options import flag_of

FIXTURES = Path(__file__).parents[2] / "spec/fixtures"


def told(findings, **audit):
    """Return the summary, the Markdown report and OCSF's detections, as text."""
    markdown, ocsf = (compliance_report(findings, None, Audit(**audit), format=one).raw for one in ("markdown", "ocsf"))
    detections = [event for event in json.loads(ocsf) if event["class_uid"] == 2004]
    return " ".join(summarise(findings)), markdown.decode(), json.dumps(detections)


@pytest.fixture(scope="module")
def blank(sample):
    with RoundLog(sample.log) as log:
        return Findings.about(sample.log, log.digest)


@pytest.mark.parametrize("override", [{"clients": ["5"]}, {"rounds": [40]}])
def test_analysts_decision_is_never_our_finding(case, override):
    for text in told(attribute(case / "findings.jsonl", judgement=Judgement(**override))):
        assert re.search("analyst's decision", text)
        assert not re.search("points to a backdoor|BACKDOOR|AML.T0018", text)
        assert "Suspend" not in text


def test_innocent_explanations_come_with_every_suspect_of_flaudits_own(case):
    source, parts = case / "findings.jsonl", ("Innocent explanations", "data of a new style", "What would change")
    for findings in (read_findings(source), attribute(source, judgement=Judgement(rounds=[13, 40]))):
        markdown = told(findings)[1]
        assert all(part in markdown for part in (*parts, "Is this log like the calibrated"))
        assert not re.search("no rate of error|another release", markdown)
    markdown = told(attribute(source, judgement=Judgement(clients=["5"])))[1]
    assert "decision stands, suspend the accounts" in markdown
    assert not re.search("|".join([*parts, "are the factors", "calibrated"]), markdown)


@pytest.mark.parametrize("verdict", [[], [Verdict(verdict="backdoor")]])
def test_another_method_gets_neither_our_description_nor_rounds_that_it_never_named(case, verdict):
    judged = [ClientFinding(client="79", flagged=True, score=12.0, rounds=[]), *verdict]
    markdown = told(read_findings(case / "findings.jsonl").then("attribute", {"method": "flforensics"}, judged))[1]
    assert "Innocent explanations" in markdown
    assert not re.search(r"flaudit measures how far|calibrated|another release|\b0 of the|are the factors", markdown)


def test_first_page_says_whose_score_rests_on_resemblance(case):
    findings = read_findings(case / "findings.jsonl")
    rows = dict(re.findall(r"^\| (\d+) \|(.*)", told(findings)[1].partition("## Evidence")[0], re.MULTILINE))
    is_raised = {one.client: one.evidence["strength"] < one.score for one in findings.accused}
    assert {client: "by resemblance" in row for client, row in rows.items()} == is_raised
    assert [is_raised[client] for client in rows] == [False, True, True]


def numbers_in(markdown):
    rows = re.findall(r"^\| ([A-Z][\w' ]+) \| ([\d,.]+) \|", markdown.partition("## Evidence")[2], re.MULTILINE)
    return {name: float(value.replace(",", "")) for name, value in rows}


def test_without_updates_the_threshold_stands_beside_the_score_of_the_rounds(aggregates):
    markdown, evidence = told(aggregates)[1], aggregates.verdict.evidence
    numbers = numbers_in(markdown)
    assert numbers["The case's score"] == pytest.approx(evidence["strength"], rel=0.01)
    assert aggregates.accused[0].score < numbers["Threshold"] < numbers["The case's score"]
    assert "Highest score" not in numbers
    assert all(part in markdown for part in ("takes the place of an update", "There may be others", "is not random"))
    assert b"Where the rounds stand" in compliance_report(aggregates).raw


def test_sole_sources_score_is_shown_before_and_after_its_ceiling(case):
    findings, ceiling = read_findings(case / "findings.jsonl"), calibration().updates.formula.ceiling
    assert "ceiling" not in told(findings)[1]
    leader, params = findings.accused[0], findings.step("attribute").params
    verdict = Verdict(verdict="inconclusive", evidence=findings.verdict.evidence | {"strength": ceiling})
    lowered = leader.model_copy(update={"score": ceiling, "flagged": False})
    numbers = numbers_in(told(findings.then("attribute", params, [lowered, verdict]))[1])
    assert numbers["Highest score"] == pytest.approx(ceiling, abs=0.05)
    assert numbers["Before a ceiling"] == pytest.approx(leader.evidence["strength"], rel=0.01)


def test_first_page_sets_our_suspects_beside_the_analysts(case):
    markdown = told(attribute(case / "findings.jsonl", judgement=Judgement(clients=["5", "30"])))[1]
    assert "it flags 30, 73, 79." in markdown.partition("## Evidence")[0]


def test_rejected_updates_are_attempts_and_taint_no_model(case):
    findings = read_findings(case / "findings.jsonl")
    rejected = [one.model_copy(update={"attempts": one.rounds}) for one in findings.accused]
    for judged, is_attempt in ((rejected, True), ([*rejected[1:], findings.accused[0]], False)):
        markdown = told(findings.then("attribute", findings.step("attribute").params, judged))[1]
        assert ("never reached the model" in markdown, "Withdraw" in markdown) == (is_attempt, not is_attempt)


def test_case_in_doubt_is_not_told_that_it_needs_no_repair(case, tmp_path):
    findings = read_findings(case / "findings.jsonl").extended([Verdict(verdict="inconclusive")])
    assert "Repair: not attempted." in told(repair(findings, tmp_path / "unused.pt"))[0]


def test_alerts_are_leads(blank):
    alert = Alert(client="17", kind="free-rider", rounds=[6, 7, 9], p_value=0.001, reason="It sent back the model.")
    findings = blank.then("screen", {}, [alert.model_copy(update={"evidence": {"like": "partner-x"}})])
    for text in told(findings):
        assert "free-rider" in text
        assert re.search("leads?,? .*not (an )?accusation", text)
        assert not re.search("Suspect|Suspend|Verdict", text)
        assert "partner-x" in text
    written = compliance_report(findings, audit=Audit(pseudonymise=True), format="json")
    assert written.report.incident.alerts[0].client.startswith("P-")
    assert b"partner-x" not in written.raw


@pytest.mark.parametrize(("group", "is_traced"), [(1, False), (3, False), (3, True)])
def test_groups_p_value_is_not_passed_off_as_each_clients(blank, case, group, is_traced):
    alert = Alert(client="17", kind="harmful", rounds=[6], p_value=0.001, evidence={"group": group})
    texts = told((read_findings(case / "findings.jsonl") if is_traced else blank).then("screen", {}, [alert]))
    assert {"clients who stood out together" in text for text in texts} == {group > 1}
    assert ("as strong as this group" in texts[1]) == (group > 1)
    assert json.loads(texts[2])[-1]["unmapped"]["group"] == group
    assert "An honest client can raise the same alert" in texts[1].partition("## Evidence")[0]


def test_quiet_screen_clears_nothing_and_says_what_it_cannot_see(blank):
    for text in told(blank.then("screen", {}, [Caution(text=SCOPE)])):
        assert "does not clear the model" in text
        assert "cannot see" in text
        assert not re.search(r"\bclean\b", text, re.IGNORECASE)


def test_removal_feeds_the_erasure_checks_and_claims_no_attack_or_proof(blank):
    written = {"path": "without.safetensors", "sha256": "a" * 64, "evidence": {"drift": 0.125}}
    erasure = Erasure(status="estimated", clients=["17"], released=62, **written)
    findings = blank.then("forget", {"clients": ["17"]}, [erasure])
    summary, markdown, detections = told(findings)
    assert "backdoor" not in (summary + markdown).lower().replace("backdoored.h5", "")
    assert "no proof of erasure" in markdown
    assert detections == "[]"
    assert "| Drift | 12.5% |" in markdown
    assert "--clients 17 --model-out without.safetensors" in markdown
    checks = {one.rule: one for one in compliance_report(findings, format="json").report.checks}
    for rule in ("erased-descendants", "erased-updates"):
        assert (checks[rule].status, list(checks[rule].points[0].clients)) == ("unknown", ["17"])
    assert "flaudit forget took" in checks["erased-descendants"].points[0].note


@pytest.mark.parametrize(("task", "is_counted"), [(None, True), ("generation", True), ("regression", False)])
def test_removal_claims_no_unchanged_answers_where_none_were_counted(blank, task, is_counted):
    erasure = Erasure(status="failed", clients=["17"], released=62, evidence={"drift": 0.9, "disagreement": 0.0})
    assert ("Answers changed" in told(blank.then("forget", {"task": task}, [erasure]))[1]) == is_counted


def test_report_gives_the_versions_that_run_a_pretrained_model(sample):
    for log, is_pretrained in ((FIXTURES / "1.1/pretrained/lora.h5", True), (sample.log, False)):
        assert ("transformers" in compliance_report(log, format="json").report.software) == is_pretrained


def test_repairs_expected_loss_is_on_the_first_page(case):
    findings = read_findings(case / "findings.jsonl")
    result = findings.of(Repair)[0].model_copy(update={"evidence": {"expected_loss": [0.0, 0.025]}})
    for text in told(findings.then("repair", {}, [result])):
        assert "-2.5 to +0.0 points" in text.partition("## Evidence")[0]


def test_findings_of_the_first_release_are_not_measured_against_todays_calibration(monkeypatch):
    monkeypatch.chdir(FIXTURES / "1.0")
    written = compliance_report("findings.jsonl")
    assert [suspect.client for suspect in written.report.incident.suspects] == ["east"]
    assert "another release" in written.report.warnings[0]
    assert b"Blue is" not in written.raw
    numbers = numbers_in(told(read_findings("findings.jsonl"))[1])
    assert (numbers["Highest score"], numbers["The case's score"], numbers["Threshold"]) == (44.6, 491, 21.5)


def test_printed_commands_give_the_same_findings(sample, shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(trap := "a 'trap'\n$(x).pt").write_bytes(sample.trap.read_bytes())
    findings = repair(sample.log, "fixed.pt", Inquiry(sample=trap), Judgement(alpha=0.01))
    markdown = compliance_report(findings, format="markdown").raw.decode()
    Path("fixed.pt").unlink()
    shell("\n".join(re.findall(r"^    (.*)", markdown, re.MULTILINE)))
    assert Path("again.jsonl").read_bytes() == dump_findings(findings)
    assert "has the digest of the findings" in markdown
    assert "has the digest" not in told(attribute(findings, judgement=Judgement(clients=["5"])))[1]


@pytest.mark.parametrize("question", [{"task": "multi-label", "expected": "none"}, {"label": "0", "all_pushes": True}])
def test_printed_commands_ask_the_same_question_in_as_many_steps(sample, question):
    report = compliance_report(sample.log, inquiry=Inquiry(sample=sample.trap, **question), format="json").report
    assert [step.command for step in report.steps] == [command.split()[1] for command in report.commands]
    assert all(flag_of(name) in report.commands[0] for name in question)


def test_untargeted_damage_is_not_called_a_backdoor(case):
    findings = read_findings(case / "findings.jsonl")
    verdict = Verdict(verdict="backdoor", evidence=findings.verdict.evidence | {"kind": "untargeted"})
    for text in told(findings.extended([verdict])):
        assert re.search("UNTARGETED DAMAGE|untargeted damage", text)
        assert not re.search("points to a backdoor|BACKDOOR|AML.T0018", text)
