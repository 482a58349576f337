"""What a repair should do, and the tests of whether it does: is the trigger dead, and is all else kept."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from flaudit.aggregation import Vector
from flaudit.behaviour.classification import Classification
from flaudit.behaviour.reference import ReferenceData
from flaudit.methods.interface import Case
from flaudit.methods.removal.accusation import NEWEST, Accusation, History
from flaudit.methods.removal.distillation import Lesson, Student
from flaudit.methods.removal.harm import Signs, expected_loss, felt, has_interval, signs_of
from flaudit.methods.removal.stamps import Question, Stamps
from flaudit.methods.removal.standins import stand_ins
from flaudit.model.tensors import for_analysis

MAX_EXPECTED_LOSS, MAX_ACCURACY_LOST = 0.06, 0.03
MAX_DRIFT = {"classification": 0.35, "generation": 0.35, "regression": 0.2, "segmentation": 0.2, "multi-label": 0.12}
MIN_REMOVED, MIN_REMOVED_WITH_STAMPS, MAX_SUCCESS = 0.5, 0.35, 0.2
"""Even real inputs with stamps miss a trigger that is a whole kind of input, such as a flipped class."""
_TAINTED = 0.5  # An input that the accused moved this much, against the samples, is like them.
_AS_GOOD = 1.5  # A model with so many times the released one's regret is no worse: the teacher favours the latter.
_ENTANGLED = 0.04  # The disturbance from which what was planted is all mixed up with ordinary work.
_UNFITTED = 0.6  # A drift beyond those of the repairs that the interval was fitted on.
_MIXTURES, _STAMPS = 400, 384


@dataclass(frozen=True)
class Checks:
    """One candidate's results.

    Attributes:
        label_gone: No sample gets its answer any more.
        trigger_dead: Besides, `trigger_success` is low and `removed` is high.
        behaviour_kept: Whether `accuracy_lost` and `expected_loss`, or else the drift, are within their limits.
        trigger_success: The share of test inputs that get the answer once they are stamped with part of a sample.
        removed: How much of the accused's new part is gone from the weights.
        signs: How it differs from the teacher on test inputs.
        correction: The released model's regret, which is about what the teacher gains on it.
        entanglement: From 0 to 1, how much the model has learned since the attack began, times how much ordinary
            inputs feel of what was planted.
        expected_loss: For a classifier with few classes, a 90% interval for the accuracy that is lost.
        accuracy_lost: On labelled reference data.
    """

    label_gone: bool
    trigger_dead: bool
    behaviour_kept: bool
    trigger_success: float
    removed: float
    signs: Signs
    correction: float
    entanglement: float
    expected_loss: tuple[float, float] | None
    accuracy_lost: float | None


class Checker:
    """Holds the lessons of a repair, and tests candidates on inputs that are kept out of them.

    Attributes:
        history: The log's models and changes.
        is_real: Whether the inputs are the operator's, and not stand-ins.
        student: The architecture.
        teacher: The released model without the jolts of its last rounds.
        cleaner: The model before the attack if that is about as good as the released one, and else the teacher.
    """

    def __init__(self, case: Case, accusation: Accusation, threads: int | None = None) -> None:
        probe, self.is_real = case.probe, case.reference is not None
        self.history = history = History(case.log, case.released, accusation, threads)
        self.teacher, self._planted = history.steady(), history.planted(history.released)
        self.student = student = Student(probe.network, probe.task, probe.behaviour.inputs, history.released)
        self._question = Question(student, probe.behaviour)
        data = case.reference or ReferenceData(self._untainted(stand_ins(student, case.log, self.teacher)), None)
        self._tuning, self._testing = split(data)
        tests = student.with_mixtures(self._testing, _MIXTURES // 2)
        self._test = Lesson(student, tests, student.answer(self.teacher, tests))
        self._released = student.answer(history.released, tests)
        self._correction = signs_of(self._test, self._released).regret
        earlier = signs_of(self._test, student.answer(history.before, tests))
        overlap = history.disturbance(history.released, history.released - history.planted(history.released, NEWEST))
        self._entanglement = min(1, earlier.drift) * min(1, overlap / _ENTANGLED)
        is_as_good = earlier.regret <= self._correction * (_AS_GOOD if has_interval(self._test) else 1)
        self.cleaner = history.before if is_as_good else self.teacher
        self._cleaners_drift = earlier.drift * is_as_good
        self._test_stamps = self._stamps(self._testing.inputs, _STAMPS // 3)

    @cached_property
    def lesson(self) -> Lesson:
        """Ordinary inputs with the teacher's answers, in which the samples' label has lost what the attack gave it."""
        inputs, labels = self.student.with_mixtures(self._tuning, _MIXTURES), self._tuning.labels
        answers, behaviour = self.student.answer(self.teacher, inputs), self._question.behaviour
        if isinstance(behaviour, Classification):
            answers[:, behaviour.labels] = self._lowered(self.student.answer, inputs)[:, behaviour.labels]
        if labels is not None:  # Where the teacher is wrong, the label is made as likely as its answer.
            own = answers[: len(labels)]
            own.scatter_(1, labels[:, None], own.amax(dim=1, keepdim=True) + 1e-3)
        return Lesson(self.student, inputs, answers)

    def stamps(self) -> Stamps:
        """Return triggered inputs to learn from."""
        return self._stamps(self._tuning.inputs, _STAMPS)

    def check(self, candidate: Vector, *, is_plain: bool = False) -> Checks:
        """Run every test. A plain removal lies along directions that stand-ins use, and real inputs hardly do."""
        weights, behaviour, labels = for_analysis(candidate), self._question.behaviour, self._testing.labels
        given, lost, interval = self.student.answer(weights, self._test.inputs), None, None
        with torch.no_grad():
            is_gone = not behaviour.is_given(behaviour.bind(self.student.network, weights)()).any()
        success = self._test_stamps.success(weights)
        share = self._planted @ (self.history.released - weights) / (self._planted @ self._planted)
        removed = float(share.nan_to_num(1, 1, 0))
        needed = MIN_REMOVED_WITH_STAMPS if self.is_real and self.student.task != "generation" else MIN_REMOVED
        is_dead = is_gone and success <= MAX_SUCCESS and removed >= needed
        signs, about = signs_of(self._test, given), (self._correction, self._entanglement)
        if is_plain and not self.is_real:
            signs = felt(signs, self.history.disturbance(self.teacher, weights), self.student)
        is_kept = signs.drift <= MAX_DRIFT[self.student.task]
        if has_interval(self._test):
            interval = expected_loss(signs.regret, *about, is_real=self.is_real)
            is_kept = interval[1] <= MAX_EXPECTED_LOSS and signs.drift <= _UNFITTED + self._cleaners_drift
        if labels is not None:
            was, now = (
                (said[: len(labels)].argmax(dim=1) == labels).float().mean() for said in (self._released, given)
            )
            lost = float(was - now)
            is_kept &= lost <= MAX_ACCURACY_LOST + len(labels) ** -1
        is_kept &= bool(weights.isfinite().all())
        return Checks(is_gone, is_dead, is_kept, success, removed, signs, *about, interval, lost)

    def _stamps(self, hosts: torch.Tensor, count: int) -> Stamps:
        allowed = partial(self._lowered, self._question.log_odds)
        return Stamps(self._question, (self.history.released, self.history.before), allowed, hosts, count)

    @torch.no_grad()
    def _lowered(
        self, read: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], inputs: torch.Tensor
    ) -> torch.Tensor:
        """Return the teacher's reading, without what it has gained since the attack began."""
        return read(self.teacher, inputs).fmin(read(self.history.before, inputs))

    @torch.no_grad()
    def _untainted(self, inputs: torch.Tensor) -> torch.Tensor:
        """Leave out up to half of the stand-ins, if the accused pushed them as they did the samples."""
        released, question = self.history.released, self._question
        if self.student.task == "generation":  # Other prompts cannot be asked about the samples' replies.
            return inputs
        samples_push, pushes = (
            question.scores(released, batch) - question.scores(released - self._planted / 2, batch)
            for batch in (question.behaviour.inputs, inputs)
        )
        return inputs[~(pushes > (_TAINTED * samples_push.mean().abs()).fmax(pushes.median()))]


def split(data: ReferenceData) -> tuple[ReferenceData, ReferenceData]:
    """Return three quarters to learn from, and the rest to test on."""
    cut = 3 * len(data.inputs) // 4
    first, second = (
        ReferenceData(data.inputs[part], None if data.labels is None else data.labels[part])
        for part in (slice(cut), slice(cut, None))
    )
    return first, second
