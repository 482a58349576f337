"""The former names of `damaged`."""

from flaudit.roundlog.damaged import Candidate as Found
from flaudit.roundlog.damaged import DamagedLog as Remains
from flaudit.roundlog.damaged import open_damaged as remains_of

__all__ = ["Found", "Remains", "remains_of"]
