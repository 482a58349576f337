"""The weights that a stream refers to."""

import errno
from pathlib import Path

from flaudit.errors import InvalidInputError
from flaudit.findings import Findings
from flaudit.findings.schema import Repair
from flaudit.roundlog import RoundLog
from flaudit.roundlog.arrays import AnyArray
from flaudit.support.digests import file_sha256


def repaired_file(findings: Findings) -> Path | None:
    """Return the repaired model's file, if the findings name one.

    Raises:
        InvalidInputError: The file is not the one that the repair wrote.
    """
    for repaired in findings.of(Repair):
        if repaired.path is not None:
            path = Path(repaired.path)
            if not path.is_file():
                raise FileNotFoundError(errno.ENOENT, "The repaired model is not here", repaired.path)
            if file_sha256(path) != repaired.sha256:
                raise InvalidInputError(f"the repaired model {path} was altered or replaced")
            return path
    return None


def load_weights(path: Path, log: RoundLog) -> AnyArray:
    """Return a model's file as a vector of this log."""
    from flaudit.model.arrayfiles import load_arrays  # Deferred: it needs torch.

    arrays = load_arrays(path)
    if log.run.pretrained is not None:
        from flaudit.model.huggingface.saving import under_logged_names

        arrays = under_logged_names(arrays, log.run, log.run.pretrained)
    return log.layout.pack(arrays).values
