"""One investigation in progress: its findings, and whatever is costly to derive, derived once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from flaudit.behaviour.claim import Claim
from flaudit.cluster import cluster_executor
from flaudit.errors import InsufficientEvidenceError, UsageError
from flaudit.findings import Findings
from flaudit.findings.schema import Finding, Sample, Verdict
from flaudit.methods.influence.calibration import calibration
from flaudit.methods.influence.tracing import Trace
from flaudit.roundlog import RoundLog
from flaudit.roundlog.ahead import HashingAhead
from flaudit.roundlog.arrays import AnyArray, describe
from flaudit.scan.cache import ScanFile, default_folder
from flaudit.scan.rows import COMPARED, Scan, Stretch, stretches_of, survey_of
from flaudit.stages.doubts import cautioned
from flaudit.stages.settings import Inquiry
from flaudit.stages.source import Source, open_source
from flaudit.support.cpus import usable_cpus
from flaudit.support.digests import file_sha256
from flaudit.support.records import MAX_ROUNDS

if TYPE_CHECKING:
    from flaudit.behaviour.probe import Probe
    from flaudit.behaviour.reference import ReferenceData

_ROUNDS_AHEAD = 1000
_GRADIENT_VALUES = 2**27  # One pass asks as many questions as have so many values in their gradients.


class CaseFile:
    """Stages that find their scan in the cache never load torch, so those imports are deferred.

    Attributes:
        findings: The stream so far.
        log: The open log.
        inquiry: What was asked.
        samples: The SHA-256 and the path of each sample file.
        released: The round of the model under inquiry.
        trusts_scale: Whether the user vouches for the samples' scale, now or earlier in the stream.
        claim: What the user says of the samples, now or earlier in the stream.
        base: Where a Hugging Face model's base is, likewise.
    """

    def __init__(self, findings: Findings, log: RoundLog, inquiry: Inquiry) -> None:
        self.findings, self.log, self.inquiry = findings, log, inquiry
        self._held, self._ahead = ExitStack(), ExitStack()
        recorded = findings.of(Sample)
        given = {file_sha256(path): path for path in inquiry.sample}
        self.samples = given or {sample.sha256: Path(sample.path) for sample in recorded}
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
        asked = step.params if (step := findings.step("similarity")) else {}
        self._recorded_claim = claim = Claim.recorded(asked)
        are_same = set(self.samples) == {sample.sha256 for sample in recorded}
        self.trusts_scale = inquiry.trust_scale or (are_same and bool(asked.get("trust_scale")))
        if not are_same:
            claim = Claim(claim.task)  # What was expected of other samples says nothing about these.
        self.claim = claim.amended(inquiry.task, inquiry.expected, inquiry.answer)
        task = self.claim.about(log.run).task
        for flag, value in (("--label", inquiry.label), ("--reference", inquiry.reference)):
            if value is not None and task not in (None, "classification"):
                raise UsageError(f"{flag} is for classification, but the task is {task}")
        if inquiry.base is not None and log.run.pretrained is None:
            raise UsageError(f"--base does nothing, since {log.path} describes no Hugging Face model")
        self.base = inquiry.base or (base if isinstance(base := asked.get("base"), str) else None)

    @property
    def is_new_question(self) -> bool:
        """Whether the stream's results, if it has any, are about other samples, another model or another claim."""
        recorded = dict.fromkeys((sample.sha256, sample.released) for sample in self.findings.of(Sample))
        is_alike = list(recorded) == [(digest, self.released) for digest in self.samples]
        return not is_alike or self.claim.key != self._recorded_claim.key

    @property
    def inputs(self) -> list[Path | None]:
        """The files that no output may replace."""
        return [self.log.path, *self.samples.values(), self.inquiry.reference, self.claim.file]

    def add(self, command: str, params: Mapping[str, object], results: Iterable[Finding]) -> None:
        """Append a step and its results. A verdict among them gets the stream's cautions."""
        records = (cautioned(record, self.findings) if isinstance(record, Verdict) else record for record in results)
        self.findings = self.findings.then(command, params, records)

    def close(self) -> None:
        """Stop the case's threads, and release its scan's file."""
        with self._held:
            self._ahead.close()

    @cached_property
    def batches(self) -> dict[str, AnyArray]:
        """The inputs in each sample file, by its SHA-256."""
        from flaudit.stages.samples import load_batches

        return load_batches(self.samples, self.log, self.base)

    @cached_property
    def probe(self) -> "Probe":
        """The samples on the released model."""
        if self.is_new_question and self.inquiry.scheduler is None:
            self._hash_ahead()
        from flaudit.behaviour.probe import Probe
        from flaudit.model.network import Network
        from flaudit.model.scale import check_scale
        from flaudit.model.workers import threads_per_operation

        # Not `threads`, which must change no byte of a repaired model.
        self._held.enter_context(threads_per_operation(usable_cpus()))
        batches, network = self.batches, Network(self.log, self.inquiry.model, self.inquiry.device, self.base)
        probe = Probe(self.log, network, np.concatenate(list(batches.values())), self.released, self.claim)
        for digest, batch in () if self.trusts_scale else batches.items():
            check_scale(self.log, network, batch, f"the sample {self.samples[digest]}", self.released)
        return probe

    @cached_property
    def reference(self) -> "ReferenceData | None":
        """The operator's clean data, if there is any."""
        if self.inquiry.reference is None:
            return None
        from flaudit.behaviour.reference import load_reference

        return load_reference(self.inquiry.reference, self.log, self.probe, self.released, self.trusts_scale)

    @cached_property
    def reference_sha256(self) -> str | None:
        """The digest by which steps record the clean data."""
        return None if self.inquiry.reference is None else file_sha256(self.inquiry.reference)

    @cached_property
    def scan(self) -> Scan:
        """The pass over the log, from the cache as far as it is there."""
        file = self._scan_file
        is_finished = file.is_finished(slice(0, len(file.rows))) and file.rows["progress"][0] == COMPARED
        if self.inquiry.model is not None or not is_finished:
            self._fill(file, self.probe, with_resemblance=True)
        return Scan(self.log, self._stretches, file.rows)

    @cached_property
    def trace(self) -> Trace:
        """The default method's view of the scan, with the reference data's errors as controls."""
        if (reference := self.reference) is None:
            earlier = (verdict.evidence.get("controls") for verdict in reversed(self.findings.of(Verdict)))
            return Trace(self.scan, known_controls=next((known for known in earlier if isinstance(known, dict)), None))
        return Trace(self.scan, controls=lambda: self.scans_of(reference.controls(self.probe), with_resemblance=False))

    def scans_of(self, inputs: AnyArray, *, with_resemblance: bool = True) -> Iterator[Scan]:
        """Yield scans in which each of these inputs is a question of its own, with as few passes as memory allows."""
        from flaudit.behaviour.probe import Probe

        count = max(1, _GRADIENT_VALUES // self.log.layout.size)
        for batch in (inputs[at : at + count] for at in range(0, len(inputs), count)):
            file = self._open_scan([describe(batch).sha256, with_resemblance], len(batch))
            probe = Probe(self.log, self.probe.network, batch, self.released, self.claim, is_pooled=False)
            self._fill(file, probe, with_resemblance=with_resemblance)
            yield Scan(self.log, self._stretches, file.rows)

    def _fill(self, file: ScanFile, probe: "Probe", *, with_resemblance: bool) -> None:
        from flaudit.methods.influence.directions import Directions
        from flaudit.scan.filling import fill_scan

        log, stretches, threads, address = self.log, self._stretches, self.inquiry.threads, self.inquiry.scheduler
        directions = Directions(Scan(log, survey_of(stretches), file.rows), threads)
        with nullcontext() if address is None else cluster_executor(address) as cluster:
            has_read = fill_scan(file, log, stretches, probe, directions.whitened, threads, cluster, self._ahead.close)
        if with_resemblance and (has_read or file.rows["progress"][0] != COMPARED):
            directions.add_resemblance(file, Scan(log, stretches, file.rows))

    def _hash_ahead(self) -> None:
        """Loading torch keeps one CPU busy for a second or two. The others can hash meanwhile."""
        unseen = (stretch for stretch in survey_of(self._stretches) if not self._scan_file.has(stretch.rows))
        ahead = self._ahead.enter_context(HashingAhead(self.log, (self.inquiry.threads or usable_cpus()) - 1))
        ahead.start(islice((number for stretch in unseen for number in stretch.recorded(self.log)), _ROUNDS_AHEAD))

    @cached_property
    def _stretches(self) -> list[Stretch]:
        return stretches_of(self.log, self.released)

    @cached_property
    def _scan_file(self) -> ScanFile:
        return self._open_scan(list(self.samples), 1)

    def _open_scan(self, key: Sequence[object], questions: int) -> ScanFile:
        step = self.findings.step("similarity")
        # The stream's factory only names the scan. Only the command line's is ever imported.
        factory = self.inquiry.model or (step.params.get("model") if step and not self.is_new_question else None)
        folder, count = self.inquiry.cache_dir or default_folder(), self._stretches[-1].rows.stop
        if folder.resolve().is_relative_to(self.log.path.resolve()):
            raise UsageError(f"the cache {folder} would change the input {self.log.path}; choose another --cache-dir")
        question = [calibration().version, *key, self.released, factory, *self.claim.key]
        file = ScanFile(folder, self.log, question, count, questions)
        return self._held.enter_context(closing(file))


@contextmanager
def open_case(source: Source, inquiry: Inquiry) -> Iterator[CaseFile]:
    """Yield the case, and close its log afterwards."""
    findings, log = open_source(source, inquiry.log, accept_edited=inquiry.accept_edited)
    with log, closing(CaseFile(findings, log, inquiry)) as case:
        yield case
