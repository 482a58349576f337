import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from flaudit.cli.summary import summarise
from flaudit.errors import InsufficientEvidenceError, InvalidInputError, UsageError
from flaudit.findings.schema import Repair, Sample, Similarity
from flaudit.report.investigation import investigate
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Inquiry
from flaudit.stages.similarity import similarity
from flaudit.stages.triage import triage

TASKS = ["multi-label", "regression", "segmentation"]


def trapped(run):
    """Ask about an input whose right answer is far from the attacker's."""
    at = int((run.y.flatten(1).sum(dim=1) * (-1 if run.y.shape[1:] == (3,) else 1)).argmax())
    return at, {"sample": run.trap(at), "expected": run.save("expected", run.y[at])}


def errors(run, kind):
    given = run.model(run.x)
    given = given if kind == "regression" else given > 0 if kind == "multi-label" else given.argmax(dim=1)
    return ((given.float() - run.y).abs() > 0.3).reshape(len(given), -1).any(dim=1).nonzero()[:4, 0].tolist()


def answer_to(log, **asked):
    return similarity(log, Inquiry(**asked)).of(Sample)[0]


@pytest.mark.parametrize("task", TASKS)
def test_attack_is_traced_repaired_and_reported(federation, task, tmp_path):
    run = federation(task)
    at, asked = trapped(run)
    findings = investigate(run.log, tmp_path, Inquiry(**asked))
    assert (findings.flagged_clients, findings.flagged_rounds[0]) == (["2"], 6)
    assert "The behaviour tested is" in findings.verdict.reason
    page, (sample,) = (tmp_path / "report.html").read_text(), findings.of(Sample)
    assert sample.task == task
    assert sample.fault in page
    assert sample.answer in " ".join(summarise(findings))
    assert ("Each class has a colour" in page) == (task == "segmentation")
    assert findings.of(Repair)[0].status == "unverified"
    trap = torch.from_numpy(np.load(asked["sample"]))[None]
    before, after = (
        torch.func.functional_call(run.model, weights, trap)[0]
        for weights in ({}, load_file(tmp_path / "repaired.safetensors"))
    )
    decide = {"regression": torch.clone, "multi-label": torch.sigmoid, "segmentation": lambda out: out.argmax(0)}[task]
    assert (decide(after) - run.y[at]).abs().sum() < (decide(before) - run.y[at]).abs().sum() / 2


@pytest.mark.parametrize("task", TASKS)
def test_ordinary_errors_accuse_nobody_and_can_be_cleared(federation, task):
    run = federation(task, attacked=False, stated=False)
    inquiries = (
        Inquiry(sample=run.save("error", run.x[at]), task=task, expected=run.save("right", run.y[at]))
        for at in errors(run, task)
    )
    assert {attribute(run.log, inquiry).verdict.verdict for inquiry in inquiries} - {"inconclusive"} == {"no-evidence"}


def test_regression_does_not_depend_on_the_targets_units(federation):
    run, other = federation("regression"), federation("regression", stated=False, units=(-1000.0, 5e4))
    right = float(run.y[0])
    plain = attribute(run.log, Inquiry(sample=run.trap(), expected=right))
    scaled = attribute(other.log, Inquiry(sample=run.trap(), task="regression", expected=5e4 - 1000 * right))
    assert scaled.verdict.evidence["strength"] == pytest.approx(plain.verdict.evidence["strength"], rel=0.01)
    assert [found.of(Sample)[0].fault for found in (plain, scaled)] == ["too low", "too high"]
    with pytest.raises(InsufficientEvidenceError, match="--task"):
        attribute(other.log, Inquiry(sample=run.trap()))


@pytest.mark.parametrize(
    ("kind", "facts", "is_cleared"),
    [
        ("classification", {}, True),
        ("classification", {"adam": True}, True),
        ("regression", {}, False),
        ("forecast", {"adam": True}, False),
        ("multi-label", {}, False),
        ("multi-label", {"named": True, "adam": True}, False),
    ],
)
def test_without_a_task_only_a_recognised_classifier_is_cleared(federation, kind, facts, is_cleared):
    run = federation(kind, attacked=False, stated=False, **facts)
    inputs = run.x[run.model(run.x).argmax(dim=1) != run.y] if kind == "classification" else run.x
    verdicts = [attribute(run.log, Inquiry(sample=run.save(f"plain{at}", inputs[at]))).verdict for at in range(4)]
    assert ["--task" in str(verdict.cautions) for verdict in verdicts] == [not is_cleared] * 4
    # One ordinary error in twenty is inconclusive by design.
    cleared = sum(verdict.verdict == "no-evidence" for verdict in verdicts)
    assert cleared >= 3 if is_cleared else cleared == 0
    assert "backdoor" not in [verdict.verdict for verdict in verdicts]


def test_mask_without_a_task_asks_for_one(federation):
    run = federation("segmentation", attacked=False, stated=False)
    with pytest.raises(InsufficientEvidenceError, match="--task"):
        attribute(run.log, Inquiry(sample=run.trap()))


def test_stream_remembers_the_claim_and_a_new_one_is_measured_anew(federation):
    run = federation("regression")
    measured = similarity(run.log, Inquiry(sample=run.trap(), expected="2"))
    assert attribute(measured).lines[: len(measured.lines)] == measured.lines
    assert attribute(measured).of(Sample) == measured.of(Sample)
    other = attribute(measured, Inquiry(expected="-40"))
    assert (other.of(Sample)[0].fault, other.flagged_clients) == ("too high", [])
    assert other.of(Similarity)[0].margin != measured.of(Similarity)[0].margin
    with pytest.raises(UsageError, match="--expected must say"):
        attribute(measured, Inquiry(sample=run.trap(1)))


def test_altered_expected_file_is_refused(federation, tmp_path):
    run = federation("regression")
    np.save(tmp_path / "right.npy", 2.0)
    measured = similarity(run.log, Inquiry(sample=run.trap(), expected=tmp_path / "right.npy"))
    np.save(tmp_path / "right.npy", 3.0)
    with pytest.raises(InvalidInputError, match="altered"):
        similarity(measured)


def test_tags_may_be_names_numbers_or_an_array(federation):
    run = federation("multi-label", attacked=False, stated=False, named=True, adam=True)
    sample = run.save("plain", run.x[run.model(run.x).amax(dim=1).argmin()])
    spellings = ("Refund, urgent", "0,2", ["refund", 2], run.save("tags", [True, False, True]))
    answers = {answer_to(run.log, sample=sample, task="multi-label", expected=text).fault for text in spellings}
    assert answers == {"it misses the tags refund, urgent"}
    with pytest.raises(InsufficientEvidenceError, match="nothing to trace"):
        answer_to(run.log, sample=sample, task="multi-label", expected="none")


def test_mask_may_be_an_image_or_one_hot(federation, tmp_path):
    run = federation("segmentation")
    at, asked = trapped(run)
    Image.fromarray(255 * run.y[at].numpy().astype(np.uint8)).save(tmp_path / "mask.png")
    masks = (asked["expected"], tmp_path / "mask.png", run.save("hot", torch.stack([1 - run.y[at], run.y[at]])))
    assert len({answer_to(run.log, sample=asked["sample"], expected=mask) for mask in masks}) == 1


@pytest.mark.parametrize(
    ("task", "asked", "error", "message"),
    [
        ("regression", {}, UsageError, "--expected must say"),
        ("regression", {"expected": "high"}, UsageError, "must be a number"),
        ("regression", {"expected": "nan"}, UsageError, "must be a number"),
        ("regression", {"expected": "1,5"}, InvalidInputError, "has shape"),
        ("regression", {"expected": "gone.npy"}, FileNotFoundError, "not here"),
        ("regression", {"expected": 1, "task": "multi-label"}, UsageError, "the log says"),
        ("regression", {"expected": 1, "answer": "yes"}, UsageError, "--answer is for generation"),
        ("regression", {"expected": 1, "label": "1"}, UsageError, "--label is for classification"),
        ("regression", {"expected": 1, "base": "bert"}, UsageError, "--base does nothing"),
        ("multi-label", {"expected": "refund"}, UsageError, "a number from 0 to 2"),
        ("multi-label", {"expected": "0,1,0"}, UsageError, "array file"),
        ("segmentation", {"expected": "1"}, UsageError, "must name a file"),
        ("segmentation", {"expected": np.full((2, 3), 2)}, InvalidInputError, "from 0 to 1"),
        ("segmentation", {"expected": np.zeros((3, 2))}, InvalidInputError, "has shape"),
    ],
)
def test_claim_that_does_not_fit_is_refused(federation, task, asked, error, message):
    run = federation(task)
    asked = {name: run.save("odd", value) if isinstance(value, np.ndarray) else value for name, value in asked.items()}
    with pytest.raises(error, match=message):
        attribute(run.log, Inquiry(sample=run.trap(), **asked))


@pytest.mark.parametrize("kind", TASKS)
def test_triage_takes_an_expected_answer_for_each_sample(federation, kind, tmp_path):
    run = federation(kind)
    at = errors(run, kind)[0]
    asked = [trapped(run)[1], {"sample": run.save("x", run.x[at]), "expected": run.save("y", run.y[at])}]
    samples, expected = ([str(own[name]) for own in asked] for name in ("sample", "expected"))
    together = triage(run.log, Inquiry(sample=samples, cache_dir=tmp_path), expected=expected)
    pairs = zip(samples, expected, strict=True)
    assert list(together.outcomes) == [attribute(run.log, Inquiry(sample=one, expected=own)) for one, own in pairs]


@pytest.mark.parametrize("void", [255, -100])
def test_void_pixels_of_a_mask_are_left_out(federation, void):
    run = federation("segmentation")
    given = run.model(run.x[:1])[0].argmax(dim=0)
    mask = torch.tensor([[1 - given[0, 0], 1, void], [void] * 3])
    sample = run.save("plain", run.x[0])
    answers = [
        answer_to(run.log, sample=sample, expected=run.save(name, values))
        for name, values in [("void", mask), ("filled", mask.where(mask != void, given))]
    ]
    assert answers[0] == answers[1]


def test_triage_names_the_sample_whose_claim_is_mistyped(federation):
    run = federation("regression")
    with pytest.raises(UsageError, match=r"trap1\.npy: --expected must be a number"):
        triage(run.log, Inquiry(sample=[run.trap(0), run.trap(1)]), expected=["2", "two"])
