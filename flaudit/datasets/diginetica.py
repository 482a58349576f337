"""Diginetica, from the CIKM Cup 2016: the prepared session files, or the raw table of views."""

import errno
import re
from pathlib import Path

import numpy as np

from flaudit.datasets.clicks import load_clicks
from flaudit.datasets.packed import unpack
from flaudit.datasets.sessions import Clicks
from flaudit.errors import InvalidInputError

NAME = "diginetica"
_RAW = "train-item-views.csv"
FILES = ("train_sessions.txt", "test_sessions.txt", _RAW)
_SESSION = re.compile(rb"[0-9]{1,18}(\s+[0-9]{1,18})*")


def load_diginetica(folder: Path) -> Clicks:
    """Load a folder's files, the prepared ones if both kinds are there."""
    prepared = [min(folder.glob(f"{part}_sessions.txt*"), default=None) for part in ("train", "test")]
    train, test = prepared
    if train and test:
        return _prepared(_sessions(train), _sessions(test))
    if not any(prepared) and (folder / _RAW).is_file():
        return load_clicks(folder / _RAW)
    wanted = f"Diginetica needs both train_sessions.txt and test_sessions.txt, gzipped or not, or else {_RAW}"
    raise FileNotFoundError(errno.ENOENT, wanted, str(folder))


def _sessions(path: Path) -> list[list[int]]:
    lines = [line.strip() for line in unpack(path).removeprefix(b"\xef\xbb\xbf").splitlines()]
    for number, line in enumerate(lines, 1):
        if line and not _SESSION.fullmatch(line):
            raise InvalidInputError(f"{path}, line {number}: a session must be item numbers with spaces between")
    if not any(lines):
        raise InvalidInputError(f"{path} holds no session")
    return [list(map(int, line.split())) for line in lines if line]


def _prepared(train: list[list[int]], test: list[list[int]]) -> Clicks:
    both = train + test
    ids, items = np.unique([item for session in both for item in session], return_inverse=True)
    sessions = np.repeat(np.arange(len(both)), list(map(len, both)))
    return Clicks(sessions, items, sessions, sessions >= len(train), tuple(map(str, ids.tolist())))
