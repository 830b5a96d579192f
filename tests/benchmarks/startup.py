"""Times a recipe from the command to the end of its first outer step, or to its report.

    python -m tests.benchmarks.startup [--recipe NAME] [--before CHECKOUT] [--whole | --script]

`--before` names a checkout of another version of lopt, to take turns with. Each side starts cold,
with an empty cache, and then again with what that run cached. Each round has another seed. With
`--script`, it times a Python program that calls `lopt.run` for the quickstart's experiment.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.timing import machine

SCRIPT = """
import jax
import lopt

lopt.use_cpu_cores()
task = lopt.tasks.ImageMLP(lopt.datasets.load("digits"), [32], batch_size=64)
unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(100))
trainer = lopt.Trainer(lopt.NRES(unroll, num_tasks=16, window=20))
lopt.run(trainer, lopt.MLPOptimizer(width=16, key=jax.random.key(0)), steps=600)
"""


def time_command(checkout, options, seed, out, cache):
    variables = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    variables |= {"PYTHONPATH": str(checkout / "src"), "LOPT_CACHE_DIR": str(cache)}
    variables.pop("OPENBLAS_THREAD_TIMEOUT", None)
    command = [sys.executable, "-m", "lopt", "recipe", "run", options.recipe, "--out", out]
    command = [sys.executable, "-c", SCRIPT] if options.script else [*command, "--seed", str(seed)]
    start, mark = time.perf_counter(), "Saved in " if options.whole else "step "
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
        arrived = any(line.startswith(mark) for line in process.stdout)
        seconds = time.perf_counter() - start
        process.kill()
    if not arrived:
        sys.exit("A side stopped early; its error is above.")
    return seconds


def mean_loss(out):
    task = json.loads((out / "evaluation.json").read_text())["tasks"][0]
    return statistics.fmean(task["results"][0]["mean_loss"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipe", default="quickstart")
    parser.add_argument("--before", type=Path, help="a checkout of another version of lopt")
    parser.add_argument("--whole", action="store_true", help="time it cold, and to its report")
    parser.add_argument("--script", action="store_true", help="time a call of `lopt.run`")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    sides = {"now": Path(__file__).parents[2]} | (
        {"before": options.before} if options.before else {}
    )
    states, times = ["cold"] if options.whole else ["cold", "cached"], {}
    for seed in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            for state, (side, checkout) in itertools.product(states, sides.items()):
                out, cache = Path(folder, f"{side}-{state}"), Path(folder, side)
                seconds = time_command(checkout, options, seed, out, cache)
                times.setdefault((state, side), []).append(seconds)
                loss = f", to a mean loss of {mean_loss(out):.4f}" if options.whole else ""
                print(f"  {side}, {state}: {seconds:.1f} s{loss}", flush=True)
    for state in states:
        now, *before = (statistics.median(times[state, side]) for side in sides)
        print(f"{state}: {now:.1f} s" + "".join(f", {now / x:.2f} of {x:.1f} s" for x in before))


if __name__ == "__main__":
    main()
