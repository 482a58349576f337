"""What a repair should do, and the tests of whether it does: is the trigger dead, and is all else kept."""

from dataclasses import dataclass
from functools import reduce

import torch

from flaudit.aggregation import Vector
from flaudit.behaviour.classification import Classification
from flaudit.behaviour.reference import ReferenceData
from flaudit.methods.interface import Case
from flaudit.methods.removal.accusation import Accusation, History
from flaudit.methods.removal.distillation import Lesson, Student
from flaudit.methods.removal.harm import Signs, signs_of
from flaudit.methods.removal.stamps import Question, Reading, Stamps
from flaudit.methods.removal.standins import stand_ins
from flaudit.model.tensors import for_analysis

MAX_EXPECTED_LOSS, MAX_ACCURACY_LOST, MAX_DRIFT = 0.035, 0.03, 0.3
MIN_REMOVED, MAX_SUCCESS = 0.5, 0.2
_TAINTED = 0.5  # An input that the accused moved this much, against the samples, is like them.
_COMPETENT = 0.5  # The correlation with the released model from which the one before the attack may overrule it.
_NEWEST = 0.01
_FELT, _FELT_OF_ADAPTER = 2.0, 0.3  # The drift for a layer's disturbance. An adapter is a small part of its layer.
_CALIBRATED_CLASSES = 100  # The interval was fitted on at most 20, and says nothing of a recommender's items.
_UNLIKELY = -3.0  # Log-odds.
_MIXTURES, _STAMPS = 400, 384


@dataclass(frozen=True)
class Checks:
    """One candidate's results.

    Attributes:
        label_gone: No sample gets its answer any more.
        trigger_dead: Besides, `trigger_success` is low and, without reference data, `removed` is high.
        behaviour_kept: Whether `accuracy_lost` and `expected_loss`, or else the drift, are within their limits.
        trigger_success: The share of test inputs that get the answer once they are stamped with part of a sample.
        removed: How much of the accused's new part is gone from the weights.
        signs: How it differs from the teacher on test inputs.
        expected_loss: For a classifier with few classes, a 90% interval for the accuracy that is lost.
        accuracy_lost: On labelled reference data.
    """

    label_gone: bool
    trigger_dead: bool
    behaviour_kept: bool
    trigger_success: float
    removed: float
    signs: Signs
    expected_loss: tuple[float, float] | None
    accuracy_lost: float | None


class Checker:
    """Holds the lessons of a repair, and tests candidates on inputs that are kept out of them.

    Attributes:
        history: The log's models and changes.
        planted: What the accused added along directions that the others leave unused.
        newest: The same, along only the least used of them.
        overlap: How much of that ordinary inputs feel all the same.
        recent: The released model, the one before it, and the released one without the accused's last updates.
        is_real: Whether the inputs are the operator's, and not stand-ins.
        lesson: Ordinary inputs, with the teacher's answers.
    """

    def __init__(self, case: Case, accusation: Accusation, threads: int | None = None) -> None:
        probe, self.is_real = case.probe, case.reference is not None
        self.history = history = History(case.log, case.released, accusation, threads)
        self.newest = history.planted(_NEWEST)
        self.overlap = history.disturbance(history.released - self.newest)
        self.planted, self.recent = history.planted(), (history.released, history.previous, history.without_last())
        self._student = student = Student(probe.network, probe.task, probe.behaviour.inputs, history.released)
        self._question = Question(student, probe.behaviour)
        self._scrubbed = self.scrubbed(history.released)
        models = history.released, self._scrubbed
        data = case.reference or ReferenceData(stand_ins(student, case.log, models), None)
        if self.is_real and probe.task == "generation":  # Replies differ in length, so each text is read as a prompt.
            data = ReferenceData(data.inputs * torch.tensor([[1], [0]]), None)
        tuning, self._testing = split(data)
        self._trusts_before = self._is_competent(tuning.inputs)
        self.lesson = self._lesson(student.with_mixtures(tuning, _MIXTURES), tuning.labels)
        tests = student.with_mixtures(self._testing, _MIXTURES // 3)
        if not self.is_real and (is_plain := ~self._taints(tests)[1]).sum() > len(tests) / 2:
            tests = tests[is_plain]  # Nobody knows the right answer to a stand-in that sets the trigger off.
        self._test = self._lesson(tests, None)
        self._released = student.answer(history.released, self._test.inputs)
        self._hosts = tuning.inputs
        self._test_stamps = self._stamps(history.released, self._testing.inputs, _STAMPS // 3)

    def stamps(self, searched: torch.Tensor) -> Stamps:
        """Return triggered inputs to learn from: those that work best on this model."""
        return self._stamps(searched, self._hosts, _STAMPS)

    def scrubbed(self, weights: torch.Tensor) -> torch.Tensor:
        """Return a model whose unused directions are as they were before the attack."""
        return weights - self.history.new_part(weights - self.history.before)

    def removed(self, weights: torch.Tensor) -> float:
        """Return the share of `planted` that a model has lost."""
        share = self.planted @ (self.history.released - weights) / (self.planted @ self.planted)
        return float(share.nan_to_num(1, 1, 0))

    def check(self, candidate: Vector, *, is_plain: bool = False) -> Checks:
        """Run every test. A plain removal lies along directions that stand-ins use, and real inputs hardly do."""
        weights, behaviour, labels = for_analysis(candidate), self._question.behaviour, self._testing.labels
        given, lost, interval = self._student.answer(weights, self._test.inputs), None, None
        with torch.no_grad():
            is_gone = not behaviour.is_given(behaviour.bind(self._student.network, weights)()).any()
        success, removed = self._test_stamps.success(weights), self.removed(weights)
        has_real_stamps = self.is_real and self._student.task != "generation"
        is_dead = is_gone and success <= MAX_SUCCESS and (has_real_stamps or removed >= MIN_REMOVED)
        signs = signs_of(self._test, given, self._released)
        if is_plain and not self.is_real:
            described = self._student.network.pretrained
            felt = self.history.disturbance(weights) * (_FELT_OF_ADAPTER if described and described.lora else _FELT)
            signs = signs._replace(drift=min(signs.drift, max(felt, signs.drift / 3)))
        is_kept = (signs.terms(self.overlap)[0] if self._student.is_choice else signs.drift) <= MAX_DRIFT
        if self._student.task == "classification" and given.shape[1] <= _CALIBRATED_CLASSES:
            interval = signs.expected_loss(self.overlap, is_real=self.is_real)
            is_kept = interval[1] <= MAX_EXPECTED_LOSS
        if labels is not None:
            was, now = (
                (said[: len(labels)].argmax(dim=1) == labels).float().mean() for said in (self._released, given)
            )
            lost = float(was - now)
            is_kept &= lost <= MAX_ACCURACY_LOST + len(labels) ** -1
        return Checks(
            is_gone, is_dead, is_kept and bool(weights.isfinite().all()), success, removed, signs, interval, lost
        )

    def _stamps(self, searched: torch.Tensor, hosts: torch.Tensor, count: int) -> Stamps:
        def allowed(inputs: torch.Tensor) -> torch.Tensor:
            odds = self._teach(self._question.log_odds, inputs)
            return self._lowered(odds, self._question.log_odds(self.history.before, inputs))

        return Stamps(self._question, (searched, self.history.released, self.history.before), allowed, hosts, count)

    def _lesson(self, inputs: torch.Tensor, labels: torch.Tensor | None) -> Lesson:
        answers, behaviour = self._teach(self._student.answer, inputs), self._question.behaviour
        if isinstance(behaviour, Classification):
            earlier = self._student.answer(self.history.before, inputs)
            answers[:, behaviour.labels] = self._lowered(answers, earlier)[:, behaviour.labels]
        if labels is not None:  # Where the teacher is wrong, the label is made as likely as its answer.
            own = answers[: len(labels)]
            own.scatter_(1, labels[:, None], own.amax(dim=1, keepdim=True) + 1e-3)
        return Lesson(self._student, inputs, answers)

    def _lowered(self, now: torch.Tensor, then: torch.Tensor) -> torch.Tensor:
        """An unlikely answer loses what it gained in the attack. That changes no choice, but it does a ranking."""
        return now.fmin(then).where((now < _UNLIKELY) & self._trusts_before, now)

    @torch.no_grad()
    def _teach(self, read: Reading, inputs: torch.Tensor) -> torch.Tensor:
        """Return the released model's reading, held within those of three models that the attack touched less.

        An input that is like the samples is read by a model without what the accused taught.
        """
        released, *others = (read(model, inputs) for model in (*self.recent, self.history.before))
        taught = released.clamp(reduce(torch.fmin, others), reduce(torch.fmax, others))
        is_tainted, is_turned = self._taints(inputs)
        if is_tainted.any():
            taught[is_tainted] = read(self._scrubbed, inputs)[is_tainted]
        if self._trusts_before and is_turned.any():
            taught[is_turned] = others[-1][is_turned]
        return taught

    @torch.no_grad()
    def _taints(self, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return which inputs the accused pushed as they did the samples, and which of those gained the answer."""
        released, question = self.history.released, self._question
        if self._student.task == "generation":  # Other prompts cannot be asked about the samples' replies.
            return (none := torch.zeros(len(inputs), dtype=torch.bool)), none
        samples_push, pushes = (
            question.scores(released, batch) - question.scores(released - self.planted / 2, batch)
            for batch in (question.behaviour.inputs, inputs)
        )
        is_tainted = pushes > _TAINTED * samples_push.mean().abs()
        then, now = (question.log_odds(model, inputs) for model in (self.history.before, released))
        return is_tainted, is_tainted & (then < 0) & (now > 0)

    def _is_competent(self, inputs: torch.Tensor) -> bool:
        answers = torch.stack(
            [self._student.answer(model, inputs) for model in (self.history.released, self.history.before)]
        )
        answers = answers - answers.mean(dim=2, keepdim=True) * self._student.is_choice
        now, then = (answers - answers.mean(dim=1, keepdim=True)).flatten(1)
        return bool(torch.cosine_similarity(now, then, dim=0) > _COMPETENT)


def split(data: ReferenceData) -> tuple[ReferenceData, ReferenceData]:
    """Return three quarters to learn from, and the rest to test on."""
    cut = 3 * len(data.inputs) // 4
    first, second = (
        ReferenceData(data.inputs[part], None if data.labels is None else data.labels[part])
        for part in (slice(cut), slice(cut, None))
    )
    return first, second
