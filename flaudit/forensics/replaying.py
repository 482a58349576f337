"""Replaying the server's rule on what the scan kept, so that a large model's log is not read again."""

from functools import lru_cache

from flaudit.forensics.scan import Scan
from flaudit.roundlog.replay import Image, Replayed, check_replay


def replay_scan(scan: Scan) -> Replayed:
    """Refuse a log whose updates do not give its models."""
    rows_in = lru_cache(1)(scan.rows_in)
    sketches = Image(
        update=lambda number, position: scan.sketch(rows_in(number)[position]),
        step=lambda number: scan.sketch(scan.around(number).row),
        model_length=lambda number: float(scan.rows["model_norm"][scan.around(number).row]),
    )
    return check_replay(scan.log, scan.released, sketches)
