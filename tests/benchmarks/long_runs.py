"""What a long run depends on.

python -m tests.benchmarks.long_runs soak      # 50 kills must change no byte of the result
python -m tests.benchmarks.long_runs memory    # resident memory over 20,000 outer steps
python -m tests.benchmarks.long_runs exchange  # what the devices send each other in a step
python -m tests.benchmarks.long_runs hosts     # 50 runs of two processes must all end well
python -m tests.benchmarks.long_runs points    # memory over a sweep of 200 programs
python -m tests.benchmarks.long_runs workers   # a sweep on two workers, and on one with one core
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import psutil

import lopt
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from lopt.runs.compiled import CompiledTrainer
from tests.runs.exchanges import exchanged_bytes
from tests.runs.processes import TOY, Run, host_flags, last_step
from tests.runs.soaking import soak


def run_soak(folder, recipe):
    differing, steps, landed = soak(recipe or TOY / "toy.toml", folder, kills=50)
    print(f"50 kills in {steps:,} steps:", ", ".join(f"{n} {at}" for at, n in landed.items()))
    if differing:
        sys.exit(f"These differ from an unbroken run's: {differing}")
    print("Checkpoint, weights and metrics are bit-identical to an unbroken run's.")


def run_memory(folder, recipe):
    small = ["trainer.estimators.*.num_tasks=2", "trainer.estimators.*.window=5"]
    flags = [x for setting in ([] if recipe else small) for x in ("--set", setting)]
    with Run(
        recipe or "quickstart", "--out", folder, "--devices", 2, "--steps", 10**6, *flags
    ) as run:
        for step in range(2000, 20_001, 2000):
            run.wait_until(lambda: last_step(folder) >= step, pause=0.1)  # noqa: B023
            print(f"step {last_step(folder):6}: {run.usage().memory_info().rss / 1e6:.1f} MB")


def run_exchange(folder, recipe):
    lopt.use_cpu_cores(2)
    for num_tasks in [4, 40]:
        setting = f"trainer.estimators.*.num_tasks={num_tasks}"
        plan = build_plan(read_recipe(recipe or "fashion-mnist", [setting]))
        count = sum(x.size for x in jax.tree.leaves(plan.meta) if isinstance(x, jax.Array))
        sizes = exchanged_bytes(CompiledTrainer(plan))
        print(f"num_tasks {num_tasks}: all-reduces of {sizes} bytes, for {count} meta-parameters")


def run_hosts(folder, recipe):
    for index in range(50):
        arguments = recipe or TOY / "toy.toml", "--steps", 2, "--out", folder / str(index)
        for run in [Run(*arguments, *flags, report=True) for flags in host_flags(2)]:
            run.wait()
        assert (folder / str(index) / "report.html").exists()
        print(f"{index + 1} of {index + 1} ended with status 0 and a report.", flush=True)


class ShowMemory(lopt.AbstractCallback):
    def log(self, step, metrics):
        maps = len(Path("/proc/self/maps").read_text().splitlines())
        print(f"{psutil.Process().memory_info().rss / 1e6:.0f} MB, {maps} maps", flush=True)


def run_points(folder, recipe):
    """Each point has a trainer and a validation of its own to compile."""
    overrides = {"callbacks": [{"type": f"{__spec__.name}:ShowMemory"}], "steps": 1}
    grid, recipe = {"define.tasks.dim": range(2, 202)}, recipe or TOY / "validated.toml"
    lopt.sweep_recipe(recipe, grid, folder=folder, overrides=overrides, progress=False)


def run_workers(folder, recipe):
    """Each side starts with an empty compilation cache."""
    command = [sys.executable, "-m", "lopt", "recipe", "sweep", recipe or "quickstart"]
    command += ["--steps=100", "--set=evaluation=false", "--seeds=4"]
    command += ["--grid=trainer.estimators.*.sigma=0.01,0.02,0.03,0.05"]
    cores, seconds = sorted(os.sched_getaffinity(0)), {}
    for count in 1, 2:
        os.sched_setaffinity(0, cores[:count])
        flags, began = [f"--workers={count}", f"--out={folder / str(count)}"], time.perf_counter()
        cache = {"LOPT_CACHE_DIR": str(folder / f"cache-{count}")}
        subprocess.run([*command, *flags], check=True, env=os.environ | cache, capture_output=True)
        seconds[count] = time.perf_counter() - began
    print(f"16 runs take {seconds[1]:.0f} s and {seconds[2]:.0f} s: {seconds[1] / seconds[2]:.2f}.")


def main():
    checks = {"soak": run_soak, "memory": run_memory, "exchange": run_exchange}
    checks |= {"hosts": run_hosts, "points": run_points, "workers": run_workers}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=checks)
    parser.add_argument("--recipe", help="one to use in place of the check's own")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checks[options.check](Path(folder), options.recipe)


if __name__ == "__main__":
    main()
