"""Replaying the server's rule on what the scan kept, so that a large model's log is not read again."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from flaudit.aggregation import Vector
from flaudit.forensics.excerpts import excerpt_places
from flaudit.forensics.scan import Scan
from flaudit.roundlog.replay import Replay, check_excerpts
from flaudit.roundlog.stored import Stored, members_of, update_of

RowOf = Callable[[int, int], int]
"""Gives an update's row, from its round and position."""


def replay_scan(scan: Scan) -> None:
    """Refuse a log whose updates do not give its models."""
    log, excerpts = scan.log, scan.rows["excerpt"]
    rows_in = lru_cache(1)(scan.rows_in)

    def row_of(number: int, position: int) -> int:
        return rows_in(number)[position]

    if log.run.aggregation.is_linear:
        _on_sketches(scan, row_of)
    elif excerpts.size:
        check_excerpts(log, scan.released, lambda n: excerpts[scan.around(n).row], lambda *at: excerpts[row_of(*at)])
    else:
        _on_the_log(scan)


def _on_sketches(scan: Scan, row_of: RowOf) -> None:
    log = scan.log
    replay = Replay(log.run.aggregation, log.layout, min(log.rounds), scan.rows.dtype["sketch"].shape[0])

    def sketch(number: int, position: int) -> Vector:
        return scan.sketch(row_of(number, position))

    for stretch in scan.stretches[1:]:
        step, scale = None if stretch.is_interval else scan.sketch(stretch.row), scan.rows["model_norm"][stretch.row]
        for number in stretch.recorded(log):
            if (residual := replay.residual(log.rounds[number], partial(sketch, number), step, scale)) is not None:
                residual.check()


def _on_the_log(scan: Scan) -> None:
    log, rounds, places = scan.log, scan.log.rounds, excerpt_places(scan.log)

    def peek(stored: Stored | None) -> Vector:  # The scan has checked its digest.
        with np.errstate(over="ignore"):
            return np.asarray(log.source.array(stored.name, stored.array)[places] if stored else (), np.float32)

    check_excerpts(
        log, scan.released, lambda n: peek(members_of(rounds[n])["model"]), lambda n, at: peek(update_of(rounds[n], at))
    )
