"""Copying a log from one container to the other."""

import hashlib
from pathlib import Path

from flaudit.aggregation import Aggregation
from flaudit.roundlog import RoundLog, names
from flaudit.roundlog.ahead import HashingAhead
from flaudit.roundlog.schema import Seal
from flaudit.roundlog.writer import new_container
from flaudit.support.progress import tracked


def copy_log(log: RoundLog, output: Path, aggregation: Aggregation) -> None:
    """Copy a log and seal the copy, as unfinished if the log has no seal.

    Under the log's own rule each record is copied byte for byte, so the digest stays the same.
    Under another, the copy has a chain of its own, and its run record names the log that it came from.
    """
    is_restated = aggregation != log.run.aggregation
    with new_container(output) as sink, HashingAhead(log) as ahead:
        values = ahead.values()
        for stored in log.run_arrays():
            sink.put_array(stored.name, next(values))
        raw = log.source.record(names.RUN) or b""
        if is_restated:
            source = log.run.source | {"restated_from": log.digest}
            raw = log.run.model_copy(update={"aggregation": aggregation, "source": source}).to_json()
        sink.put_record(names.RUN, raw)
        for number in tracked(log.rounds, "copying", len(log.rounds)):
            for stored in log.round_arrays(number):
                sink.put_array(stored.name, next(values))
            name = names.in_round(number, names.ROUND_RECORD)
            if is_restated:
                raw = log.rounds[number].model_copy(update={"previous": hashlib.sha256(raw).hexdigest()}).to_json()
            else:
                raw = log.source.record(name) or b""
            sink.put_record(name, raw)
        seal = Seal(round=max(log.rounds), sha256=hashlib.sha256(raw).hexdigest(), unfinished=not log.sealed or None)
        sink.put_record(names.SEAL, seal.to_json())
