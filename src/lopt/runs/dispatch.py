"""Gives jobs to an executor's workers, some of which may die, or be unable to do any of them.

A worker that fails at once would take every job from the queue. So a failure counts only if it was
on a worker that has done some job. Any other job is offered again, and the workers that have only
failed decline it.
"""

import collections
import os
import socket
import time
import uuid
from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import Executor, as_completed
from typing import Any

from lopt._internal.cache import compilation_cache
from lopt._internal.checks import UserError
from lopt.reports.table import printable

FAILED, BUSY = "failed", "busy"
_DECLINED = "declined"
_MOST_TRIES = 3

# Takes a job, and returns its status and any message.
_Work = Callable[[Any], tuple[str, str]]


def dispatch(
    work: _Work, jobs: Sequence[Any], executor: Executor | None
) -> Generator[tuple[Any, str, str], None, None]:
    """Yields each job with its last status and message. With no executor, it does them in turn."""
    if executor is None:
        busy = []
        for job in jobs:
            if (result := _attempt(work, job))[0] == BUSY:
                busy.append(job)
            else:
                yield job, *result
        # The process that had one of these may since have failed at it.
        yield from ((job, *_attempt(work, job)) for job in busy)
        return

    pending: dict[int, tuple[str, str]] = dict.fromkeys(range(len(jobs)), (FAILED, ""))
    fruitless_rounds = 0
    able, suspects, losses = set(), set(), collections.Counter[int]()
    while pending and fruitless_rounds < _MOST_TRIES:
        unable, count, futures = suspects - able, len(pending), {}
        try:
            # With few jobs left, there is a copy for each worker that will decline one.
            for index in [*pending] * (1 + len(unable) // count):
                # Dask takes calls with equal arguments to be one, and remembers the result.
                arguments = work, jobs[index], unable, 1 / count, uuid.uuid4().hex
                futures[executor.submit(_on_worker, *arguments)] = index
            for future in as_completed(futures):
                index = futures[future]
                try:
                    worker, status, message = future.result()
                except Exception as error:
                    worker, status, message = None, FAILED, f"Its worker was lost: {error!r}"
                    losses[index] += 1
                if status == _DECLINED or index not in pending:
                    continue
                if status == FAILED:
                    is_final = worker in able or losses[index] >= _MOST_TRIES
                    suspects.add(worker)
                elif is_final := status != BUSY:
                    able.add(worker)
                pending[index] = status, message
                if is_final:
                    yield jobs[index], *pending.pop(index)
        finally:
            for future in futures:
                future.cancel()
        fruitless_rounds = fruitless_rounds + 1 if len(pending) == count else 0
    yield from ((jobs[index], *result) for index, result in pending.items())


def _on_worker(
    work: _Work, job: Any, unable: Collection[Any], pause: float, _: str
) -> tuple[Any, str, str]:
    worker = socket.gethostname(), os.getpid()
    if worker in unable:
        time.sleep(pause)  # Meanwhile the others take their jobs.
        return worker, _DECLINED, ""
    return worker, *_attempt(work, job)


@compilation_cache()
def _attempt(work: _Work, job: Any) -> tuple[str, str]:
    """Only a signal gets through."""
    try:
        return work(job)
    except Exception as error:
        is_explained = isinstance(error, UserError | OSError)
        return FAILED, printable(str(error) if is_explained else f"{type(error).__name__}: {error}")
