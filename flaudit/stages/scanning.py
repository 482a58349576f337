"""The scans of one log for one released model: where they are kept, and filling in what they lack."""

from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from flaudit.cluster import cluster_executor
from flaudit.methods.influence.calibration import calibration
from flaudit.roundlog import RoundLog
from flaudit.roundlog.ahead import HashingAhead
from flaudit.roundlog.replay import Replayed
from flaudit.scan.cache import RowFile, all_locked, folder_for
from flaudit.scan.rows import COMPARED, PROJECTED, Scan, answer_type, size_type, stretches_of, survey_of
from flaudit.stages.settings import Inquiry
from flaudit.support.cpus import usable_cpus

if TYPE_CHECKING:
    from flaudit.behaviour.probe import Probe

_ROUNDS_AHEAD = 1000
_GRADIENT_VALUES = 2**28
"""One pass asks as many questions as have so many values in their gradients, and keeps as many second moments."""
_AT_ONCE = 40  # Each holds two files open.
_SMALL_VALUES, _SMALL_ROWS = 2**20, 20_000


class Scanning:
    """What the questions about one released model share. Finding a finished scan loads no torch.

    The files' names cover the identity of the log's files as well as its digest. A log that was
    written to, even with its records intact, is therefore read and checked again.

    Attributes:
        is_small: Whether the model and the log are so small that measurements which decide nothing cost little.
        has_pushes: Whether the model is run for each update. The default method does not use the result.
        at_once: How many questions one pass should ask.
    """

    def __init__(self, log: RoundLog, released: int, inquiry: Inquiry) -> None:
        self._log, self._released, self._inquiry = log, released, inquiry
        self._held, self._ahead = ExitStack(), ExitStack()
        self._filled: set[str] = set()
        self._stretches = stretches_of(log, released)
        self._rows = slice(1, self._stretches[-1].rows.stop)
        values = sum(tensor.size for tensor in log.layout.tensors)
        self.is_small = values <= _SMALL_VALUES and self._rows.stop <= _SMALL_ROWS and log.run.pretrained is None
        self.has_pushes = inquiry.all_pushes or self.is_small
        self.at_once = max(1, min(_AT_ONCE, _GRADIENT_VALUES // log.layout.size))

    def close(self) -> None:
        """Stop the threads, and release the files."""
        with self._held:
            self._ahead.close()

    def file_for(self, question: Sequence[object]) -> RowFile:
        """Open the rows of whatever a question identifies. The caller closes the file."""
        identity = [*self._identity, calibration().version, *question]
        folder = folder_for(self._log, self._inquiry.cache_dir)
        return RowFile(folder, identity, answer_type(self._log), self._rows.stop)

    def is_projected(self, file: RowFile) -> bool:
        """Return whether every change has its influence, which is all that a control needs.

        The code behind `--model` may have changed since an earlier run, which only `fill` finds out.
        """
        is_current = self._inquiry.model is None or file.name in self._filled
        return is_current and file.has(self._rows, PROJECTED) and self._sizes.has(self._rows)

    def is_finished(self, file: RowFile) -> bool:
        """Return whether a question's scan is whole."""
        return file.has(slice(0, 1), COMPARED) and self.is_projected(file)

    def scan_in(self, file: RowFile) -> Scan:
        """Return a question's scan."""
        return Scan(self._log, self._stretches, self._sizes.rows, file.rows)

    def fill(self, asked: Sequence[tuple["Probe", RowFile]], *, is_control: bool = False) -> None:
        """Finish the scans of some questions in one pass. A control needs neither pushes nor resemblance.

        Another run of one of these questions is waited for, or its survey would replace rows that are being judged.
        """
        with all_locked(file for _, file in asked):
            self._fill(asked, is_control=is_control)
        self._filled.update(file.name for _, file in asked)

    def _fill(self, asked: Sequence[tuple["Probe", RowFile]], *, is_control: bool) -> None:
        from flaudit.methods.influence.directions import Directions
        from flaudit.scan.filling import Question, fill_scan
        from flaudit.scan.whitening import MOMENTS

        log, inquiry, survey = self._log, self._inquiry, survey_of(self._stretches)
        layout = asked[0][0].network.unflattened
        room = 0 if is_control else _GRADIENT_VALUES // max(MOMENTS, log.layout.size) or 1
        methods = [
            Directions(
                Scan(log, survey, self._sizes.rows, file.rows), file, layout, inquiry.threads, has_room=at < room
            )
            for at, (_, file) in enumerate(asked)
        ]
        questions = [Question(*pair, method.whitened) for pair, method in zip(asked, methods, strict=True)]
        with nullcontext() if inquiry.scheduler is None else cluster_executor(inquiry.scheduler) as cluster:
            fill_scan(
                self._sizes,
                questions,
                log,
                self._stretches,
                with_pushes=self.has_pushes and not is_control,
                threads=inquiry.threads,
                cluster=cluster,
                before_reading=self._ahead.close,
            )
        for (_, file), method in zip(asked, methods, strict=True):
            if not (is_control or file.has(slice(0, 1), COMPARED)):
                method.add_resemblance(self.scan_in(file))

    def hash_ahead(self) -> None:
        """Loading torch keeps one CPU busy for a second or two. The others can hash meanwhile."""
        unseen = (stretch for stretch in survey_of(self._stretches) if not self._sizes.has(stretch.rows))
        ahead = self._ahead.enter_context(HashingAhead(self._log, (self._inquiry.threads or usable_cpus()) - 1))
        ahead.start(islice((number for stretch in unseen for number in stretch.recorded(self._log)), _ROUNDS_AHEAD))

    @cached_property
    def replayed(self) -> Replayed:
        """Whether the updates give the models, without each round's residual. A scan must have been filled."""
        return replace(Scan(self._log, self._stretches, self._sizes.rows, self._sizes.rows[:0]).replay(), residuals=[])

    @cached_property
    def _identity(self) -> list[object]:
        return [self._log.digest, self._log.source.fingerprint(), self._released]

    @cached_property
    def _sizes(self) -> RowFile:
        folder = folder_for(self._log, self._inquiry.cache_dir)
        file = self._held.enter_context(closing(RowFile(folder, self._identity, size_type(self._log), self._rows.stop)))
        if file.has(self._rows):  # An earlier question hashed these very files.
            self._log.take_as_verified(filter(None, map(int, file.rows["mark"])))
        return file
