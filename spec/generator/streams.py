"""Valid and invalid findings streams."""

import gzip
from pathlib import Path

from generator.containers import encode, sha256

DIGEST = sha256(b"")
LOG = {"path": "log.h5", "digest": f"sha256:{DIGEST}"}
HEADER = {"type": "header", "format": "flaudit-findings", "version": "1.0", "log": LOG}
ROUND = {"type": "round", "round": 40, "flagged": True, "score": 61.2}
CLIENT = {"type": "client", "client": "17", "flagged": True, "score": 88.0, "rounds": [40]}
MEASURES = {"cosine": 0.9, "euclidean": 0.2, "jensen_shannon": 0.05}
NUMBER = {"type": "sample", "path": "row.npy", "sha256": DIGEST, "task": "regression", "released": 62}


def step(command: str) -> dict:
    """Return a step without parameters."""
    return {"type": "step", "command": command, "params": {}}


CASE = [
    HEADER,
    step("similarity"),
    {"type": "sample", "path": "trap.pt", "sha256": DIGEST, "label": 2, "confidence": 0.99, "released": 62},
    {"type": "similarity", "round": 40, **MEASURES, "difference": MEASURES, "margin": 7.5},
    {"type": "push", "round": 40, "client": "17", "push": 9.1, "trigger_push": 8.4, "norm": 3.0},
    {"type": "caution", "text": "The updates could not be replayed.", "forbids_clearing": False},
    step("detect-rounds"),
    {"type": "update", "round": 40, "client": "17", "flagged": True, "score": 61.2},
    ROUND,
    {"type": "round", "round": 50, "since": 46, "flagged": False, "score": 0.3},
    {"type": "skipped", "reason": "non-finite-update", "detail": "It holds NaN.", "round": 7, "client": "3"},
    {"type": "verdict", "verdict": "backdoor", "reason": "One update planted the answer."},
    step("attribute"),
    CLIENT,
    step("repair"),
    {"type": "repair", "status": "unverified", "path": "fixed.safetensors", "sha256": DIGEST},
    step("forget"),
    {"type": "erasure", "status": "estimated", "clients": ["3"], "released": 62, "path": "a.pt", "sha256": DIGEST},
    step("screen"),
    {"type": "alert", "client": "8", "kind": "free-rider", "rounds": [6, 7, 9], "p_value": 0.001},
    step("evaluate"),
    {"type": "metric", "name": "attacker_f1", "value": 1.0},
    {"type": "learning", "round": 40, "loss": 5.2, "recall": 0.5, "mrr": 0.18},
]


def ended(*lines: dict | bytes) -> bytes:
    """Return the lines with a correct end record."""
    body = b"".join((line if isinstance(line, bytes) else encode(line)) + b"\n" for line in lines)
    return body + encode({"type": "end", "sha256": sha256(body)}) + b"\n"


def build(valid: Path, invalid: Path) -> None:
    """Write the streams."""
    whole = ended(*CASE)
    edited = {"type": "edited", "claimed_sha256": DIGEST, "found_sha256": sha256(b"other")}
    files = {
        valid / "case": whole,
        valid / "header-only": ended(HEADER),
        valid / "windows": b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"),
        valid / "newer-minor": ended(HEADER | {"version": "1.7"}, {"type": "x-note"}, ROUND | {"later": 1}),
        valid / "regression": ended(
            HEADER | {"version": "1.1"},
            step("similarity") | {"params": {"task": "regression", "expected": "120"}},
            NUMBER | {"answer": "310", "expected": "120", "fault": "too high"},
        ),
        valid / "accepted-edit": ended(*CASE, edited),
        valid / "rerun": ended(*CASE, step("detect-rounds"), {"type": "verdict", "verdict": "no-evidence"}),
        invalid / "FS-001_not-json": ended(HEADER, b"round 40 is flagged"),
        invalid / "FS-001_nan": ended(HEADER, ROUND | {"score": float("nan")}),
        invalid / "FS-001_no-type": ended(HEADER, {"round": 40}),
        invalid / "FS-002_no-header": ended(ROUND),
        invalid / "FS-002_newer-major": ended(HEADER | {"version": "2.0"}),
        invalid / "FS-003_empty": b"",
        invalid / "FS-003_no-end": whole[: whole.rindex(b"{")],
        invalid / "FS-003_cut-line": whole[: len(whole) // 2],
        invalid / "FS-004_edited": whole.replace(b'"17"', b'"18"'),
        invalid / "FS-005_numeric-client": ended(HEADER, CLIENT | {"client": 17}),
        invalid / "FS-005_no-answer": ended(HEADER, NUMBER),
        invalid / "FS-006_second-header": ended(HEADER, HEADER),
        invalid / "FS-006_early-end": ended(ended(HEADER).rstrip(), ROUND),
    }
    for path, raw in files.items():
        path.with_suffix(".jsonl").write_bytes(raw)
    long_line = ended(HEADER, {"type": "x-note", "text": " " * 2**24})
    (invalid / "FS-007_long-line.jsonl.gz").write_bytes(gzip.compress(long_line, mtime=0))
