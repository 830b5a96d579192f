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
import jax.random as jr
import numpy as np

import lopt
from lopt.parallel import rewriting
from tests.benchmarks import kfac_networks
from tests.benchmarks.apply import draw
from tests.benchmarks.real_size import compile_steps, on_task
from tests.benchmarks.time_to_result import make_run
from tests.benchmarks.timing import interleave, machine
from tests.benchmarks.update_cost import make_turn


def meta_training(task, num_tasks=16, meta=None):
    meta = meta or lopt.MLPOptimizer(width=16, key=jr.key(0))
    return compile_steps(on_task(task, num_tasks), meta)[0]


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


def convnet():
    task = lopt.tasks.ConvNet(lopt.datasets.load("digits"), (8, 16), 16)
    return meta_training(task, 2, lopt.LearnableAdam())


def kfac():
    network = kfac_networks.NETWORKS["mlp"]
    batch = draw([(256, 784)], 0, 1.0)[0], np.arange(256) % 10
    arguments = "mlp", kfac_networks.init(network), [batch], [jr.key(0)], "fisher_gradients"
    with mock.patch.object(kfac_networks, "place", lambda tree, *axes: tree):
        *carry, _, _, step = kfac_networks.with_lopt(*arguments)

    def turn():
        for _ in range(40):
            carry[:] = step(*carry, batch, jr.key(0), None)[:2]
        return carry

    return turn


def pretrained():
    optimizer = lopt.to_optax(lopt.pretrained(), 1000)
    return make_turn(optimizer, [(512, 256)] * 12)[0]


def without(prefix):
    """Stops `adapt_to_cpu` from replacing the primitives whose names start so."""
    find = rewriting._replacement

    def find_others(equation, shapes):
        return None if equation.primitive.name.startswith(prefix) else find(equation, shapes)

    return mock.patch.object(rewriting, "_replacement", find_others)


def patch(name, value):
    return mock.patch(f"lopt.{name}", value)


TRICKS = {
    "threefry": (without("random_"), [quickstart, standard]),
    "convolutions": (without("conv_"), [convnet]),
    "read-ahead": (patch("parallel.host_reads._can_be_batched", lambda _: False), [memmap]),
    "blocks": (
        patch("parallel.backend.problems_at_once", lambda count, *_: count),
        [quickstart, standard],
    ),
    "tiles": (patch("parallel.backend.tile_size", lambda *_: 2**26), [standard]),
    "strips": (patch("curvature.blocks._strip_bounds", lambda size: [(0, size)]), [kfac]),
    "stacks": (patch("optimizers.auto_soap.layout.LARGEST_STACK", 2**25), [pretrained]),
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
            (off, off_start), (on, on_start) = (
                prepare(workload, change),
                prepare(workload, nullcontext()),
            )
            seconds = interleave({"on": on, "off": off}, 7, 1)
            print(
                f"{name} on {workload.__name__}: {seconds['off'] / seconds['on']:.2f} to run, "
                f"{off_start / on_start:.2f} to start",
                flush=True,
            )


if __name__ == "__main__":
    main()
