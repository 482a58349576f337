"""The trapped samples' files, as the model's inputs."""

import errno
from collections.abc import Mapping
from pathlib import Path

from flaudit.errors import InvalidInputError
from flaudit.model.huggingface.rows import stacked
from flaudit.model.samples import load_samples
from flaudit.roundlog import RoundLog
from flaudit.roundlog.arrays import AnyArray
from flaudit.stages.settings import MAX_SAMPLES
from flaudit.support.digests import file_sha256


def load_batches(files: Mapping[str, Path], log: RoundLog, base: str | None = None) -> dict[str, AnyArray]:
    """Return the inputs in each file, which must still have the SHA-256 under which it is given."""
    for digest, path in files.items():
        if not path.is_file():
            raise FileNotFoundError(errno.ENOENT, "The sample is not here; --sample says where it is", str(path))
        if file_sha256(path) != digest:
            raise InvalidInputError(f"the sample {path} was altered after the findings were made")
    batches = {digest: load_samples(path, log.run, base) for digest, path in files.items()}
    if log.run.pretrained is not None and log.run.pretrained.reads_text:
        length = max(batch.shape[2] for batch in batches.values())
        batches = {digest: stacked(batch, length) for digest, batch in batches.items()}
    if len({(batch.shape[1:], batch.dtype) for batch in batches.values()}) > 1:
        raise InvalidInputError("the samples differ in shape or type")
    if (count := sum(map(len, batches.values()))) > MAX_SAMPLES:
        raise InvalidInputError(f"there are {count} samples; the limit is {MAX_SAMPLES}")
    return batches
