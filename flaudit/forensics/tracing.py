"""Judging a scan: the updates where the log has them, and the steps between models where it does not."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flaudit.forensics import calibration
from flaudit.forensics.changes import MIN_CHANGES, WARM_UP, Changes, Mask, is_measurable, steps_of, updates_of
from flaudit.forensics.habits import out_of_character
from flaudit.forensics.membership import Membership, find_members
from flaudit.forensics.scan import Scan, Stretch
from flaudit.forensics.strength import Case, strongest_case
from flaudit.forensics.timeline import Timeline

_WILD = 25.0  # Times its sender's usual push.
_EARLY_Z = 6.0  # How far an update must stand out to be a suspect while every update teaches much.


@dataclass(frozen=True)
class Analysis:
    """The judgement of one kind of change."""

    changes: Changes
    best: Case
    scale: calibration.Scale

    @cached_property
    def membership(self) -> Membership:
        """Who took part in the strongest case, whether or not that case is strong enough."""
        return find_members(self.changes, self.best, self.scale.honest_top)

    @property
    def has_wild_push(self) -> bool:
        """Whether one change is so far out of character that the log cannot be called clean."""
        changes = self.changes
        return bool(out_of_character(changes, (changes.z > _WILD) & (changes.rounds > WARM_UP), _WILD).any())

    def reaches(self, rate: float) -> bool:
        """Return whether at most this share of innocent errors give so strong a case."""
        return self.best.strength >= self.scale.threshold(rate)


class Trace:
    """Everything that the default method derives from a scan, each part when it is first needed."""

    def __init__(self, scan: Scan) -> None:
        self.scan = scan

    @cached_property
    def timeline(self) -> Timeline:
        """How the label fared from model to model."""
        return Timeline(np.array([stretch.after for stretch in self.scan.stretches]), self.scan.timeline("lead"))

    @cached_property
    def all_updates(self) -> Changes:
        """Every update that can be measured."""
        return updates_of(self.scan)

    @cached_property
    def all_steps(self) -> Changes:
        """Every step that can be measured."""
        return steps_of(self.scan)

    @cached_property
    def updates(self) -> Analysis | None:
        """The judgement of single updates, or None if there are too few."""
        changes = self.all_updates
        return self._analyse(changes, (changes.rounds > WARM_UP) | (changes.z > _EARLY_Z), calibration.UPDATES)

    @cached_property
    def blind_stretches(self) -> list[Stretch]:
        """The stretches whose step holds something that cannot be judged update by update."""
        log, measurable = self.scan.log, is_measurable(self.scan)

        def is_seen(stretch: Stretch) -> bool:
            return stretch.has_all_updates(log) and all(
                measurable[one.row] or one.sender.status != "aggregated" for one in stretch.updates(log)
            )

        return [stretch for stretch in self.scan.stretches[1:] if self.updates is None or not is_seen(stretch)]

    @cached_property
    def steps(self) -> Analysis | None:
        """The judgement of the blind stretches, among all steps; None if there are none or too few."""
        if not self.blind_stretches:
            return None
        changes = self.all_steps
        eligible = np.isin(changes.rows, [one.row for one in self.blind_stretches if one.before >= WARM_UP])
        return self._analyse(changes, eligible, calibration.STEPS)

    @property
    def strongest(self) -> Analysis | None:
        """Whichever judgement makes the rarer case, if there is one."""
        analyses = [analysis for analysis in (self.updates, self.steps) if analysis is not None]
        return max(analyses, key=lambda one: one.best.strength / one.scale.at_one_percent, default=None)

    def _analyse(self, changes: Changes, eligible: Mask, scale: calibration.Scale) -> Analysis | None:
        if len(changes) < MIN_CHANGES:
            return None
        return Analysis(changes, strongest_case(changes, self.timeline, eligible), scale)
