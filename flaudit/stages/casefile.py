"""One investigation in progress: its findings, and whatever is costly to derive, derived once."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np

from flaudit.behaviour.claim import Claim
from flaudit.errors import InsufficientEvidenceError, UsageError
from flaudit.findings import Findings
from flaudit.findings.schema import Finding, Sample, Verdict
from flaudit.methods.influence.tracing import Trace
from flaudit.roundlog import RoundLog
from flaudit.roundlog.arrays import AnyArray, describe
from flaudit.scan.cache import RowFile
from flaudit.scan.rows import Scan
from flaudit.stages.doubts import cautioned
from flaudit.stages.scanning import Scanning
from flaudit.stages.settings import Inquiry
from flaudit.stages.source import Source, open_source
from flaudit.support.cpus import usable_cpus
from flaudit.support.digests import file_sha256
from flaudit.support.records import MAX_ROUNDS

if TYPE_CHECKING:
    from flaudit.behaviour.probe import Probe
    from flaudit.behaviour.reference import ReferenceData
    from flaudit.model.network import Network

Shared = TypeVar("Shared")


class CaseFile:
    """Stages that find their scan in the cache never load torch, so those imports are deferred.

    A `sibling` is an open case about the same model of the same log, with the same clean data. This one shares
    whatever does not depend on the samples.

    Attributes:
        findings: The stream so far.
        log: The open log.
        inquiry: What was asked.
        samples: The SHA-256 and the path of each sample file.
        released: The round of the model under inquiry.
        trusts_scale: Whether the user vouches for the samples' scale, now or earlier in the stream.
        is_order_doubtful: Whether making the probe could not confirm how flat vectors map to the model's tensors.
        claim: What the user says of the samples, now or earlier in the stream.
        base: Where a Hugging Face model's base is, likewise.
    """

    def __init__(self, findings: Findings, log: RoundLog, inquiry: Inquiry, sibling: "CaseFile | None" = None) -> None:
        self.findings, self.log, self.inquiry, self._sibling = findings, log, inquiry, sibling
        self._held, self.is_order_doubtful = ExitStack(), False
        self._derived: dict[object, object] = sibling._derived if sibling else {}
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
        claim = Claim.recorded(asked)
        are_same = set(self.samples) == {sample.sha256 for sample in recorded}
        self.trusts_scale = inquiry.trust_scale or (are_same and bool(asked.get("trust_scale")))
        if not are_same:
            claim = Claim(claim.task)  # What was expected of other samples says nothing about these.
        self.claim = claim.amended(inquiry.task, inquiry.expected, inquiry.answer)
        task = self.claim.about(log.run).task
        if inquiry.label is not None and task not in (None, "classification"):
            raise UsageError(f"--label is for classification, but the task is {task}")
        if inquiry.base is not None and log.run.pretrained is None:
            raise UsageError(f"--base does nothing, since {log.path} describes no Hugging Face model")
        self.base = inquiry.base or (base if isinstance(base := asked.get("base"), str) else None)

    @property
    def is_new_question(self) -> bool:
        """Whether the stream's results, if it has any, are about other samples, another model or another claim."""
        recorded = dict.fromkeys((sample.sha256, sample.released) for sample in self.findings.of(Sample))
        is_alike = list(recorded) == [(digest, self.released) for digest in self.samples]
        step = self.findings.step("similarity")
        return not is_alike or self.claim.key != Claim.recorded(step.params if step else {}).key

    @property
    def inputs(self) -> list[Path | None]:
        """The files that no output may replace."""
        return [self.log.path, *self.samples.values(), self.inquiry.reference, self.claim.file]

    def add(self, command: str, params: Mapping[str, object], results: Iterable[Finding]) -> None:
        """Append a step and its results. A verdict among them gets the stream's cautions."""
        records = (cautioned(record, self.findings) if isinstance(record, Verdict) else record for record in results)
        self.findings = self.findings.then(command, params, records)

    def close(self) -> None:
        """Stop the case's threads, and release its scan's files."""
        self._held.close()
        for mapped in ("trace", "scan", "scan_file"):  # A mapping holds its file open for as long as it lives.
            vars(self).pop(mapped, None)

    @cached_property
    def batches(self) -> dict[str, AnyArray]:
        """The inputs in each sample file, by its SHA-256."""
        from flaudit.stages.samples import load_batches

        return load_batches(self.samples, self.log, self.base)

    @cached_property
    def network(self) -> "Network":
        """The architecture."""
        if self._sibling is not None:
            return self._sibling.network
        if self.is_new_question and self.inquiry.scheduler is None:
            self.scanning.hash_ahead()
        from flaudit.model.network import Network
        from flaudit.model.workers import threads_per_operation

        # Not `threads`, which must change no byte of a repaired model.
        self._held.enter_context(threads_per_operation(usable_cpus()))
        return Network(self.log, self.inquiry.model, self.inquiry.device, self.base)

    @cached_property
    def probe(self) -> "Probe":
        """The samples on the released model."""
        network, inputs = self.network, np.concatenate(list(self.batches.values()))
        from flaudit.behaviour.probe import Probe
        from flaudit.model.order import check_logged_order
        from flaudit.model.scale import check_scale

        probe = Probe(self.log, network, inputs, self.released, self.claim)
        if self.inquiry.model is not None:
            self.is_order_doubtful = not check_logged_order(self.log, self.inquiry.model, inputs)
        for digest, batch in () if self.trusts_scale else self.batches.items():
            check_scale(self.log, network, batch, f"the sample {self.samples[digest]}", self.released)
        return probe

    @cached_property
    def reference(self) -> "ReferenceData | None":
        """The operator's clean data, if there is any."""
        if (path := self.inquiry.reference) is None:
            return None
        from flaudit.behaviour.reference import load_reference

        network, task, example = self.probe.network, self.probe.task, self.probe.behaviour.inputs
        return self._once(
            (task, example.shape[1:], example.dtype),
            lambda: load_reference(path, self.log, network, task, example, self.released, self.trusts_scale),
        )

    @property
    def reference_sha256(self) -> str | None:
        """The digest by which steps record the clean data."""
        path = self.inquiry.reference
        return None if path is None else self._once(path, partial(file_sha256, path))

    @cached_property
    def scanning(self) -> Scanning:
        """What this question shares with others about the same model."""
        if self._sibling is not None:
            return self._sibling.scanning
        return self._held.enter_context(closing(Scanning(self.log, self.released, self.inquiry)))

    @cached_property
    def scan_file(self) -> RowFile:
        """Where this question's rows are kept. The same bytes are another input in a .txt than in a .json."""
        kinds = [path.suffix.lower() for path in self.samples.values()]
        return self._file_for([*self.samples, *kinds, self.scanning.has_pushes])

    @cached_property
    def scan(self) -> Scan:
        """The pass over the log, from the cache as far as it is there."""
        if not self.scanning.is_finished(self.scan_file):
            self.scanning.fill([(self.probe, self.scan_file)])
        return self.scanning.scan_in(self.scan_file)

    @cached_property
    def trace(self) -> Trace:
        """The default method's view of the scan, with a classifier's errors on the reference data as controls."""
        if (reference := self.reference) is None or self.probe.task != "classification":
            earlier = (verdict.evidence.get("controls") for verdict in reversed(self.findings.of(Verdict)))
            controls = next((known for known in earlier if isinstance(known, dict)), None)
            return Trace(self.scan, known_controls=controls, may_be_right=self.claim.about(self.log.run).may_be_right)
        key = id(reference), *self.probe.classification.labels.unique().tolist()
        return Trace(self.scan, controls=lambda: self.scans_of(self._once(key, lambda: reference.controls(self.probe))))

    def is_untargeted(self, accused: Mapping[str, Collection[int]]) -> bool:
        """Return whether a screen of a few rounds finds these updates to be aimless damage."""
        if not accused:
            return False
        from flaudit.methods.screening.alerts import is_untargeted

        key = frozenset((client, number) for client, rounds in accused.items() for number in rounds)
        return self._once(key, partial(is_untargeted, self.log, accused, self.inquiry.cache_dir, self.inquiry.threads))

    def is_damaged(self) -> bool:
        """Return whether a screen of the released model's last few rounds finds harmful updates."""
        from flaudit.methods.screening.alerts import is_damaged

        screen = partial(is_damaged, self.log, self.released, self.inquiry.cache_dir, self.inquiry.threads)
        return self._once(("damage", self.released), screen)

    def scans_of(self, inputs: AnyArray) -> Iterator[Scan]:
        """Yield a control's scan for each of these inputs, with as few passes as memory allows."""
        from flaudit.behaviour.probe import Probe

        samples, count = {describe(sample).sha256: sample for sample in inputs[:, None]}, self.scanning.at_once
        files = {digest: self._file_for(["control", digest]) for digest in samples}
        asked = [
            (Probe(self.log, self.network, samples[digest], self.released, self.claim), file)
            for digest, file in files.items()
            if not self.scanning.is_projected(file)
        ]
        for at in range(0, len(asked), count):
            self.scanning.fill(asked[at : at + count], is_control=True)
        return map(self.scanning.scan_in, files.values())

    def _once(self, key: object, derive: Callable[[], Shared]) -> Shared:
        if key not in self._derived:
            self._derived[key] = derive()
        return cast(Shared, self._derived[key])

    def _file_for(self, samples: Sequence[object]) -> RowFile:
        step = self.findings.step("similarity")
        # The stream's factory only names the scan. Only the command line's is ever imported.
        factory = self.inquiry.model or (step.params.get("model") if step and not self.is_new_question else None)
        return self._held.enter_context(closing(self.scanning.file_for([*samples, factory, *self.claim.key])))


@contextmanager
def open_case(source: Source, inquiry: Inquiry) -> Iterator[CaseFile]:
    """Yield the case, and close its log afterwards."""
    findings, log = open_source(source, inquiry.log, accept_edited=inquiry.accept_edited)
    with log, closing(CaseFile(findings, log, inquiry)) as case:
        yield case
