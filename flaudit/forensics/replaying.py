"""Replaying the server's rule on what the scan kept, so that the log is not read again."""

from bisect import bisect_left
from functools import lru_cache, partial
from operator import attrgetter

from flaudit.aggregation import Vector
from flaudit.forensics.scan import Scan, Stretch
from flaudit.roundlog.replay import Replay, check_excerpts


def replay_scan(scan: Scan) -> None:
    """Refuse a log whose updates do not give its models."""
    log, server, excerpts = scan.log, scan.log.run.aggregation, scan.rows["excerpt"]

    def around(number: int) -> Stretch:
        return scan.stretches[bisect_left(scan.stretches, number, key=attrgetter("after"))]

    @lru_cache(1)
    def rows_in(stretch: Stretch) -> dict[tuple[int, int], int]:
        return {(one.round, one.position): one.row for one in stretch.updates(log)}

    def update(number: int, position: int) -> Vector:
        row = rows_in(around(number))[number, position]
        return scan.sketch(row) if server.is_linear else excerpts[row]

    if not server.is_linear:
        check_excerpts(log, scan.released, lambda number: excerpts[around(number).row], update)
        return
    replay = Replay(server, log.layout, min(log.rounds), scan.rows.dtype["sketch"].shape[0])
    for stretch in scan.stretches[1:]:
        step, scale = None if stretch.is_interval else scan.sketch(stretch.row), scan.rows["model_norm"][stretch.row]
        for record in stretch.records(log):
            if (residual := replay.residual(record, partial(update, record.round), step, scale)) is not None:
                residual.check()
