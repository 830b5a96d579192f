"""Gives jobs to an executor's workers, some of which may die, or be unable to do any job.

A broken worker fails at once, so it would take every job from the queue and fail them all. A
failure is therefore final only if it happened on a worker that has completed some job. Any other
failed job is offered again, and the workers that have only ever failed decline it.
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
_MAX_TRIES = 3

# Takes a job, and returns its status and any message.
_Work = Callable[[Any], tuple[str, str]]


def dispatch(
    work: _Work, jobs: Sequence[Any], executor: Executor | None
) -> Generator[tuple[Any, str, str], None, None]:
    """Yields each job with its final status and message, as the jobs end.

    With no executor, this process does the jobs in turn. A job whose status is `BUSY` is held by
    another process, and is tried again later.
    """
    if executor is None:
        busy = []
        for job in jobs:
            status, message = _attempt(work, job)
            if status == BUSY:
                busy.append(job)
            else:
                yield job, status, message
        # The process that held one of these may since have failed at it.
        for job in busy:
            status, message = _attempt(work, job)
            yield job, status, message
        return

    # The latest status and message of each job that has no final one yet, by the job's index.
    pending: dict[int, tuple[str, str]] = dict.fromkeys(range(len(jobs)), (FAILED, ""))
    rounds_without_progress = 0
    successful_workers, failed_workers = set(), set()
    num_lost_workers = collections.Counter[int]()  # By the job's index.
    while pending and rounds_without_progress < _MAX_TRIES:
        broken_workers = failed_workers - successful_workers
        num_pending = len(pending)
        futures = {}
        try:
            # With few jobs left, submit a copy for each worker that will decline one.
            num_copies = 1 + len(broken_workers) // num_pending
            for index in list(pending) * num_copies:
                # Dask treats calls with equal arguments as one, and caches the result.
                call_id = uuid.uuid4().hex
                pause = 1 / num_pending
                future = executor.submit(
                    _on_worker, work, jobs[index], broken_workers, pause, call_id
                )
                futures[future] = index
            for future in as_completed(futures):
                index = futures[future]
                try:
                    worker, status, message = future.result()
                except Exception as error:
                    worker, status, message = None, FAILED, f"Its worker was lost: {error!r}"
                    num_lost_workers[index] += 1
                if status == _DECLINED or index not in pending:
                    continue
                if status == FAILED:
                    is_final = worker in successful_workers or num_lost_workers[index] >= _MAX_TRIES
                    failed_workers.add(worker)
                elif status == BUSY:
                    is_final = False
                else:
                    is_final = True
                    successful_workers.add(worker)
                if is_final:
                    del pending[index]
                    yield jobs[index], status, message
                else:
                    pending[index] = status, message
        finally:
            for future in futures:
                future.cancel()
        rounds_without_progress = rounds_without_progress + 1 if len(pending) == num_pending else 0
    for index, (status, message) in pending.items():
        yield jobs[index], status, message


def _on_worker(
    work: _Work, job: Any, broken_workers: Collection[Any], pause: float, _call_id: str
) -> tuple[Any, str, str]:
    """Runs on a worker, and returns the worker's identity with the job's status and message."""
    worker = socket.gethostname(), os.getpid()
    if worker in broken_workers:
        time.sleep(pause)  # Meanwhile the others take their jobs.
        return worker, _DECLINED, ""
    status, message = _attempt(work, job)
    return worker, status, message


@compilation_cache()
def _attempt(work: _Work, job: Any) -> tuple[str, str]:
    """Does a job, and turns any error into the status `FAILED`. An interruption is still raised."""
    try:
        return work(job)
    except Exception as error:
        is_explained = isinstance(error, UserError | OSError)
        return FAILED, printable(str(error) if is_explained else f"{type(error).__name__}: {error}")
