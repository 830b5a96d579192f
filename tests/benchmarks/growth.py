"""How the time to step, the memory and the time to compile grow with each size.

python -m tests.benchmarks.growth

The base is the image half of the standard workload, on random images. Memory is the compiled
step's own account of its arguments, results and temporaries on one device, less the data.
"""

import time

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
import optax

import lopt
from tests.benchmarks.timing import interleave, machine

# Each case, with the one that it is compared with.
CASES = {
    "base": ({}, "base"),
    "10 x num_tasks": ({"num_tasks": 40}, "base"),
    "10 x window": ({"window": 500}, "base"),
    "10 x parameters": ({"hidden": (320,)}, "base"),
    "10 x data": ({"rows": 600_000}, "base"),
    "20 leaves": ({"hidden": (8,) * 9}, "20 leaves"),
    "200 leaves": ({"hidden": (8,) * 99}, "20 leaves"),
}


class Case:
    def __init__(self, num_tasks=4, window=50, hidden=(32,), rows=60_000):
        images = np.random.default_rng(0).random((rows, 64), np.float32)
        data = lopt.datasets.from_arrays(images, np.arange(rows) % 10)
        task = lopt.tasks.ImageMLP(data, hidden)
        unroll = lopt.InnerTraining(task, lopt.LogUniformSchedule(100, 300))
        estimator = lopt.PES(unroll, num_tasks=num_tasks, window=window)
        self.trainer = lopt.Trainer(estimator, optax.adam(1e-3))
        self.state = self.trainer.init(lopt.MLPOptimizer(key=jr.key(0)), jr.key(1))
        jax.block_until_ready(self.state)
        jax.clear_caches()
        start = time.perf_counter()
        self.step = eqx.filter_jit(lopt.Trainer.step).lower(self.trainer, self.state).compile()
        self.compile_seconds = time.perf_counter() - start
        use = self.step.compiled.memory_analysis()
        held = use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes
        self.bytes = held - data.x.nbytes - data.y.nbytes

    def __call__(self):
        self.state, metrics = self.step(self.trainer, self.state)
        return metrics


def main():
    lopt.use_cpu_cores()
    print(machine())
    Case(rows=100)  # So that the first case does not pay for starting the compiler.
    cases = {name: Case(**settings) for name, (settings, _) in CASES.items()}
    seconds = interleave(cases)
    for name, (_, other) in CASES.items():
        case, base = cases[name], cases[other]
        print(
            f"{name:16}{1e3 * seconds[name]:6.1f} ms ({seconds[name] / seconds[other]:5.2f} x)"
            f"  memory {case.bytes / 1e6:6.2f} MB ({case.bytes / base.bytes:5.2f} x)  compile "
            f"{case.compile_seconds:5.1f} s ({case.compile_seconds / base.compile_seconds:4.2f} x)"
        )


if __name__ == "__main__":
    main()
