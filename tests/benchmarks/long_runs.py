"""What a long run depends on.

python -m tests.benchmarks.long_runs soak      # 50 kills must change no byte of the result
python -m tests.benchmarks.long_runs memory    # resident memory over 20,000 outer steps
python -m tests.benchmarks.long_runs exchange  # what the devices send each other in a step
"""

import argparse
import sys
import tempfile
from pathlib import Path

import jax

import lopt
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from lopt.runs.compiled import CompiledTrainer
from tests.runs.exchanges import exchanged_bytes
from tests.runs.processes import TOY, Run, last_step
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


def main():
    checks = {"soak": run_soak, "memory": run_memory, "exchange": run_exchange}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=checks)
    parser.add_argument("--recipe", help="one to use in place of the check's own")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checks[options.check](Path(folder), options.recipe)


if __name__ == "__main__":
    main()
