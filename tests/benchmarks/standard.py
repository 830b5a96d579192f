"""Times the standard workload, which is the `fashion-mnist` recipe.

    python -m tests.benchmarks.standard [--peer CHECKOUT] [--num-tasks 4 16] [--own-task]

Each side has a process of its own, with every core, and the sides take turns. The peer runs at the
fastest of `peer.SETTINGS`, which a short search finds for each `num_tasks`.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax

import lopt
from lopt.parallel.backend import available_cores, on_cpu
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from tests.benchmarks import peer
from tests.benchmarks.timing import machine, start_all, time_at_best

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


def ours(num_tasks, own_task=False):
    lopt.use_cpu_cores()
    overrides = [
        f"trainer.estimators.*.num_tasks={num_tasks}",
        'define.data={type = "tests.benchmarks.images:load", size = 8}',
        'trainer.estimators.images.unroll.tasks.data={ref = "data"}',
    ]
    if own_task:
        task = '{type = "tests.benchmarks.standard:OwnTask", data = {ref = "data"}}'
        overrides.append(f"trainer.estimators.images.unroll.tasks={task}")
    plan = build_plan(read_recipe("fashion-mnist", overrides))
    state = plan.trainer.init(plan.meta, jr.key(1))

    def step():
        nonlocal state
        state, metrics = plan.trainer.step(state)
        return metrics["loss"]

    return step


def products(size):
    square = jnp.ones((size, size))
    return lambda: square @ square


def _prepare(make, *arguments):
    global _step
    _step = make(*arguments)


def _take_turn(steps):
    jax.block_until_ready([_step() for _ in range(steps)])


def measure(makers, steps, rounds, search_rounds):
    """As `time_at_best`, for the functions that the makers return, each in a process of its own."""

    def start(maker):
        context = multiprocessing.get_context("spawn")
        pool = stack.enter_context(ProcessPoolExecutor(1, context, _prepare, maker))
        pool.submit(_take_turn, 3).result()  # The peer compiles in its second step too.
        return lambda: pool.submit(_take_turn, steps).result()

    with ExitStack() as stack:
        return time_at_best(start_all(start, makers), rounds, search_rounds, steps, pause=0.05)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", help="a checkout of google/learned_optimization")
    parser.add_argument("--num-tasks", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--own-task", action="store_true", help="also time a user-written task")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--search-rounds", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    for num_tasks in options.num_tasks:
        print(f"num_tasks {num_tasks}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            makers = {("products", ""): (products, 1024), ("lopt", ""): (ours, num_tasks)}
            if options.own_task:
                makers["lopt, own task", ""] = ours, num_tasks, True
            if options.peer:
                devices = available_cores() if on_cpu() else jax.device_count()
                arguments = (
                    "images",
                    options.peer,
                    peer.save_data("images", folder),
                    num_tasks,
                    devices,
                )
                for setting, choices in peer.SETTINGS.items():
                    if devices > 1 or "pmap" not in choices:
                        makers["peer", setting] = peer.Workload, *arguments, setting
            steps = max(2, 16 // num_tasks)
            best = measure(makers, steps, options.rounds, options.search_rounds)
        rate = 2 * 1024**3 / best.pop("products")[1]
        floor = matrix_flops(num_tasks) / rate
        if on_cpu():  # An accelerator waits for its kernels to be launched, not for products.
            print(f"  At {rate / 1e9:.0f} GFLOP/s, the limit is {1e3 * floor:.1f} ms.")
        for side, (setting, seconds) in best.items():
            line = f"  {side:15} {1e3 * seconds:6.1f} ms"
            line += f", {floor / seconds:4.0%} of the limit" if on_cpu() else ""
            if side == "peer":
                line += f", with {setting}"
            elif options.peer:
                line += f", {best['peer'][1] / seconds:.2f} times the peer's steps per second"
            print(line, flush=True)


if __name__ == "__main__":
    main()
