"""Results on disk, so that a rerun resumes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flaudit.support.outputs import write_whole


def kept(path: Path, job: Callable[[], Any]) -> Any:
    """Return what a job measures, as it reads back from JSON. The job runs only if the file is missing."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(job()).encode())
    return json.loads(path.read_text())
