"""One investigation in progress: its findings, and whatever is costly to derive, derived once."""

import errno
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from flaudit.cluster import cluster_executor
from flaudit.errors import InsufficientEvidenceError, InvalidInputError, UsageError
from flaudit.findings import Findings
from flaudit.findings.schema import Finding, Sample
from flaudit.forensics.cache import ScanFile, default_folder
from flaudit.forensics.scan import Scan, Stretch, stretches_of, survey_of
from flaudit.forensics.tracing import Trace
from flaudit.roundlog import RoundLog
from flaudit.roundlog.ahead import HashingAhead
from flaudit.roundlog.arrays import AnyArray
from flaudit.stages.settings import Inquiry
from flaudit.stages.source import Source, open_source
from flaudit.support.cpus import usable_cpus
from flaudit.support.digests import file_sha256
from flaudit.support.records import MAX_ROUNDS

if TYPE_CHECKING:
    from flaudit.forensics.probe import Probe
    from flaudit.forensics.reference import ReferenceData

MAX_SAMPLES = 256
_ROUNDS_AHEAD = 1000


class CaseFile:
    """Stages that find their scan in the cache never load torch, so those imports are deferred.

    Attributes:
        findings: The stream so far.
        log: The open log.
        inquiry: What was asked.
        samples: The SHA-256 and the path of each sample file.
        released: The round of the model under inquiry.
    """

    def __init__(self, findings: Findings, log: RoundLog, inquiry: Inquiry) -> None:
        self.findings, self.log, self.inquiry = findings, log, inquiry
        self._held, self._ahead = ExitStack(), ExitStack()
        recorded = findings.of(Sample)
        given = {file_sha256(path): path for path in inquiry.sample}
        self.samples = given or {one.sha256: Path(one.path) for one in recorded}
        if not self.samples:
            raise UsageError("--sample must name the input on which the model misbehaved")
        if not recorded and inquiry.released is None and max(log.rounds) > log.checkpoints[-1]:
            raise InsufficientEvidenceError(
                f"the log runs to round {max(log.rounds)}, but its last model is that of round {log.checkpoints[-1]}; "
                f"if that is the one deployed, pass --released {log.checkpoints[-1]}"
            )
        usual = recorded[0].released if recorded else log.checkpoints[-1]
        self.released = usual if inquiry.released is None else inquiry.released
        if self.released not in log.checkpoints:
            raise InsufficientEvidenceError(f"the log holds no global model for round {self.released}")
        if self.released - min(log.rounds) > MAX_ROUNDS:
            raise InsufficientEvidenceError(f"the rounds' numbers span more than the limit of {MAX_ROUNDS:,}")

    @property
    def is_new_question(self) -> bool:
        """Whether the stream's results, if it has any, are about other samples or another model."""
        recorded = dict.fromkeys((one.sha256, one.released) for one in self.findings.of(Sample))
        return list(recorded) != [(digest, self.released) for digest in self.samples]

    @property
    def inputs(self) -> list[Path | None]:
        """The files that no output may replace."""
        return [self.log.path, *self.samples.values(), self.inquiry.reference]

    def add(self, command: str, params: Mapping[str, object], results: Iterable[Finding]) -> None:
        """Append a step and its results."""
        self.findings = self.findings.then(command, params, results)

    def close(self) -> None:
        """Stop the case's threads, and release its scan's file."""
        with self._held:
            self._ahead.close()

    @cached_property
    def batches(self) -> dict[str, AnyArray]:
        """The inputs in each sample file, by its SHA-256."""
        from flaudit.model.samples import load_samples

        for digest, path in self.samples.items():
            if not path.is_file():
                raise FileNotFoundError(errno.ENOENT, "The sample is not here; --sample says where it is", str(path))
            if file_sha256(path) != digest:
                raise InvalidInputError(f"the sample {path} was altered after the findings were made")
        batches = {digest: load_samples(path, self.log.run.input) for digest, path in self.samples.items()}
        if len({(batch.shape[1:], batch.dtype) for batch in batches.values()}) > 1:
            raise InvalidInputError("the samples differ in shape or type")
        if (count := sum(map(len, batches.values()))) > MAX_SAMPLES:
            raise InvalidInputError(f"there are {count} samples; the limit is {MAX_SAMPLES}")
        return batches

    @cached_property
    def probe(self) -> "Probe":
        """The samples on the released model."""
        if self.is_new_question and self.inquiry.scheduler is None:
            self._hash_ahead()
        from flaudit.forensics.probe import Probe
        from flaudit.model.network import Network
        from flaudit.model.workers import threads_per_operation

        # Not `threads`, which must change no byte of a repaired model.
        self._held.enter_context(threads_per_operation(usable_cpus()))
        inputs = np.concatenate(list(self.batches.values()))
        return Probe(self.log, Network(self.log, self.inquiry.model, self.inquiry.device), inputs, self.released)

    @cached_property
    def reference(self) -> "ReferenceData | None":
        """The operator's clean data, if there is any."""
        if self.inquiry.reference is None:
            return None
        from flaudit.forensics.reference import load_reference

        return load_reference(self.inquiry.reference, self.probe, self.log.run.input)

    @cached_property
    def reference_sha256(self) -> str | None:
        """The digest by which steps record the clean data."""
        return None if self.inquiry.reference is None else file_sha256(self.inquiry.reference)

    @cached_property
    def scan(self) -> Scan:
        """The pass over the log, from the cache as far as it is there."""
        file, address = self._scan_file, self.inquiry.scheduler
        if self.inquiry.model is not None or not file.is_finished(slice(0, len(file.rows))):
            with nullcontext() if address is None else cluster_executor(address) as cluster:
                probe = self.probe
                from flaudit.forensics.scanning import fill_scan

                fill_scan(file, self.log, self._stretches, probe, self.inquiry.threads, cluster, self._ahead.close)
        return Scan(self.log, self._stretches, file.rows)

    @cached_property
    def trace(self) -> Trace:
        """The default method's view of the scan."""
        return Trace(self.scan)

    def _hash_ahead(self) -> None:
        """Loading torch and finding the foils keep one CPU busy for seconds. The others can hash meanwhile."""
        unseen = (one for one in survey_of(self._stretches) if not self._scan_file.has(one.rows))
        ahead = self._ahead.enter_context(HashingAhead(self.log, (self.inquiry.threads or usable_cpus()) - 1))
        ahead.start(islice((number for one in unseen for number in one.recorded(self.log)), _ROUNDS_AHEAD))

    @cached_property
    def _stretches(self) -> list[Stretch]:
        return stretches_of(self.log, self.released)

    @cached_property
    def _scan_file(self) -> ScanFile:
        step = self.findings.step("similarity")
        # The stream's factory only names the scan. Only the command line's is ever imported.
        factory = self.inquiry.model or (step.params.get("model") if step and not self.is_new_question else None)
        folder, count = self.inquiry.cache_dir or default_folder(), self._stretches[-1].rows.stop
        if folder.resolve().is_relative_to(self.log.path.resolve()):
            raise UsageError(f"the cache {folder} would change the input {self.log.path}; choose another --cache-dir")
        file = ScanFile(folder, self.log, [*self.samples, self.released, factory], count)
        return self._held.enter_context(closing(file))


@contextmanager
def open_case(source: Source, inquiry: Inquiry) -> Iterator[CaseFile]:
    """Yield the case, and close its log afterwards."""
    findings, log = open_source(source, inquiry.log, accept_edited=inquiry.accept_edited)
    with log, closing(CaseFile(findings, log, inquiry)) as case:
        yield case
