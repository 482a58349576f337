import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from flaudit.errors import InsufficientEvidenceError, InvalidInputError, UsageError
from flaudit.findings import Findings, dump_findings, read_findings
from flaudit.findings.schema import ClientFinding, Sample, Verdict
from flaudit.record import Recorder
from flaudit.report.disclosure.checking import validate_bundle
from flaudit.report.disclosure.files import sums_of
from flaudit.report.disclosure.page import page_of
from flaudit.report.disclosure.writing import disclose
from flaudit.report.settings import Disclosing
from flaudit.roundlog import RoundLog
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Judgement
from flaudit.support.digests import file_sha256

SECRET = "the words of a patient"


def accusing(folder, others, *, seed=0, dtype=np.float32):
    """Return findings against "mine", who sends the same in every such federation, whatever the others are and do."""
    folder.mkdir()
    own, theirs, model = np.random.default_rng(0), np.random.default_rng([1, seed]), np.zeros(64, dtype)
    names = [f"partner-{seed}-{at}" for at in range(others)]
    with Recorder(folder / "log") as recorder:
        for _ in range(3):
            recorder.begin_round(model)
            sent = [(name, theirs.normal(size=64), int(theirs.integers(10**6, 10**7))) for name in names]
            sent.insert(seed % (others + 1), ("mine", own.normal(size=64), 50))
            for name, update, weight in sent:
                recorder.add_update(name, update.astype(dtype), weight, payload="delta")
            model = model + np.average([one[1] for one in sent], 0, [one[2] for one in sent]).astype(dtype)
            recorder.end_round(model)
    (folder / "secret.txt").write_text(SECRET)
    sample = {"path": str(folder / "secret.txt"), "sha256": file_sha256(folder / "secret.txt"), "text": SECRET}
    judged = [
        ClientFinding(client=name, flagged=at == 1, score=theirs.uniform(1, 9), rounds=[1] * (at == 1))
        for at, name in enumerate(names)
    ]
    judged.append(ClientFinding(client="mine", flagged=True, score=88.0, p_value=0.002, rounds=[2]))
    with RoundLog(folder / "log") as log:
        findings = Findings.about(folder / "log", log.digest)
    findings = findings.then("similarity", {}, [Sample(**sample, task="generation", answer=SECRET, released=3)])
    return findings.then("attribute", {"method": "default"}, [*judged, Verdict(verdict="backdoor")])


def contents(bundle):
    return {path.relative_to(bundle).as_posix(): path.read_bytes() for path in bundle.rglob("*") if path.is_file()}


def every_byte(bundle):
    return b"".join(name.encode() + data for name, data in contents(bundle).items())


@pytest.fixture(scope="module")
def bundle(case, tmp_path_factory):
    folder = tmp_path_factory.mktemp("disclosed") / "bundle"
    disclose(case / "findings.jsonl", folder, Disclosing(client="79"))
    return folder


@pytest.mark.parametrize("others", [1, 12])
def test_no_byte_holds_another_clients_id_update_or_weight_a_model_or_the_sample(tmp_path, others):
    findings = accusing(tmp_path / "partner-site", others)
    disclose(findings, tmp_path / "bundle", Disclosing(client="mine"))
    raw, texts = every_byte(tmp_path / "bundle"), ["partner", SECRET, "secret.txt", findings.of(Sample)[0].sha256]
    with RoundLog(tmp_path / "partner-site/log") as log:
        for number in (1, 2, 3):
            record, vectors = log.rounds[number], [log.model(number)]
            texts += [record.model.sha256, *(str(entry.weight) for entry in record.participants)]
            for at, entry in record.updates:
                if entry.client == "mine":
                    assert log.update(number, at).tobytes() in raw
                else:
                    vectors.append(log.update(number, at))
                    texts += [entry.update.sha256, str(int(entry.claimed_weight))]
            assert not [at for vector in vectors for at in range(63) if vector[at : at + 2].tobytes() in raw]
    assert [text for text in texts if text.encode() in raw] == []


def test_in_a_small_federation_only_the_digests_depend_on_the_others(tmp_path):
    seen = []
    for seed, others in enumerate((1, 2, 10)):  # One of the ten is accused too, which leaves nine to hide among.
        disclose(accusing(tmp_path / str(seed), others, seed=seed), tmp_path / f"b{seed}", Disclosing(client="mine"))
        files = contents(tmp_path / f"b{seed}")
        seen.append({name: re.sub(rb"[0-9a-f]{64}", b"", raw) for name, raw in files.items()})
    assert seen[0] == seen[1] == seen[2]


def test_other_scores_are_means_of_five_or_more(tmp_path):
    findings = accusing(tmp_path / "run", 11)
    disclose(findings, tmp_path / "bundle", Disclosing(client="mine"))
    scores = sorted(one.score for one in findings.of(ClientFinding) if not one.flagged)
    assert validate_bundle(tmp_path / "bundle")[0].others == pytest.approx(np.reshape(scores, (2, 5)).mean(1), abs=0.05)


def test_sample_comes_only_on_request_and_unaltered(tmp_path):
    findings, settings = accusing(tmp_path / "run", 2, dtype=np.float16), Disclosing(client="mine", with_sample=True)
    disclose(findings, tmp_path / "bundle", settings)
    assert (tmp_path / "bundle/samples/1.txt").read_text() == SECRET
    validate_bundle(tmp_path / "bundle", log=tmp_path / "run/log")
    (tmp_path / "run/secret.txt").write_text("other")
    with pytest.raises(InvalidInputError, match="moved or changed"):
        disclose(findings, tmp_path / "second", settings)
    assert not (tmp_path / "second").exists()


def test_updates_are_the_logs_own_under_the_models_names(bundle, case):
    record, _ = validate_bundle(bundle, findings=case / "findings.jsonl")
    with RoundLog(case / "log.h5") as log:
        (position,) = [at for at, entry in log.rounds[40].updates if entry.client == "79"]
        tensors = load_file(bundle / "updates/round-40.safetensors")
        assert (log.layout.pack(tensors).values == log.update(40, position)).all()
    assert [one.round for one in record.judged if one.flagged] == [40, 44, 48, 52, 56]


def test_page_opens_offline_and_says_who_can_check_what(bundle, browse):
    text = browse(bundle / "index.html").inner_text("main")
    assert "40, 44, 48, 52, 56" in text
    assert re.search(r"You\s.*threshold for an accusation.*A group of other clients", text, re.DOTALL)
    assert text.index("What you can check yourself") < text.index("What needs a neutral expert")


def test_only_the_accused_get_a_bundle_and_an_analysts_word_is_called_that(case, tmp_path):
    with pytest.raises(UsageError, match="do not accuse client '5'"):
        disclose(case / "findings.jsonl", tmp_path / "bundle", Disclosing(client="5"))
    named = attribute(case / "findings.jsonl", judgement=Judgement(clients=["5"]))
    disclose(named, tmp_path / "bundle", Disclosing(client="5"))
    page = (tmp_path / "bundle/index.html").read_text()
    assert ("not a finding of flaudit" in page, "Your score is" in page) == (True, False)


def test_any_changed_missing_or_added_file_fails(bundle, tmp_path):
    copy = Path(shutil.copytree(bundle, tmp_path / "bundle"))
    for name, raw in contents(bundle).items():
        for altered in (raw[:-9] + bytes([raw[-9] ^ 1]) + raw[-8:], raw + b"\n", None):
            (copy / name).write_bytes(altered) if altered else (copy / name).unlink()
            with pytest.raises(InvalidInputError, match="altered"):
                validate_bundle(copy)
        (copy / name).write_bytes(raw)
    validate_bundle(copy)
    (copy / "more.txt").touch()
    with pytest.raises(InvalidInputError, match=r"more\.txt"):
        validate_bundle(copy)
    (copy / "more.txt").unlink()
    (copy / "link").symlink_to(copy / "index.html")
    with pytest.raises(InvalidInputError, match="not a regular file"):
        validate_bundle(copy)


@pytest.mark.parametrize("forgery", ["update", "omission", "score"])
def test_forgery_with_new_sums_fails_against_its_source(bundle, case, tmp_path, forgery):
    copy, against = Path(shutil.copytree(bundle, tmp_path / "bundle")), {}
    record, update = json.loads((copy / "bundle.json").read_text()), copy / "updates/round-40.safetensors"
    if forgery == "update":
        save_file({name: -values for name, values in load_file(update).items()}, update)
    elif forgery == "omission":
        record["sent"].pop()
        against = {"log": case / "log.h5"}
    else:
        record["score"], against = 1.0, {"findings": case / "findings.jsonl"}
    (copy / "bundle.json").write_text(json.dumps(record))
    (copy / "SHA256SUMS").write_bytes(sums_of(copy))
    for options in (against, {"expect": validate_bundle(bundle)[1]}):
        with pytest.raises(InvalidInputError, match=r"altered|neither"):
            validate_bundle(copy, **options)


def test_forgery_that_names_the_true_digest_as_its_logs_fails(bundle, tmp_path):
    copy, (record, digest) = Path(shutil.copytree(bundle, tmp_path / "bundle")), validate_bundle(bundle)
    validate_bundle(copy, expect=digest)
    for claimed in (digest, f"sha256:{digest[-64:]}"):
        forged = record.model_copy(update={"log_digest": claimed, "score": 9000.0})
        (copy / "bundle.json").write_text(forged.model_dump_json())
        (copy / "index.html").write_bytes(page_of(forged))
        (copy / "SHA256SUMS").write_bytes(sums_of(copy))
        with pytest.raises(InvalidInputError, match="neither"):
            validate_bundle(copy, expect=digest)


def test_bundle_that_replaces_another_keeps_none_of_its_files(bundle, case, tmp_path):
    for folder in (shutil.copytree(bundle, tmp_path / "used"), tmp_path / "new"):
        disclose(case / "findings.jsonl", folder, Disclosing(client="30"), force=True)
    assert contents(tmp_path / "used") == contents(tmp_path / "new")


def test_attendance_is_not_passed_off_as_a_score_of_updates(aggregates, tmp_path):
    disclose(aggregates, tmp_path / "b", Disclosing(client=aggregates.flagged_clients[0]))
    page = (tmp_path / "b/index.html").read_text()
    assert "logs with random attendance" in page
    assert not re.search("simulated investigations|threshold|Each file in updates", page)


def test_new_sums_hide_no_added_or_missing_file(bundle, tmp_path):
    for at, name in enumerate(["more.html", "updates/round-99.safetensors", "samples/1.txt", "index.html"]):
        path = (copy := Path(shutil.copytree(bundle, tmp_path / str(at)))) / name
        path.parent.mkdir(exist_ok=True)
        path.unlink() if path.exists() else path.touch()
        (copy / "SHA256SUMS").write_bytes(sums_of(copy))
        with pytest.raises(InvalidInputError, match=f"{name}' is missing or does not belong"):
            validate_bundle(copy)


@pytest.mark.parametrize(("version", "error"), [(None, InvalidInputError), ("0.0.1", InsufficientEvidenceError)])
def test_reworded_page_fails_whichever_version_the_record_claims(bundle, tmp_path, version, error):
    copy, record = Path(shutil.copytree(bundle, tmp_path / "b")), json.loads((bundle / "bundle.json").read_text())
    (copy / "bundle.json").write_text(json.dumps(record | {"written_by": version or record["written_by"]}))
    (copy / "SHA256SUMS").write_bytes(sums_of(copy))
    validate_bundle(copy)
    (copy / "index.html").write_text((bundle / "index.html").read_text().replace("Your score is", "Your score is not"))
    (copy / "SHA256SUMS").write_bytes(sums_of(copy))
    with pytest.raises(error, match=r"index\.html is not the page"):
        validate_bundle(copy)


def test_swapped_sample_fails_against_the_record_and_then_the_findings(case, tmp_path):
    disclose(findings := case / "findings.jsonl", copy := tmp_path / "b", Disclosing(client="79", with_sample=True))
    (digest,) = validate_bundle(copy, findings=findings)[0].samples
    (sample := copy / "samples/1.pt").write_text("other")
    record = (copy / "bundle.json").read_text()
    for text, error in ((record, "not the sample"), (record.replace(digest, file_sha256(sample)), "says otherwise")):
        (copy / "bundle.json").write_text(text)
        (copy / "SHA256SUMS").write_bytes(sums_of(copy))
        with pytest.raises(InvalidInputError, match=error):
            validate_bundle(copy, findings=findings)


def test_accomplice_does_not_learn_the_leaders_score(case, tmp_path):
    findings = read_findings(case / "findings.jsonl")
    own, top = min(findings.accused, key=lambda one: one.evidence["strength"]), findings.accused[0].score
    assert own.evidence["strength"] < own.score == top
    disclose(findings, tmp_path / "b", Disclosing(client=own.client))
    record, page = validate_bundle(tmp_path / "b")[0], (tmp_path / "b/index.html").read_text()
    for shown, exact in ((record.score, top), (record.p_value, own.p_value)):
        assert exact < shown == float(f"{shown:.1g}") < 2 * exact
    assert not re.search(rf"\b{top:,.0f}\b", page)
    assert "Resemblance to another suspect can set a score" in page


def test_accomplice_is_told_what_its_own_updates_score(case, tmp_path):
    findings = read_findings(case / "findings.jsonl")
    weakest, *_, leader = sorted(findings.accused, key=lambda one: one.strength)
    for own, told in ((weakest, [f"{weakest.strength:.0f}"]), (leader, [])):
        disclose(findings, tmp_path / own.client, Disclosing(client=own.client))
        assert re.findall(r"alone score (\d+)", (tmp_path / own.client / "index.html").read_text()) == told


def test_page_speaks_of_pushes_only_if_there_are_any(bundle, tmp_path):
    disclose(accusing(tmp_path / "run", 2), tmp_path / "b", Disclosing(client="mine"))
    assert ["push" in (one / "index.html").read_text().lower() for one in (bundle, tmp_path / "b")] == [True, False]


def test_first_releases_score_is_not_explained_by_todays_method(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2] / "spec/fixtures/1.0")
    disclose("findings.jsonl", tmp_path / "b", Disclosing(client="east"))
    page = (tmp_path / "b/index.html").read_text()
    assert ("another release" in page, "Resemblance" in page) == (True, False)


def test_method_without_rounds_speaks_of_none(case, tmp_path):
    judged = [ClientFinding(client="79", flagged=True, score=12.0, rounds=[]), Verdict(verdict="backdoor")]
    findings = read_findings(case / "findings.jsonl").then("attribute", {"method": "flforensics"}, judged)
    disclose(findings, tmp_path / "b", Disclosing(client="79"))
    page = (tmp_path / "b/index.html").read_text()
    assert "links your updates to an answer" in page
    assert "Your score is 12.0" in page
    assert "those of the method default, whereas the method flforensics judged" in page
    assert not re.search("rounds in question|Resemblance", page)


def test_other_log_or_findings_are_refused(bundle, case, sample, tmp_path):
    with pytest.raises(InvalidInputError, match="not the log"):
        validate_bundle(bundle, log=sample.log)
    (tmp_path / "other.jsonl").write_bytes(dump_findings(read_findings(case / "findings.jsonl").then("x-note", {})))
    with pytest.raises(InvalidInputError, match="does not hold the findings"):
        validate_bundle(bundle, findings=tmp_path / "other.jsonl")


def test_validate_command_takes_a_bundle(bundle, case, shell):
    digest = read_findings(case / "findings.jsonl").header.log.digest
    result = json.loads(shell(f"flaudit validate {bundle}/ --expect {digest}").stdout)
    assert (result["valid"], result["client"], result["updates"]) == (True, "79", 10)
    shell(f"flaudit validate {bundle} --expect {'0' * 64}", 3)
    plain = html.unescape(re.search(r"(?m)^sha256sum .*", (bundle / "index.html").read_text())[0])
    assert result["digest"] == f"bundle:{shell(f'cd {bundle} && {plain}').stdout[:64]}"
