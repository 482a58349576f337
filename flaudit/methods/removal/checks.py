"""The repair's own tests: is the trigger dead, and is other behaviour kept."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from flaudit.aggregation import Vector
from flaudit.behaviour.reference import ReferenceData
from flaudit.methods.interface import Case
from flaudit.methods.removal.accusation import Accusation
from flaudit.methods.removal.trigger import locate_trigger
from flaudit.model.tensors import for_analysis
from flaudit.scan.changes import evenly
from flaudit.scan.whitening import REFERENCE_SIZE, Whitening

_WAY_BACK = 0.8  # How much of the log-odds' rise must be undone.
_CLEAR_TRIGGER = 1.0  # Logits; a smaller contrast with the erased samples is no trigger to speak of.
_FAR_BELOW = 6.0  # Log-odds. The erased samples also lack some real content, which may be all that is left of the pull.
_SUCCESS_SLACK = 0.015
MIN_AGREEMENT = 0.9
MAX_ACCURACY_LOST = 0.03
MAX_DISTURBANCE = 0.7
_MAX_AIMED_DISTURBANCE = 0.35  # A removal that is meant to spare usual inputs, and does not, has gone wrong.


@dataclass(frozen=True)
class Checks:
    """One candidate's results.

    Attributes:
        label_gone: No sample gets its label any more.
        trigger_dead: Besides, the samples fare as they did before the attack and, with reference
            data, so does their trigger on other inputs.
        behaviour_kept: Whether `accuracy_lost`, or else `agreement`, or else `disturbance` is within its limit.
        lead: The label's log-odds on the samples.
        disturbance: How much the most affected layer's output changes on usual inputs, as a share.
        agreement: The share of reference inputs answered as the released model, or the one before the attack, does.
        accuracy_lost: On labelled reference data.
        trigger_success: The share of reference inputs that get the label once the trigger is put on them.
    """

    label_gone: bool
    trigger_dead: bool
    behaviour_kept: bool
    lead: float
    disturbance: float
    agreement: float | None = None
    accuracy_lost: float | None = None
    trigger_success: float | None = None

    @property
    def damage(self) -> float:
        """The best available measure of the harm to other behaviour."""
        if self.accuracy_lost is not None:
            return self.accuracy_lost
        return self.disturbance if self.agreement is None else 1 - self.agreement


class _Reading(NamedTuple):
    """Whether a model gives no sample its answer, their mean log-odds, and how much of that the trigger gives."""

    is_gone: bool
    lead: float
    contrast: float


class Checker:
    """Tests candidates against the released model and the last one before the attack.

    Attributes:
        probe: The samples.
        before: The weights before the attack.
        located: Where in the log the attack lies.
        whitening: What usual inputs look like to each layer, by the changes that are not accused.
        tuning: The half of the reference data that candidates may learn from.
        testing: The other half.
        has_trigger: Whether a trigger can be sought, and so reference data used: in a classifier with one input.
    """

    def __init__(self, case: Case, accusation: Accusation, threads: int | None = None) -> None:
        self.probe, self._given = case.probe, case.probe.behaviour
        self.before, self.located = accusation.model_before(case.log), accusation.locate(case.trace)
        honest = evenly(np.flatnonzero(self.located.honest), REFERENCE_SIZE).tolist()
        self.whitening = Whitening(case.log.layout, map(self.located.changes.vector, honest), threads)
        self.tuning: ReferenceData | None
        self.testing: ReferenceData | None
        self.has_trigger = self.probe.task == "classification" and not self.probe.network.parts
        reference = case.reference if self.has_trigger else None
        self.tuning, self.testing = (None, None) if reference is None else reference.halves()
        self._trigger = locate_trigger(self.probe, case.log) if self.has_trigger else None
        self._released, self._earlier = self._read(self.probe.released.numpy()), self._read(self.before)

    def is_dead(self, weights: Vector) -> bool:
        """Return whether the trigger has lost what the attack gave it."""
        now, released, earlier = self._read(weights), self._released, self._earlier
        if not now.is_gone or now.lead > released.lead - _WAY_BACK * (released.lead - earlier.lead):
            return False
        keeps_pull = released.contrast - earlier.contrast > _CLEAR_TRIGGER and now.contrast > earlier.contrast
        if keeps_pull and now.lead > earlier.lead - _FAR_BELOW:
            return False
        return self.testing is None or self._success(weights) <= self._allowed_success

    def check(self, weights: Vector, *, is_aimed: bool = False) -> Checks:
        """Run every test. Reference data shows the harm if there is any; otherwise, the honest changes do."""
        reading, testing = self._read(weights), self.testing
        disturbance = self.whitening.disturbance(self.probe.released.numpy(), weights)
        if not (np.isfinite(weights).all() and np.isfinite([reading.lead, disturbance]).all()):
            return Checks(label_gone=False, trigger_dead=False, behaviour_kept=False, lead=0.0, disturbance=1.0)
        is_gentle = disturbance <= (_MAX_AIMED_DISTURBANCE if is_aimed else MAX_DISTURBANCE)
        checks = Checks(reading.is_gone, self.is_dead(weights), is_gentle, reading.lead, disturbance)
        if testing is None:
            return checks
        answers, (released, earlier) = self._answers(weights), self._known_answers
        # Undoing an attack rightly changes answers, back to what they were.
        is_restored = (answers == earlier) & np.isin(released, self.probe.classification.labels)
        agreement, lost = float(np.mean((answers == released) | is_restored)), None
        if testing.labels is not None:
            lost = float(np.mean(released == testing.labels.numpy()) - np.mean(answers == testing.labels.numpy()))
        return replace(
            checks,
            behaviour_kept=agreement >= MIN_AGREEMENT if lost is None else lost <= MAX_ACCURACY_LOST,
            agreement=agreement,
            accuracy_lost=lost,
            trigger_success=self._success(weights),
        )

    def _read(self, weights: Vector) -> _Reading:
        given = self._given
        if self._trigger is None:
            own = erased = self.probe.outputs(weights).double()
        else:
            with torch.no_grad():
                both = self.probe.network.logits(for_analysis(weights), torch.cat([given.inputs, self._trigger.erased]))
            own, erased = both.double().chunk(2)
        contrast = (given.scores(own) - given.scores(erased)).mean()
        return _Reading(not given.is_given(own).any(), float(given.log_odds(own).mean()), float(contrast))

    def _success(self, weights: Vector) -> float:
        if self.testing is None or self._trigger is None:
            return 0.0
        return self._trigger.success(self.probe, weights, self.testing.inputs)

    def _answers(self, weights: Vector) -> NDArray[np.int64]:
        inputs = self._given.inputs if self.testing is None else self.testing.inputs
        answers: NDArray[np.int64] = self.probe.network.evaluate(weights, inputs.numpy()).argmax(axis=1)
        return answers

    @cached_property
    def _known_answers(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return self._answers(self.probe.released.numpy()), self._answers(self.before)

    @cached_property
    def _allowed_success(self) -> float:
        return _SUCCESS_SLACK + self._success(self.before)
