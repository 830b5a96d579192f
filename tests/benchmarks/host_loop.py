"""What a run's logging, progress and checkpoints cost, over bare steps of the same compiled.

python -m tests.benchmarks.host_loop [RECIPE]

Each turn of the run ends with a checkpoint, which is more often than a real run takes them.
"""

import argparse
import contextlib
import dataclasses
import io
import tempfile
import time
from collections import Counter
from pathlib import Path

import jax

import lopt
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from lopt.runs.compiled import CompiledTrainer
from lopt.runs.folder import RunFolder
from lopt.runs.loop import RunRecorder, StopRequest, train
from lopt.runs.progress import ProgressDisplay
from lopt.runs.resuming import ResumePoint
from tests.benchmarks.timing import interleave, machine


class Terminal(io.StringIO):
    def isatty(self):
        return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe", nargs="?", default="fashion-mnist")
    parser.add_argument("--steps", type=int, default=48, help="in each turn")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    lopt.use_cpu_cores()
    plan = build_plan(read_recipe(options.recipe))
    compiled = CompiledTrainer(plan)

    def bare():
        for step in range(options.steps):
            compiled._arrays, metrics = compiled._step(compiled._trainer_arrays, compiled._arrays)
            if step % 24 == 23:  # A longer queue would deadlock.
                jax.block_until_ready(metrics)
        return compiled._arrays

    def advance(count, advance=compiled.advance):
        start = time.perf_counter()
        rows = advance(count)
        spent["stepping"] += time.perf_counter() - start
        return rows

    compiled.advance, spent = advance, Counter()

    def run():
        start = time.perf_counter()
        turn = dataclasses.replace(plan, steps=compiled.step + options.steps)
        train(turn, compiled, recorder, stop, display.show)
        spent["all"] += time.perf_counter() - start

    with contextlib.ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = stack.enter_context(RunFolder(path, resume=False))
        ResumePoint(plan, folder, None).apply(compiled, print)
        stack.enter_context(contextlib.redirect_stdout(Terminal()))
        stop = stack.enter_context(StopRequest())
        recorder, display = RunRecorder(plan, folder, True, print), ProgressDisplay(10**6)
        stack.enter_context(recorder.recording(0))
        stack.enter_context(display.showing(0))
        seconds = interleave({"bare": bare, "run": run}, options.rounds, warm_up=1)
    print(machine())
    for name, total in seconds.items():
        print(f"{name:5}{1e3 * total / options.steps:7.2f} ms a step")
    print(f"The host loop costs {seconds['run'] / seconds['bare'] - 1:+.1%}.")
    print(f"The run spends {1 - spent['stepping'] / spent['all']:.1%} of its time between steps.")


if __name__ == "__main__":
    main()
