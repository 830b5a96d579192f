"""Runs a checkout of google/learned_optimization, for the benchmarks to be measured against.

It needs flax, dm-haiku, gin-config and chex. TensorFlow, which it uses only for files, is stubbed.
"""

import functools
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
DEFAULTS = {"sigma": 0.01, "rate": 0.001, "final_share": 1.0, "scale": 0.001}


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


# The fastest of the settings for each workload of `time_to_result`.
FASTEST = {
    "images": SETTINGS["pmap, steps_per_jit=50"],
    "transformer": {"steps_per_jit": 20, "pmap": ("transformer",)},
}


def save_data(workload, folder):
    """Writes a workload's batches where the peer's process can read them, and returns the file."""
    from tests.benchmarks import images
    from tests.benchmarks.time_to_result import make_unrolls

    if workload == "images":
        x, y = images.load(size=8).split("train")
        x, y = np.moveaxis(np.asarray(x), 1, -1), np.asarray(y)
        x, y = (z[: len(z) // 128 * 128].reshape(-1, 128, *z.shape[1:]) for z in (x, y))
    else:
        task, keys = make_unrolls(workload)[0][0].tasks, jax.random.split(jax.random.key(0), 20_011)
        x, y = jax.vmap(lambda key: task.batch(key, "train"))(keys)
    np.savez(file := Path(folder) / f"{workload}.npz", x=x, y=y)
    return file


def start(workload, settings, seed, checkout, data_file, first_weights, cores):
    """A function that takes some outer steps of a workload, and returns the weights."""
    with np.load(first_weights) as arrays:
        weights = list(arrays.values())
    run = Workload(workload, checkout, data_file, None, cores, None, settings, seed, weights)

    def advance(count):
        for _ in range(count):
            run()
        return run.weights()

    return advance


class Workload:
    """Each call takes one outer step of a workload of `time_to_result`, with PES and Adam.

    `layout` is a key of `SETTINGS`. `weights` are those to start from, as the arrays of lopt's
    `MLPOptimizer`. Make it before JAX has made an array.
    """

    def __init__(
        self,
        name,
        path,
        data_file,
        num_tasks,
        cores,
        layout,
        settings=DEFAULTS,
        seed=0,
        weights=None,
    ):
        layout = SETTINGS[layout] if layout else FASTEST[name]
        sizes = num_tasks or (4 if name == "images" else 8), int(cores)
        self._learner = _learner(name, path, data_file, *sizes, settings, weights, **layout)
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


def _learner(
    workload,
    path,
    data_file,
    num_tasks,
    cores,
    settings,
    weights,
    steps_per_jit,
    stack=False,
    pmap=(),
):
    from tests.benchmarks.time_to_result import outer_adam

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
    scales = dict.fromkeys(["step_mult", "exp_mult"], settings["scale"])
    optimizer = mlp_lopt.MLPLOpt(compute_summary=False, **scales)
    if weights is not None:
        optimizer.init = lambda key: _as_haiku(weights)
    if workload == "images":
        images = image_mlp._MLPImageTask(_datasets(data_file), [32])
        images.init = _draw_classifier
        families = {
            "quadratics": quadratics.FixedDimQuadraticFamily(10),
            "images": base.single_task_to_family(images),
        }
        lengths, window = (100, 300), 50
    else:
        families = {workload: base.single_task_to_family(_transformer(_datasets(data_file)))}
        lengths, window = (50, 150), 20
    schedule = truncation_schedule.LogUniformLengthSchedule(*lengths)
    options = {"trunc_length": window, "steps_per_jit": steps_per_jit, "std": settings["sigma"]}
    estimators = []
    for name, family in families.items():
        count = num_tasks // devices if name in pmap else num_tasks
        unroll = lopt_truncated_step.VectorizedLOptTruncatedStep(
            family, optimizer, schedule, count, random_initial_iteration_offset=lengths[1]
        )
        estimators.append(
            truncated_pes.TruncatedPESPMAP(unroll, num_devices=devices, **options)
            if name in pmap
            else truncated_pes.TruncatedPES(unroll, stack_antithetic_samples=stack, **options)
        )
    adam = outer_adam(workload, settings["rate"], settings["final_share"])
    return gradient_learner.SingleMachineGradientLearner(
        optimizer, estimators, optax_opts.OptaxOptimizer(adam)
    )


def _transformer(datasets):
    """lopt's model and loss as one of the peer's tasks, so that both sides compute the same."""
    import equinox as eqx
    from learned_optimization.tasks import base

    from tests.benchmarks.time_to_result import make_unrolls

    ours, task = make_unrolls("transformer")[0][0].tasks, base.Task()
    shapes = eqx.filter_eval_shape(ours.init, jax.random.key(0))
    arrays, rest = eqx.partition(shapes, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    with_arrays = functools.partial(jax.tree.unflatten, jax.tree.structure(arrays))

    def loss(params, key, data):
        model = eqx.combine(with_arrays(params), rest)
        return ours.loss(model, (data["image"], data["label"]), key)

    task.init = lambda key: jax.tree.leaves(eqx.filter(ours.init(key), eqx.is_array))
    task.loss, task.datasets = loss, datasets
    return task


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

    batches = [{"image": image, "label": label} for image, label in zip(x, y, strict=True)]
    shapes = {"image": (x.shape[1:], x.dtype), "label": (y.shape[1:], y.dtype)}
    return base.Datasets(
        *(itertools.cycle(batches) for _ in range(4)),
        extra_info={"num_classes": 10},
        abstract_batch={name: jax.core.ShapedArray(*shape) for name, shape in shapes.items()},
    )
