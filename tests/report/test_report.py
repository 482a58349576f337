import base64
import hmac
import json
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from py_ocsf_models.events.findings.compliance_finding import ComplianceFinding
from py_ocsf_models.events.findings.detection_finding import DetectionFinding

from flaudit.errors import InsufficientEvidenceError, InvalidInputError, UsageError
from flaudit.findings import Findings, read_findings
from flaudit.findings.schema import ClientFinding, Repair, Verdict
from flaudit.record import Recorder
from flaudit.report.figures.gradcam import grad_cam
from flaudit.report.figures.pictures import listing
from flaudit.report.opening import actions
from flaudit.report.settings import Audit
from flaudit.report.writing import compliance_report
from flaudit.roundlog import RoundLog
from flaudit.stages.attribution import attribute
from flaudit.stages.repair import repair
from flaudit.stages.settings import Inquiry, Judgement

FORMATS = ("html", "markdown", "json", "ocsf")
UNDATED_GAPS = {"secure-aggregation", "epsilon", "erased-updates", "transfers-to-clients", "processors"}
PIXELS_A_MM = 96 / 25.4
HOSTILE = {
    "30": '<script>alert(1)</script><img src="x.png">',
    "73": "$\\bad{$ | [a](http://a.invalid) `\n# x",
    "79": "\x1b[2J\u202e\u75c5\u9662{{7*7}}" + "W" * 900,
}


def figures_in(raw):
    return [base64.b64decode(one).decode() for one in re.findall(rb"svg\+xml;base64,([^\"]+)", raw)]


@pytest.fixture(scope="module")
def hostile(sample, tmp_path_factory):
    """Findings whose attackers have hostile ids, and a manifest with hostile text."""
    folder = tmp_path_factory.mktemp("partner-secret")
    log = sample.dated(folder / "log.h5", lambda client: HOSTILE.get(client, f"partner-{client}"))
    name = json.dumps(HOSTILE["30"] + HOSTILE["73"])
    (folder / "manifest.toml").write_text(f'operator = {{name = {name}, country = "DE"}}\ndefaults.country = "IN"')
    return attribute(log, Inquiry(sample=sample.trap)), Audit(manifest=folder / "manifest.toml")


def test_example_manifest_shows_each_planted_gap_and_no_other(case, sample):
    report = compliance_report(case / "findings.jsonl", audit=sample.audit, format="json").report
    gaps = {one.rule: set(one.points[0].clients) for one in report.gaps}
    assert set(gaps) == UNDATED_GAPS | {"after-withdrawal", "update-retention", "flagged-aggregated"}
    assert [gaps[rule] for rule in ("after-withdrawal", "transfers-to-clients", "processors")] == [
        {"17"},
        {"5"},
        {"23"},
    ]
    assert gaps["flagged-aggregated"] == {one.client for one in report.incident.suspects} == {"30", "73", "79"}


def test_routine_audit_of_a_log_without_times_leaves_dated_checks_unknown(sample):
    written = compliance_report(sample.log, audit=sample.audit)
    statuses = {one.rule: one.status for one in written.report.checks}
    assert {one.rule for one in written.report.gaps} == UNDATED_GAPS
    assert statuses["after-withdrawal"] == statuses["update-retention"] == "unknown"
    assert b"no backdoor was looked for" in written.raw


def test_page_opens_offline_with_its_figures_and_prints(case, browse):
    page = browse(case / "report.html")
    assert page.locator("h2").all_inner_texts() == [
        *("The evidence points to a backdoor", "What the model did", "Who, when and how sure", "What to do now"),
        *("The nearest deadline", "Evidence", "The law", "Signature"),
    ]
    assert page.locator("figure").count() == 5
    first_page, _, rest = page.inner_text("main").partition("\nEvidence\n")
    assert re.findall(r"2026-12-\d\d 08:30", first_page) == ["2026-12-06 08:30"] * 2 + ["2026-12-03 08:30"]
    assert re.search(r"At most 1 in \d+ simulated ordinary errors scored as high", first_page)
    assert "at most 0.5% of ordinary errors passed it" in rest
    assert re.search(r"points to a backdoor.*Round log: \w{64}.*Findings: \w{64}", rest.split("\nSignature\n")[1], re.S)
    assert "compliant" not in (first_page + rest).lower()
    assert 3 <= len(re.findall(rb"/Type /Page\b", page.pdf(prefer_css_page_size=True))) <= 8
    page.emulate_media(media="print")
    page.set_viewport_size({"width": round(178 * PIXELS_A_MM), "height": 600})
    assert page.locator(".part").first.bounding_box()["y"] < 271 * PIXELS_A_MM


def test_command_gives_the_bytes_that_investigate_wrote(case, sample, shell, tmp_path):
    options = f"--manifest {sample.audit.manifest} --as-of {sample.audit.as_of} --fail-on-findings"
    result = shell(f"cat {case}/findings.jsonl | flaudit compliance-report -o page.html {options}", 10)
    assert (tmp_path / "page.html").read_bytes() == (case / "report.html").read_bytes()
    assert (
        result.stderr
        == "flaudit: The evidence points to a backdoor; 8 gaps and 6 undecided checks. The report is page.html\n"
    )


def test_init_then_audit_loads_nothing_heavy(sample, shell):
    shell(f"flaudit compliance-report {sample.log} --init -o manifest.toml")
    audit = f"compliance-report {sample.log} --manifest manifest.toml --format json --fail-on-findings"
    result = shell(f"PYTHONPROFILEIMPORTTIME=1 flaudit {audit}")
    assert json.loads(result.stdout)["clients"] == 100
    for imports in (result.stderr, shell("PYTHONPROFILEIMPORTTIME=1 flaudit compliance-report --help").stderr):
        assert set(re.findall(r"\| +(flaudit|torch|sklearn|matplotlib)$", imports, re.M)) == {"flaudit"}


def test_ocsf_events_fit_the_models(case, sample):
    first, *others = json.loads(compliance_report(case / "findings.jsonl", audit=sample.audit, format="ocsf").raw)
    detection, checks = DetectionFinding(**first), [ComplianceFinding(**one) for one in others]
    assert detection.finding_info.attacks[0].sub_technique.uid == "AML.T0018.000"
    assert {one.uid for one in detection.resources} == {"30", "73", "79"}
    assert sum(one.compliance.status_id.name == "Fail" for one in checks) == 8
    captions = {(event["compliance"]["status_id"], event["compliance"]["status"]) for event in others}
    assert {pair for pair in captions if pair[0] != 99} == {(0, "Unknown"), (3, "Fail")}
    assert len({one.finding_info.uid for one in checks}) == len(checks)


def test_hostile_text_stays_text_in_a_browser(hostile, browse, tmp_path):
    raw = compliance_report(hostile[0], tmp_path / "page.html", hostile[1]).raw
    page = browse(tmp_path / "page.html")
    assert page.locator("script, a, img:not([src^='data:'])").count() == 0
    assert HOSTILE["30"] in page.inner_text("header")
    assert "\\x1b[2J\\u202e\u75c5\u9662{{7*7}}" in page.inner_text("table")
    assert not [one for svg in figures_in(raw) for one in ElementTree.fromstring(svg).iter() if "script" in one.tag]


def test_hostile_text_stays_text_in_the_other_formats(hostile):
    markdown, plain, ocsf = (compliance_report(hostile[0], None, hostile[1], format=one).raw for one in FORMATS[1:])
    tokens = MarkdownIt("commonmark").enable("table").parse(markdown.decode())
    inline = [child for token in tokens for child in token.children or ()]
    assert {one.type for one in inline} == {"text", "strong_open", "strong_close"}
    assert HOSTILE["73"].replace("\n", "\\n") in [one.content for one in inline]
    assert {one["client"] for one in json.loads(plain)["incident"]["suspects"]} == set(HOSTILE.values())
    assert {one["uid"] for one in json.loads(ocsf)[0]["resources"]} == set(HOSTILE.values())
    assert b"\x1b" not in markdown + plain + ocsf


@pytest.mark.parametrize("format", FORMATS)
def test_pseudonyms_leave_no_id_or_path_and_have_a_key(hostile, format, tmp_path):
    findings = attribute(hostile[0], judgement=Judgement(clients=["partner-5"]))
    audit = replace(hostile[1], pseudonymise=True)
    written = compliance_report(findings, None, audit, format=format, key_out=tmp_path / "key.json")
    (suspect,) = written.report.incident.suspects
    assert json.loads((tmp_path / "key.json").read_text())[suspect.client] == "partner-5"
    assert suspect.client.encode() in written.raw
    assert written.report.commands == []
    assert not re.search("partner-|W{8}|trap.pt|The input<", written.raw.decode() + "".join(figures_in(written.raw)))


def test_pseudonyms_last_as_a_log_grows_and_no_report_prints_their_key(tmp_path):
    names, printed, model = set(), set(), np.zeros(3)
    with Recorder(tmp_path / "live") as recorder:
        for step in (0, 1, 2, 3):
            recorder.begin_round(model)
            model = model + step
            recorder.add_update("clinic", model)
            recorder.end_round(model)
            if not step:
                with pytest.raises(InsufficientEvidenceError, match="trained round"):
                    compliance_report(tmp_path / "live", audit=Audit(pseudonymise=True), format="json")
                continue
            key = tmp_path / f"key{step}.json"
            raw = compliance_report(tmp_path / "live", None, Audit(pseudonymise=True), format="json", key_out=key).raw
            names.update(json.loads(key.read_text()))
            printed.update(re.findall(rb"[0-9a-f]{64}", raw))
    (name,) = names
    assert name[2:] not in {base64.b32encode(hmac.digest(one, b"clinic", "sha256"))[:10].decode() for one in printed}


@pytest.fixture
def audited(sample, tmp_path):
    def run(manifest):
        (tmp_path / "manifest.toml").write_text(manifest)
        audit = Audit(manifest=tmp_path / "manifest.toml", as_of="2027-01-03")
        return compliance_report(sample.log, audit=audit, format="markdown")

    return run


@pytest.mark.parametrize(
    "stop",
    [
        "clients.x.consent_withdrawn = 2026-06-01",
        'clients.x = {}\nrequests = [{kind = "opt-out", client = "x", received = 2026-06-01}]',
    ],
)
def test_withdrawal_by_a_client_that_the_log_lacks_draws_a_warning(audited, stop):
    (warning,) = audited("".join(f"clients.{at} = {{}}\n" for at in range(100)) + stop).report.warnings
    assert warning.endswith("the log has none of these: x.")


@pytest.mark.parametrize(("required", "is_settled"), [("true", False), ('""', False), ("false", True)])
def test_filing_is_advised_only_when_no_deadline_is_pending(audited, required, is_settled):
    manifest = 'operator.regimes = "cert-in"\nincident.aware_at = 2027-01-03T01:00:00Z\n'
    written = audited(f"{manifest}notifications.cert-in.required = {required}")
    assert ("File this report." in actions(replace(written.report, checks=[]))) == is_settled
    assert bool(re.search(rb"Due today.*may have passed", written.raw)) == (required == "true")


@pytest.mark.parametrize("verdict", ["inconclusive", "no-evidence"])
def test_without_a_backdoor_nobody_is_named(hostile, verdict, tmp_path):
    findings = repair(hostile[0].extended([Verdict(verdict=verdict)]), tmp_path / "unused.pt")
    assert findings.flagged_clients
    for format in FORMATS[::2]:
        written = compliance_report(findings, format=format)
        assert (written.report.incident.suspects, written.report.lineages) == ([], [])
        assert "W" * 8 not in written.raw.decode() + "".join(figures_in(written.raw))
    text = compliance_report(findings, format="markdown").raw.decode()
    assert "Nobody is named." in text
    assert ("Status: not attempted" in text) == ("Deadlines" in text) == (verdict == "inconclusive")


def test_moved_files_give_sentences_and_altered_ones_are_refused(sample, tmp_path):
    trap = shutil.copy(sample.trap, tmp_path)
    findings = repair(sample.log, tmp_path / "fixed.pt", Inquiry(sample=trap))
    (tmp_path / "fixed.pt").write_bytes(b"other")
    with pytest.raises(InvalidInputError, match="altered"):
        compliance_report(findings, format="json")
    for name in ("fixed.pt", "trap.pt"):
        (tmp_path / name).unlink()
    raw = compliance_report(findings).raw
    assert b"the sample has moved" in raw
    assert b"The repaired model is not where" in raw
    assert b"Grad-CAM of the released model" in compliance_report(findings, inquiry=Inquiry(sample=sample.trap)).raw


def test_input_that_is_no_image_is_shown_as_values(sample, tmp_path):
    log = sample.log.parents[1] / "spec/conformance/valid/fedavg.h5"
    torch.save(torch.ones(3), tmp_path / "row.pt")
    assert b"<blockquote>1, 1, 1<" in compliance_report(log, inquiry=Inquiry(sample=tmp_path / "row.pt")).raw
    assert listing(2.0 * (np.arange(500) == 400)).text == "400: 2"


def test_every_kind_of_valid_log_can_be_audited(sample):
    paths = [path for path in (sample.log.parents[1] / "spec/conformance/valid").iterdir() if path.suffix != ".jsonl"]
    audit = replace(sample.audit, manifest=None)
    with_gaps = {path.name for path in paths if compliance_report(path, audit=audit).report.gaps}
    assert with_gaps == {"gaps.h5"}


def test_routine_audit_refuses_an_altered_log(sample):
    with pytest.raises(InvalidInputError, match="RL-013"):
        compliance_report(sample.log.parents[1] / "spec/conformance/invalid/RL-013_altered-update.h5")


def test_failed_repair_and_edit_are_on_the_first_page(case, tmp_path):
    (tmp_path / "edited.jsonl").write_text(
        (case / "findings.jsonl").read_text().replace('"type":"push"', '"type": "push"')
    )
    findings = read_findings(tmp_path / "edited.jsonl", accept_edited=True).then(
        "repair", {}, [Repair(status="failed")]
    )
    first_page = compliance_report(findings, format="markdown").raw.decode().partition("## Evidence")[0]
    assert "were edited" in first_page
    assert "No repair passed its checks" in first_page


@pytest.mark.parametrize("name", ["findings.jsonl", "repaired.safetensors", "log.h5"])
def test_report_never_replaces_evidence(case, name, tmp_path):
    (link := tmp_path / "report.html").symlink_to(case / name)
    with pytest.raises(UsageError, match="input"):
        compliance_report(case / "findings.jsonl", link, force=True)


@pytest.mark.parametrize(("name", "format"), [("a.docx", None), ("a.pdf", "html"), ("a.txt", None), ("a.html", "json")])
def test_name_that_promises_another_format_is_refused(sample, tmp_path, name, format):
    with pytest.raises(UsageError, match=name[1:]):
        compliance_report(sample.log, tmp_path / name, format=format)


def test_routine_audit_refuses_options_about_a_sample(sample):
    with pytest.raises(UsageError, match="--released does nothing without --sample"):
        compliance_report(sample.log, inquiry=Inquiry(released=3))


@pytest.mark.parametrize(
    "manifest",
    [
        'clients.partner-5.country = "nowhere"',
        'clients."PARTNER-5" = {}',
        'requests = [{kind = "opt-out", client = "partner-o\'x", received = 2026-06-01}]',
    ],
)
def test_errors_name_no_client_when_pseudonymising(hostile, tmp_path, manifest):
    (tmp_path / "manifest.toml").write_text(manifest)
    for pseudonymise in (False, True):
        with pytest.raises(InvalidInputError, match=r"manifest\.toml: ") as caught:
            compliance_report(hostile[0], audit=Audit(manifest=tmp_path / "manifest.toml", pseudonymise=pseudonymise))
        assert ("partner-" in str(caught.value).lower()) != pseudonymise


def test_page_stays_short_with_ten_thousand_suspects(sample):
    with RoundLog(sample.log) as log:
        findings = Findings.about(sample.log, log.digest)
    clients = [ClientFinding(client=f"c{at}", flagged=True, score=at, rounds=[40]) for at in range(10_000)]
    written = compliance_report(findings.then("attribute", {}, [*clients, Verdict(verdict="backdoor")]))
    assert len(written.report.incident.suspects) == 10_000
    assert b"9,983 more" in written.raw
    assert len(written.raw) < 200_000


def test_grad_cam_lights_the_place_that_decides():
    class Brightness:
        def logits(self, weights, inputs):
            total = torch.nn.functional.conv2d(inputs, weights).relu_().sum()
            return torch.stack([-total, total])[None]

    image = torch.zeros(1, 4, 4)
    image[0, 1, 2] = 1
    assert grad_cam(Brightness(), torch.ones(1, 1, 1, 1), image, 1).nonzero().tolist() == [[1, 2]]
    assert not grad_cam(Brightness(), torch.ones(1, 1, 1, 1), image, 0).any()
