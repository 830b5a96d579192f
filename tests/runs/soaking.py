"""Kills a run again and again, and compares its end with that of an unbroken one."""

import random
import signal
import time
from collections import Counter

from tests.runs.processes import Run, last_step, results

_ENDLESS = 10**9


def soak(recipe, folder, kills, seed=0):
    """Returns the names of the results that differ, the steps, and where the kills landed."""
    rng, killed, landed = random.Random(seed), folder / "killed", Counter()
    arguments = [recipe, "--set", "checkpoints.every=7", "--set", "checkpoints.keep=2"]
    start_up = 1.0
    for index in range(kills):
        began, step = time.monotonic(), last_step(killed)
        with Run(*arguments, "--out", killed, "--resume", "--steps", _ENDLESS) as run:
            if index % 4 == 0:
                time.sleep(rng.uniform(0, start_up))
            else:
                run.wait_until(lambda: last_step(killed) > step)  # noqa: B023
                start_up = time.monotonic() - began
                time.sleep(rng.uniform(0, 0.1))
                if index % 2:
                    run.wait_until(lambda: _is_saving(killed), pause=0.0002)
            run.process.kill()
            assert "Warning: There is no run" in (output := run.wait(-signal.SIGKILL)) or (
                "Warning" not in output
            ), output
        if last_step(killed) == step:
            landed["before the first new step"] += 1
        else:
            landed["during a save" if _is_saving(killed) else "between saves"] += 1

    steps = last_step(killed) + 20
    Run(*arguments, "--out", killed, "--resume", "--steps", steps).wait()
    Run(*arguments, "--out", folder / "unbroken", "--steps", steps).wait()
    ours, theirs = results(killed), results(folder / "unbroken")
    differing = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    return differing + [file.name for file in _half_written(killed)], steps, landed


def _half_written(folder):
    files = [*folder.glob(".*"), *folder.glob("checkpoints/.*")]
    return [file for file in files if file.suffix in (".partial", ".next")]


def _is_saving(folder):
    return bool(_half_written(folder))
