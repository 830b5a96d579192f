"""Times the standard workload, which is the `fashion-mnist` recipe.

    python -m tests.benchmarks.standard [--peer CHECKOUT] [--num-tasks 4 16] [--own-task]

Each side has a process of its own, set up as its users would, and the sides take turns.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import lopt
from lopt.recipes.jobs import build_job
from lopt.recipes.reading import read_recipe
from tests.benchmarks import peer
from tests.benchmarks.timing import interleave, machine

STEPS_PER_TURN = 8
_step = None


class OwnTask(lopt.AbstractTask):
    """The image half as a user would write it, to show that the speed is not a special case."""

    data: lopt.datasets.Dataset

    def init(self, key):
        return eqx.nn.MLP(64, 10, 32, 1, key=key)

    def batch(self, key, split):
        return self.data.sample(key, 128, split)

    def loss(self, model, batch, key):
        x, y = batch
        logits = jax.vmap(model)(x.reshape(len(x), -1))
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def matrix_flops(num_tasks):
    """The operations in the matrix products of one outer step, time features folded away."""
    parameters = 10 + (64 + 1) * 32 + (32 + 1) * 10
    optimizer = parameters * (8 * 32 + 32 * 32 + 32 * 2)
    task = 128 * (2 * 64 * 32 + 3 * 32 * 10)
    return 2 * (optimizer + task) * 2 * num_tasks * 50


def save_images(folder):
    """Writes the training images where the peer's process can read them without lopt."""
    x, y = lopt.datasets.load("fashion-mnist", size=8).split("train")
    np.savez(file := Path(folder) / "images.npz", x=np.moveaxis(np.asarray(x), 1, -1), y=y)
    return file


def ours(num_tasks, own_task=False):
    lopt.use_cpu_cores()
    overrides = [f"trainer.estimators.*.num_tasks={num_tasks}"]
    if own_task:
        task = '{type = "tests.benchmarks.standard:OwnTask", data = {ref = "data"}}'
        overrides.append('define.data={type = "datasets.load", name = "fashion-mnist", size = 8}')
        overrides.append(f"trainer.estimators.images.unroll.tasks={task}")
    job = build_job(read_recipe("fashion-mnist", overrides))
    state = job.trainer.init(job.meta, jr.key(1))

    def step():
        nonlocal state
        state, metrics = job.trainer.step(state)
        return metrics["loss"]

    return step


def products(size):
    square = jnp.ones((size, size))
    return lambda: square @ square


def _prepare(make, *arguments):
    global _step
    _step = make(*arguments)


def _take_turn():
    jax.block_until_ready([_step() for _ in range(STEPS_PER_TURN)])


def measure(makers, rounds):
    """The median seconds for one call of the function that each maker returns."""
    with ExitStack() as stack:
        sides = {}
        for name, maker in makers.items():
            context = multiprocessing.get_context("spawn")
            pool = stack.enter_context(ProcessPoolExecutor(1, context, _prepare, maker))
            sides[name] = lambda pool=pool: pool.submit(_take_turn).result()
            # The peer's loader refills in the background, which must not be in another's turn.
            sides[f"pause after {name}"] = lambda: time.sleep(0.05)
        seconds = interleave(sides, rounds)
    return {name: seconds[name] / STEPS_PER_TURN for name in makers}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", help="a checkout of google/learned_optimization")
    parser.add_argument("--num-tasks", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--own-task", action="store_true", help="also time a user-written task")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print(machine())
    for num_tasks in options.num_tasks:
        with tempfile.TemporaryDirectory() as folder:
            makers = {"products": (products, 1024), "lopt": (ours, num_tasks)}
            if options.own_task:
                makers["lopt, own task"] = ours, num_tasks, True
            if options.peer:
                arguments = options.peer, save_images(folder), num_tasks
                makers["peer"] = peer.standard_workload, *arguments
            seconds = measure(makers, options.rounds)
        rate = 2 * 1024**3 / seconds.pop("products")
        floor = matrix_flops(num_tasks) / rate
        print(f"num_tasks {num_tasks}: at {rate / 1e9:.0f} GFLOP/s it takes {1e3 * floor:.1f} ms")
        for name, time_taken in seconds.items():
            line = f"  {name:15} {1e3 * time_taken:6.1f} ms, {floor / time_taken:4.0%} of the limit"
            if "peer" in seconds and name != "peer":
                line += f", {seconds['peer'] / time_taken:.2f} times the peer's steps per second"
            print(line, flush=True)


if __name__ == "__main__":
    main()
