"""Runs a checkout of google/learned_optimization, for the benchmarks to be measured against.

It needs flax, dm-haiku, gin-config and chex. TensorFlow, which it uses only for files, is stubbed.
"""

import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np


def import_peer(path):
    """Makes `import learned_optimization` find the checkout at `path`."""
    if not (Path(path) / "learned_optimization").is_dir():
        raise SystemExit(f"{path} is not a checkout of google/learned_optimization.")
    import flax.training.checkpoints  # noqa: F401  Before the stub, which it would try to use.

    for name in ["tensorflow", "tensorflow.compat", "tensorflow.compat.v2", "tensorflow_datasets"]:
        sys.modules[name] = MagicMock()
    sys.path.insert(0, str(path))


def standard_workload(path, data_file, num_tasks):
    """A function that takes one outer step of what the `fashion-mnist` recipe describes."""
    import_peer(path)
    import jax
    from learned_optimization.learned_optimizers import mlp_lopt
    from learned_optimization.optimizers import optax_opts
    from learned_optimization.outer_trainers import (
        gradient_learner,
        lopt_truncated_step,
        truncated_pes,
        truncation_schedule,
    )
    from learned_optimization.tasks import base, quadratics
    from learned_optimization.tasks.fixed import image_mlp

    optimizer = mlp_lopt.MLPLOpt()
    schedule = truncation_schedule.LogUniformLengthSchedule(100, 300)
    images = image_mlp._MLPImageTask(_datasets(data_file), [32])
    estimators = []
    for family in [quadratics.FixedDimQuadraticFamily(10), base.single_task_to_family(images)]:
        unroll = lopt_truncated_step.VectorizedLOptTruncatedStep(
            family, optimizer, schedule, num_tasks, random_initial_iteration_offset=300
        )
        estimators.append(truncated_pes.TruncatedPES(unroll, trunc_length=50))
    learner = gradient_learner.SingleMachineGradientLearner(
        optimizer, estimators, optax_opts.Adam(1e-3)
    )
    key = jax.random.PRNGKey(0)
    state = learner.init(key)

    def step():
        nonlocal state, key
        key, step_key = jax.random.split(key)
        state, loss, _ = learner.update(state, step_key, with_metrics=False)
        return loss

    return step


def _datasets(data_file):
    """Batches from arrays in memory, prefetched by a thread as its own loader does."""
    import jax
    from flax.training.prefetch_iterator import PrefetchIterator
    from learned_optimization.tasks.datasets import base

    with np.load(data_file) as arrays:
        x, y = arrays["x"], arrays["y"]

    def batches():
        generator = np.random.default_rng(0)
        while True:
            for rows in generator.permutation(len(x))[: len(x) // 128 * 128].reshape(-1, 128):
                yield {"image": x[rows], "label": y[rows]}

    def split():
        return base.ThreadSafeIterator(base.LazyIterator(lambda: PrefetchIterator(batches(), 1000)))

    shapes = {"image": ((128, *x.shape[1:]), x.dtype), "label": ((128,), y.dtype)}
    return base.Datasets(
        *(split() for _ in range(4)),
        extra_info={"num_classes": 10},
        abstract_batch={name: jax.core.ShapedArray(*shape) for name, shape in shapes.items()},
    )
