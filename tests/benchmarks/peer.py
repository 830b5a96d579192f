"""Runs a checkout of google/learned_optimization, for the benchmarks to be measured against.

It needs flax, dm-haiku, gin-config and chex. TensorFlow, which it uses only for files, is stubbed.
"""

import importlib
import itertools
import sys
from pathlib import Path
from unittest.mock import MagicMock

import jax
import jax.numpy as jnp
import numpy as np

# The settings that change its speed and not its work. `pmap` names the halves of the workload that
# use `TruncatedPESPMAP`, which ignores `stack`. Its `replicate_data_across_devices` is left out,
# because problems that share their batches are less work.
SETTINGS = {
    "one device, steps_per_jit=10": {"steps_per_jit": 10},
    "one device, steps_per_jit=50": {"steps_per_jit": 50},
    "one device, steps_per_jit=50, stacked pairs": {"steps_per_jit": 50, "stack": True},
    "pmap, steps_per_jit=10": {"steps_per_jit": 10, "pmap": ("quadratics", "images")},
    "pmap, steps_per_jit=25": {"steps_per_jit": 25, "pmap": ("quadratics", "images")},
    "pmap, steps_per_jit=50": {"steps_per_jit": 50, "pmap": ("quadratics", "images")},
    "pmap for the images, steps_per_jit=50": {"steps_per_jit": 50, "pmap": ("images",)},
}


def import_peer(path):
    """Makes `import learned_optimization` find the checkout at `path`."""
    if not (Path(path) / "learned_optimization").is_dir():
        raise SystemExit(f"{path} is not a checkout of google/learned_optimization.")
    import flax.training.checkpoints  # noqa: F401  Before the stub, which it would try to use.

    stubs = ["tensorflow", "tensorflow.compat", "tensorflow.compat.v2", "tensorflow_datasets"]
    sys.modules.update({name: MagicMock() for name in stubs})
    sys.path.insert(0, str(path))
    for name in ["filesystem", "summary", "tasks.datasets.base"]:
        importlib.import_module(f"learned_optimization.{name}")
    # JAX's compilation cache would take a stub for TensorFlow, and fail to read or write.
    for name in stubs:
        del sys.modules[name]


class StandardWorkload:
    """Each call takes one outer step of what the `fashion-mnist` recipe describes, with Adam.

    `setting` is a key of `SETTINGS`. `weights` are those to start from, as the arrays of lopt's
    `MLPOptimizer`. Make it before JAX has made an array.
    """

    def __init__(self, path, data_file, num_tasks, cores, setting, rate=1e-3, seed=0, weights=None):
        sizes = int(num_tasks), int(cores), float(rate)
        self._learner = _learner(path, data_file, *sizes, weights, **SETTINGS[setting])
        self._key = jax.random.PRNGKey(int(seed))
        self._state = self._learner.init(self._key)

    def __call__(self):
        self._key, key = jax.random.split(self._key)
        self._state, loss, _ = self._learner.update(self._state, key, with_metrics=False)
        return loss

    def weights(self):
        layers = self._learner.get_meta_params(self._state)
        layers = [layers[name] for name in sorted(layers)]
        return [x for layer in layers for x in (np.asarray(layer["w"]).T, np.asarray(layer["b"]))]


def _learner(path, data_file, num_tasks, cores, rate, weights, steps_per_jit, stack=False, pmap=()):

    # Under `pmap` the peer's `num_tasks` is for each device, so the devices must divide ours.
    devices = max(count for count in range(1, cores + 1) if num_tasks % count == 0)
    jax.config.update("jax_num_cpu_devices", devices if pmap else 1)
    import_peer(path)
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

    # Summaries that nobody reads would still be traced, one for each row of each tensor.
    optimizer = mlp_lopt.MLPLOpt(compute_summary=False)
    schedule = truncation_schedule.LogUniformLengthSchedule(100, 300)
    images = image_mlp._MLPImageTask(_datasets(data_file), [32])
    images.init = _draw_classifier
    if weights is not None:
        optimizer.init = lambda key: _as_haiku(weights)
    families = {
        "quadratics": quadratics.FixedDimQuadraticFamily(10),
        "images": base.single_task_to_family(images),
    }
    options = {"trunc_length": 50, "steps_per_jit": steps_per_jit}
    estimators = []
    for name, family in families.items():
        count = num_tasks // devices if name in pmap else num_tasks
        unroll = lopt_truncated_step.VectorizedLOptTruncatedStep(
            family, optimizer, schedule, count, random_initial_iteration_offset=300
        )
        estimators.append(
            truncated_pes.TruncatedPESPMAP(unroll, num_devices=devices, **options)
            if name in pmap
            else truncated_pes.TruncatedPES(unroll, stack_antithetic_samples=stack, **options)
        )
    return gradient_learner.SingleMachineGradientLearner(
        optimizer, estimators, optax_opts.Adam(rate)
    )


def _as_haiku(arrays):
    """An Equinox MLP's weights and biases, in turn, as Haiku keeps them."""
    pairs = enumerate(zip(arrays[::2], arrays[1::2], strict=True))
    return {
        f"mlp/~/linear_{i}": {"w": jnp.asarray(w).T, "b": jnp.asarray(b)} for i, (w, b) in pairs
    }


def _draw_classifier(key):
    """The first weights of lopt's image task, so that both sides face the same problems."""
    shapes = [((32, 64), 64), ((32,), 64), ((10, 32), 32), ((10,), 32)]
    pairs = zip(jax.random.split(key, 4), shapes, strict=True)
    return _as_haiku([jax.random.uniform(k, s, minval=-1) / n**0.5 for k, (s, n) in pairs])


def _datasets(data_file):
    """Batches that are cut beforehand, so that the peer pays for no loader and no shuffling."""
    from learned_optimization.tasks.datasets import base

    with np.load(data_file) as arrays:
        x, y = arrays["x"], arrays["y"]

    starts = range(0, len(x) - 127, 128)
    batches = [{"image": x[i : i + 128], "label": y[i : i + 128]} for i in starts]
    shapes = {"image": ((128, *x.shape[1:]), x.dtype), "label": ((128,), y.dtype)}
    return base.Datasets(
        *(itertools.cycle(batches) for _ in range(4)),
        extra_info={"num_classes": 10},
        abstract_batch={name: jax.core.ShapedArray(*shape) for name, shape in shapes.items()},
    )
