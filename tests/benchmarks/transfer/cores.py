"""Workers that each keep to one core, so that their timings can be compared."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def pinned_pool():
    context, cores = multiprocessing.get_context("spawn"), os.sched_getaffinity(0)
    # OpenBLAS starts before a worker is pinned, and its threads would spin on the one core.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    free = context.Queue()
    for core in cores:
        free.put(core)
    return ProcessPoolExecutor(len(cores), context, _pin, (free,))


def _pin(free):
    os.sched_setaffinity(0, {free.get()})
