"""Timings that can be compared: the sides take turns, so that a busy moment costs them alike."""

import platform
import statistics
import time
from pathlib import Path

import jax

from lopt.backend import available_cores


def interleave(sides, rounds=15, warm_up=2):
    """The median seconds that each of a dictionary's functions takes, result included."""
    seconds = {name: [] for name in sides}
    for _ in range(warm_up + rounds):
        for name, run in sides.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


def machine():
    """One line that says where a figure was measured."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor = next(names, platform.machine())
    software = f"JAX {jax.__version__} on {jax.default_backend()}"
    return f"{available_cores()} cores of {processor}, {software}"
