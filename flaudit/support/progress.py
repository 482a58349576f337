"""Progress of long work. The library is silent unless its caller asks for bars."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

Item = TypeVar("Item")
Reporter = Callable[[Iterable[Any], str, int], Iterable[Any]]

reporter: ContextVar[Reporter | None] = ContextVar("reporter", default=None)
"""Set this to a function of (items, description, total) that yields the items and shows progress."""


def tracked(items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    """Return `items` through the current reporter."""
    report = reporter.get()
    return items if report is None else report(items, description, total)
