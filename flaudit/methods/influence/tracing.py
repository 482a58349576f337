"""Judging a scan: the updates where the log has them, and the steps between models where it does not."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from flaudit.methods.influence.calibration import Scale, calibration
from flaudit.methods.influence.statistic import MIN_CHANGES, Measurements
from flaudit.scan.changes import Changes, Mask, Numbers, is_explained, steps_of, updates_of
from flaudit.scan.rows import Scan, Stretch
from flaudit.support.records import rounded


def measurements_of(changes: Changes) -> Measurements:
    """Return all that the statistic takes from a scan."""
    influence, resemblance = changes.column("influence"), changes.column("resemblance")
    stored, log_odds = (
        np.array([stretch.after for stretch in changes.scan.stretches]),
        changes.scan.timeline("log_odds"),
    )
    numbers = changes.rounds, changes.senders, changes.lengths, influence, resemblance, stored, log_odds
    return Measurements(*numbers, chance=changes.scan.answers["chance"][0] * changes.lengths * changes.look_random())


@dataclass(frozen=True)
class Analysis:
    """The judgement of one kind of change.

    Attributes:
        changes: The updates, or the steps.
        measured: Their numbers.
        scale: The calibration for that kind.
        controls: The leading suspect's score for each of the operator's own errors, if any are known.
    """

    changes: Changes
    measured: Measurements
    scale: Scale
    controls: Numbers

    @cached_property
    def strengths(self) -> Numbers:
        """Each sender's own strength. The highest is the leading suspect's."""
        return self.scale.formula.strengths(self.measured)

    @cached_property
    def scores(self) -> Numbers:
        """Each sender's score."""
        return self.scale.formula.scores(self.measured)

    @cached_property
    def calibrated_p_values(self) -> Numbers:
        """Each sender's p-value by the package's calibration alone."""
        return self.scale.p_values(self.scores)

    @property
    def unexcused_p_value(self) -> float:
        """The lowest calibrated p-value, were no sender excused for pulling toward the answer as a rule."""
        excuses = self.measured.factors["usual"] ** self.scale.formula.exponents["usual"]
        return float(self.scale.p_values(self.strengths / excuses).min())

    @cached_property
    def p_values(self) -> Numbers:
        """The same, or the share of the controls that score as high, if that is more."""
        stronger = len(self.controls) - np.searchsorted(np.sort(self.controls), self.scores)
        p_values: Numbers = np.maximum(self.calibrated_p_values, stronger / (1 + len(self.controls)))
        return p_values

    @cached_property
    def shots(self) -> Mask:
        """The changes that carry the attack, should their sender be an attacker."""
        return self.scale.formula.shots(self.measured)

    def flagged(self, alpha: float) -> Mask:
        """Return the changes that carry the attack."""
        return self.shots & (self.p_values <= alpha)[self.changes.senders]


class Trace:
    """Everything that the default method derives from a scan for one question, each part when it is first needed.

    Args:
        scan: The scan.
        controls: Gives scans of the same log for ordinary errors.
        known_controls: The strengths that an earlier stage found for such errors, by kind of change.
        may_be_right: Whether honest data can hold the answer under inquiry.
    """

    def __init__(
        self,
        scan: Scan,
        controls: Callable[[], Iterable[Scan]] = tuple,
        known_controls: Mapping[str, Any] | None = None,
        *,
        may_be_right: bool = False,
    ) -> None:
        self._known_controls, self._may_be_right = known_controls or {}, may_be_right
        self.scan, self._controls = scan, cache(lambda: list(controls()))

    @cached_property
    def all_updates(self) -> Changes:
        """Every update that can be measured."""
        return updates_of(self.scan)

    @cached_property
    def all_steps(self) -> Changes:
        """Every step that can be measured."""
        return steps_of(self.scan)

    @cached_property
    def blind_stretches(self) -> list[Stretch]:
        """The stretches whose step holds something that cannot be judged update by update."""
        has_updates = len(self.all_updates) >= MIN_CHANGES
        return [
            stretch for stretch in self.scan.stretches[1:] if not (has_updates and is_explained(self.scan, stretch))
        ]

    @cached_property
    def updates(self) -> Analysis | None:
        """The judgement of single updates, or None if there are too few."""
        return self._analyse(self.all_updates, "updates", updates_of, measurements_of)

    @cached_property
    def steps(self) -> Analysis | None:
        """The judgement of the blind stretches, among all steps; None if there are none or too few."""
        if not self.blind_stretches:
            return None
        return self._analyse(self.all_steps, "steps", steps_of, self._blind_measurements)

    @property
    def strongest(self) -> Analysis | None:
        """Whichever judgement makes the rarer case, if there is one."""
        analyses = [analysis for analysis in (self.updates, self.steps) if analysis is not None]
        return min(analyses, key=lambda analysis: analysis.p_values.min(), default=None)

    def _analyse(
        self,
        changes: Changes,
        kind: str,
        changes_of: Callable[[Scan], Changes],
        measure: Callable[[Changes], Measurements],
    ) -> Analysis | None:
        if len(changes) < MIN_CHANGES:
            return None
        scale: Scale = getattr(calibration(), kind)
        strengths = self._known_controls.get(kind) or [
            rounded(scale.formula.scores(measure(alike)).max())
            for alike in map(changes_of, self._controls())
            if len(alike)
        ]
        return Analysis(changes, replace(measure(changes), may_be_right=self._may_be_right), scale, np.array(strengths))

    def _blind_measurements(self, steps: Changes) -> Measurements:
        """Steps whose updates are judged still show what is usual, but cannot stand out a second time."""
        measured = measurements_of(steps)
        is_blind = np.isin(steps.rows, [stretch.row for stretch in self.blind_stretches])
        capped = measured.influence.clip(max=np.median(measured.influence, axis=0))
        return replace(measured, influence=np.where(is_blind[:, None], measured.influence, capped))
