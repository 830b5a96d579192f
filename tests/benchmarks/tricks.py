"""What each of the rewrites for CPUs gains, by turning it off.

    python -m tests.benchmarks.tricks [TRICK ...]

Each is tried on the workloads that use it. The figures are the times without it, over those with
it.
"""

import argparse
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

import lopt
from lopt.parallel import rewriting
from tests.benchmarks import kfac_networks
from tests.benchmarks.apply import draw, our_side
from tests.benchmarks.kfac_networks import NETWORKS
from tests.benchmarks.kfac_tasks import TEST
from tests.benchmarks.real_size import compile_steps
from tests.benchmarks.time_to_result import make_run
from tests.benchmarks.timing import interleave, machine
from tests.benchmarks.update_cost import make_turn


def meta_training(task, num_tasks=16, meta=None, window=20):
    unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(100))
    estimator = lopt.NRES(unroll, num_tasks=num_tasks, window=window)
    return compile_steps(estimator, meta or lopt.MLPOptimizer(width=16, key=jr.key(0)))[0]


def quickstart(data=None):
    data = data or lopt.datasets.load("digits")
    return meta_training(lopt.tasks.ImageMLP(data, (32,), batch_size=64))


def memmap():
    x, y = map(np.asarray, lopt.datasets.load("digits").split("train"))
    with tempfile.TemporaryDirectory() as folder:
        np.save(file := Path(folder) / "x.npy", x)
        return quickstart(lopt.datasets.from_source(file, target=y))


def standard():
    trainer, meta = make_run("images", {}, 0)
    return compile_steps(trainer.estimators, meta)[0]


def resnet():
    return meta_training(TEST["ResNet"]()[0], 2, lopt.LearnableAdam(), window=2)


def kfac_schedule():
    task = lopt.tasks.ImageMLP(lopt.datasets.load("digits"), (32,), batch_size=64)
    return meta_training(task, meta=lopt.KFAC(lopt.kfac.LearnableSchedule(0.03, 100), 0.9, 0.03))


def large_update():
    shapes = [(1000, 1000)] * 2
    return our_side(lopt.MLPOptimizer(key=jr.key(0)), shapes, draw(shapes, 1, 1e-3))


def kfac_autoencoder():
    """The first five steps, each of which estimates the curvature."""
    network, batch = NETWORKS["autoencoder"], (np.abs(draw([(1000, 784)], 0, 0.3)[0]), None)
    arguments = kfac_networks.init(network), [batch], [jr.key(0)], "fisher_gradients"
    with mock.patch.object(kfac_networks, "place", lambda tree, *axes: tree):
        *first, _, _, step = kfac_networks.with_lopt("autoencoder", *arguments)

    def turn():
        carry = jax.tree.map(jnp.copy, first)
        for _ in range(5):
            carry = step(*carry, batch, jr.key(0), None)[:2]
        return carry

    return turn


def pretrained():
    optimizer = lopt.to_optax(lopt.pretrained(), 1000)
    return make_turn(optimizer, [(512, 256)] * 12)[0]


def without(prefix):
    """Stops `adapt_to_cpu` from replacing the primitives whose names start so."""
    find = rewriting._replacement

    def find_others(equation):
        return None if equation.primitive.name.startswith(prefix) else find(equation)

    return mock.patch.object(rewriting, "_replacement", find_others)


def patch(name, value):
    return mock.patch(f"lopt.{name}", value)


TRICKS = {
    "threefry": (without("random_"), [quickstart, standard]),
    "convolutions": (without("conv_"), [resnet]),
    "read-ahead": (patch("parallel.read_ahead._can_be_batched", lambda _: False), [memmap]),
    "blocks": (
        patch("parallel.backend.problems_at_once", lambda count, *_: count),
        [kfac_schedule],
    ),
    "tiles": (patch("parallel.backend.tile_size", lambda *_: 2**26), [large_update]),
    "strips": (
        patch("kfac.curvature.blocks._strip_bounds", lambda size: [(0, size)]),
        [kfac_autoencoder],
    ),
    "stacks": (patch("_pretrained.constants.LARGEST_STACK", 2**25), [pretrained]),
}


def prepare(workload, change):
    """A function that takes a turn of the workload, and the seconds until it has taken one."""
    jax.clear_caches()
    start = time.perf_counter()
    with change:
        jax.block_until_ready((turn := workload())())
    return turn, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tricks", nargs="*", default=list(TRICKS))
    lopt.use_cpu_cores()
    print(machine())
    for name in parser.parse_args().tricks:
        change, workloads = TRICKS[name]
        for workload in workloads:
            (on, on_start), (off, off_start) = (
                prepare(workload, nullcontext()),
                prepare(workload, change),
            )
            seconds = interleave({"on": on, "off": off}, 7, 1)
            print(
                f"{name} on {workload.__name__}: {seconds['off'] / seconds['on']:.2f} to run, "
                f"{off_start / on_start:.2f} to start",
                flush=True,
            )


if __name__ == "__main__":
    main()
