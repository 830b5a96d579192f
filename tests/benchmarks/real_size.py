"""What large data costs, against its small or plain form.

python -m tests.benchmarks.real_size [large-file] [memmap]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax.random as jr
import numpy as np
import optax

import lopt
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from lopt.runs.compiled import CompiledTrainer
from lopt.runs.plan import RunPlan
from tests.benchmarks.timing import interleave, machine

TOKENS_RECIPE = """
steps = 200
evaluation = false
meta = { type = "LearnableAdam" }

[trainer]
outer_optimizer = { type = "optax.adam", learning_rate = 0.01 }
estimators = { type = "NRES", num_tasks = 4, window = 10, unroll = { ref = "unroll" } }

[define.unroll]
type = "InnerTraining"
schedule = { type = "ConstantSchedule", length = 100 }
tasks = { type = "GPT", width = 16, depth = 1, length = 32, data = { ref = "data" } }

[define.data]
type = "datasets.from_tokens"
tokens = "train.bin"
dtype = "uint16"
vocabulary_size = 256
"""


def run_cold(folder, *arguments):
    """The seconds until compiling, until the first step and in all; and the peak bytes."""
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        variables = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
        variables |= {"LOPT_CACHE_DIR": cache, "PYTHONUNBUFFERED": "1"}
        command = [sys.executable, "-m", "lopt", "recipe", *arguments, "--out", f"{cache}/out"]
        start, first = time.perf_counter(), {}
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                first.setdefault(line.partition(" ")[0], time.perf_counter() - start)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("The command failed; its error is above.")
        seconds = time.perf_counter() - start
        return first.get("Compiling"), first.get("step"), seconds, 1024 * usage.ru_maxrss


def large_file(folder):
    (recipe := folder / "tokens.toml").write_text(TOKENS_RECIPE)
    for size in 4 * 10**6, 40 * 10**9:
        with (folder / "train.bin").open("wb") as file:
            file.truncate(size)
        opened, stepped, seconds, peak = run_cold(folder, "run", recipe)
        print(
            f"{size / 1e9:g} GB of tokens: compiling at {opened:.1f} s, first step at "
            f"{stepped:.1f} s, 200 steps at {seconds:.1f} s, in {peak / 1e9:.2f} GB"
        )


def compile_steps(estimator, meta):
    """A function that takes ten steps as a run does, and the seconds that compiling took."""
    trainer = lopt.Trainer(estimator, optax.adam(1e-3))
    fields = vars(build_plan(read_recipe("quickstart"))) | {"trainer": trainer, "meta": meta}
    start = time.perf_counter()
    compiled = CompiledTrainer(RunPlan(**fields))
    seconds = time.perf_counter() - start
    compiled.start(meta)
    return lambda: compiled.advance(10), seconds


def on_task(task, num_tasks=16):
    unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(100))
    return lopt.NRES(unroll, num_tasks=num_tasks, window=20)


def memmap(folder):
    for rows, inputs in (60_000, 64), (600_000, 784):
        images = np.random.default_rng(0).random((rows, inputs), np.float32)
        np.save(file := folder / f"{inputs}.npy", images)
        labels = np.arange(rows) % 10
        sides = {
            "device": lopt.datasets.from_arrays(images, labels),
            "memmap": lopt.datasets.from_source(file, target=labels),
        }
        meta = lopt.MLPOptimizer(width=16, key=jr.key(0))
        tasks = {name: lopt.tasks.ImageMLP(x, (32,), batch_size=64) for name, x in sides.items()}
        seconds = interleave(
            {k: compile_steps(on_task(x), meta)[0] for k, x in tasks.items()}, 5, 1
        )
        print(
            f"{images.nbytes / 1e6:.0f} MB of rows of {inputs}: {100 * seconds['device']:.1f} ms "
            f"a step from the device, {100 * seconds['memmap']:.1f} ms from a memmap, which keeps "
            f"{seconds['device'] / seconds['memmap']:.0%} of the speed"
        )


def main():
    parts = {"large-file": large_file, "memmap": memmap}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    lopt.use_cpu_cores()
    print(machine())
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
