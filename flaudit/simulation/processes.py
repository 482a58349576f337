"""Worker processes that end with the process that started them."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from flaudit.support.outputs import stop_at_signal

Result = TypeVar("Result")


class _InTurn(Executor):
    """Maps in the calling thread, so that a signal handler never cleans up behind a writer that runs on."""

    def map(self, fn: Callable[..., Result], *iterables: Iterable[Any], **_: Any) -> Iterator[Result]:
        return map(fn, *iterables)


@contextmanager
def process_pool(jobs: int) -> Iterator[Executor]:
    """Yield a pool of up to so many processes, which start when there is work for them. One job needs none."""
    if jobs == 1:
        yield _InTurn()
        return
    # Spawned, because a fork of a process that has used torch's threads can hang.
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield pool
    except BrokenExecutor as error:
        raise ChildProcessError("a worker was killed, perhaps for memory; rerun with fewer --jobs") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop_at_signal)
    if hasattr(signal, "SIGHUP"):  # The parent decides whether that ends the work.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    threading.Thread(target=_leave_after_parent, daemon=True).start()


def _leave_after_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)  # The main thread must clean up, or it would write on meanwhile.
