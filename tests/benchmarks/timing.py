"""Timings that can be compared: the sides take turns, so that a busy moment costs them alike."""

import platform
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from lopt.parallel.backend import available_cores


def interleave(sides, rounds=15, warm_up=2, pause=0.0):
    """The median seconds that each of a dictionary's functions takes, result included.

    `pause` follows each turn, for sides whose threads go on spinning after it.
    """
    seconds = {name: [] for name in sides}
    for _ in range(warm_up + rounds):
        for name, run in sides.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - start)
            time.sleep(pause)
    return {name: statistics.median(times[warm_up:]) for name, times in seconds.items()}


def time_at_best(turns, rounds, search_rounds, steps_per_turn=1, pause=0.0):
    """Each side's fastest setting, and its seconds for a step, as `{side: (setting, seconds)}`.

    `turns` maps `(side, setting)` to a function that is already warm. A side's settings take turns
    in a short search, which is printed. The winners are then timed afresh, since the least of
    several noisy times flatters whichever side has the most settings.
    """
    winners = {}
    for side in dict.fromkeys(side for side, _ in turns):
        tried = {key: turn for key, turn in turns.items() if key[0] == side}
        winner = next(iter(tried))
        if len(tried) > 1:
            seconds = interleave(tried, search_rounds, 0, pause)
            winner = min(seconds, key=seconds.get)
            for (_, setting), taken in seconds.items():
                print(f"  tried {1e3 * taken / steps_per_turn:8.1f} ms  {side}: {setting}")
        winners[winner] = turns[winner]
    seconds = interleave(winners, rounds, 0, pause)
    return {side: (setting, taken / steps_per_turn) for (side, setting), taken in seconds.items()}


def start_all(start, arguments):
    """Maps `start` over a dictionary's values, one call for each core at a time.

    It is for starting the sides' processes, whose importing and tracing keep only one core busy.
    """
    with ThreadPoolExecutor(available_cores()) as pool:
        return dict(zip(arguments, pool.map(start, arguments.values()), strict=True))


def machine():
    """One line that says where a figure was measured."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor = next(names, platform.machine())
    software = f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"
    return f"{available_cores()} cores of {processor}, {software}"
