"""Every built-in task at a tiny size, and what the tests of tasks share."""

import functools

import equinox as eqx
import jax
import jax.random as jr
import numpy as np

from lopt import tasks
from lopt.datasets import from_arrays, load
from lopt.datasets.files import from_string

# This generator compiles several times faster than the default one.
KEY = jr.key(0, impl="unsafe_rbg")
TEXT = "the quick brown fox jumps over a dog. " * 20


@functools.cache
def data(name):
    if name == "text":
        return from_string(TEXT)
    if name == "plane":
        x = np.random.default_rng(0).normal(size=(200, 3))
        return from_arrays(x, x @ np.array([[1.0, 0.5], [-2.0, 0.0], [0.0, 1.0]]))
    return load(name, 4 if name == "digits" else None)


def mlp(**options):
    return tasks.ImageMLP(data("digits"), (12,), 32, **options)


def conv_net(batch_norm):
    return tasks.ConvNet(data("digits"), (6,), 32, batch_norm=batch_norm)


SUITE = {
    "Quadratics": lambda: tasks.Quadratics(4),
    "Quadratics, sampled": lambda: tasks.Quadratics(4, condition=(2, 20), noise=(0.01, 0.1)),
    "Rosenbrock": lambda: tasks.Rosenbrock(3),
    "LogisticRegression": lambda: tasks.LogisticRegression(data("two-moons"), 32),
    "SoftmaxRegression": lambda: tasks.SoftmaxRegression(data("wine"), 32),
    "ImageMLP": mlp,
    "ConvNet": lambda: conv_net(False),
    "ConvNet, BatchNorm": lambda: conv_net(True),
    "RegressionMLP": lambda: tasks.RegressionMLP(data("plane"), (8,), 32),
    "Autoencoder": lambda: tasks.Autoencoder(data("digits"), (8,), 32, code_size=4),
    "CharTransformer": lambda: tasks.CharTransformer(data("text"), width=8, length=6, batch_size=8),
    "CharGRU": lambda: tasks.CharGRU(data("text"), width=8, length=6, batch_size=8),
    "GPT": lambda: tasks.GPT(data("text"), width=8, depth=1, length=6, batch_size=8),
    "SampledInitScale": lambda: tasks.SampledInitScale(tasks.Quadratics(4)),
    "SampledActivation": lambda: tasks.SampledActivation(mlp()),
    "Rescaled": lambda: tasks.Rescaled(conv_net(True), (0.5, 2), per_tensor=True),
}


def run_compiled(function, *arguments):
    """`function(*arguments)` as one program, with NumPy arrays for results."""
    return jax.device_get(eqx.filter_jit(lambda *xs: function(*xs))(*arguments))


def drawn(family):
    """A task, a model and a training batch. Call this inside `run_compiled`."""
    task_key, model_key, batch_key = jr.split(KEY, 3)
    task = family.sample(task_key)
    return task, task.init(model_key), task.batch(batch_key, "train")


def forward(task, model, batch, state=None, inference=False):
    state = task.init_state(model) if state is None else state
    step = jax.numpy.zeros((), "int32")
    return task.forward(model, state, batch, KEY, step=step, inference=inference)
