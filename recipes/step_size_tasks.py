"""Small tasks on which no one step size is right, for learning how to choose it.

They vary the batch, the width, the length of the run, the scales of the weights and the targets,
the amount of data, and whether the model starts trained.
"""

import dataclasses
import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax.random as jr
import numpy as np
import pretraining_tasks as own
from pretraining import distorted_digits, teacher
from trained_starts import Adapters, FineTuning, ascii_text, few_examples, trained

import lopt
from lopt import tasks
from lopt.tasks import RegressionMLP


class TrainingTask(NamedTuple):
    """The length of a run, and the function that builds its task."""

    num_steps: int
    make: Callable[[], lopt.AbstractTask]


_digits = functools.cache(distorted_digits)
_labels = functools.partial(teacher, 24, 8, 0.1, classes=True)
_smooth = functools.partial(teacher, 4, 2, seed=1)
_noisy = functools.partial(teacher, 12, 4, 0.1, seed=2)


def source_code():
    """The ASCII of the modules at the top of Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "".join(file.read_bytes().decode("ascii", "ignore") for file in files)


def python_docs():
    docs = lopt.datasets.load("python-docs")
    return "".join(np.array(docs.classes)[np.asarray(docs.x)])


def transposed(images):
    return dataclasses.replace(images, x=images.x.swapaxes(-1, -2))


def rescaled(task, factor):
    """The task with weights that are `factor` times as large, for the same function."""
    return tasks.Rescaled(task, 1 / factor).sample(jr.key(0))


def _clusters():
    """Classes so far apart that the held-out loss can go to zero, unlike an overfitted model's."""
    random = np.random.RandomState(3)
    centres, which = random.normal(size=(60, 16)), random.randint(60, size=60_000)
    points = centres[which] + 0.45 * random.normal(size=(len(which), 16))
    return lopt.datasets.from_arrays(points, which % 10)


def _mlp(hidden, batch_size, count=None, data=_digits, **options):
    data = data() if count is None else few_examples(data(), count)
    return tasks.ImageMLP(data, hidden, batch_size, **options)


def _gpt(width, depth=1, count=None, text=source_code):
    data = ascii_text(text()) if count is None else few_examples(ascii_text(text()), count)
    return tasks.GPT(data, width=width, depth=depth, length=16, batch_size=8)


@functools.cache
def _trained_gpt(width):
    return trained(_gpt(width), 4000)


@functools.cache
def _trained_mlp():
    return trained(_mlp((96, 96), 128), 4000)


def _on_docs(wrapper, width, *arguments, count=None):
    return wrapper(_gpt(width, count=count, text=python_docs), _trained_gpt(width), *arguments)


def _on_digits(wrapper, data, *arguments, count=None):
    return wrapper(_mlp((96, 96), 32, count, data), _trained_mlp(), *arguments)


def _turned():
    return transposed(_digits(seed=1))


_TASKS = {
    "classifier": {
        "tiny batches": (5000, lambda: _mlp((16, 16), 2, data=_labels)),
        "shallow": (1500, lambda: _mlp((32,), 32)),
        "large batches": (150, lambda: _mlp((48, 48), 1024)),
        "wide": (80, lambda: _mlp((256, 256), 64)),
        "short": (30, lambda: _mlp((64, 64), 128)),
        "deep": (600, lambda: _mlp((24,) * 8, 64, activation="tanh")),
        "small weights": (500, lambda: rescaled(_mlp((32, 32), 64), 0.03)),
        "few examples": (400, lambda: _mlp((64, 64), 64, 1000)),
        "separable": (400, lambda: _mlp((32, 32), 32, data=_clusters)),
        "few noisy labels": (600, lambda: _mlp((48,), 32, 3000, _labels)),
    },
    "regression": {
        "long": (20_000, lambda: RegressionMLP(_noisy(), (16,), 8)),
        "noiseless": (
            1000,
            lambda: RegressionMLP(_smooth(), (32, 32), 128, activation="silu"),
        ),
        "large targets": (1000, lambda: RegressionMLP(_noisy(scale=300.0), (32, 32), 32)),
        "small targets": (1000, lambda: RegressionMLP(_noisy(scale=0.01), (32, 32), 32)),
        "large weights": (600, lambda: rescaled(RegressionMLP(_noisy(), (32, 32), 64), 30.0)),
        "few examples": (
            600,
            lambda: RegressionMLP(few_examples(_noisy(), 500), (48, 48), 32),
        ),
    },
    "transformer": {
        "narrow": (800, lambda: tasks.CharTransformer(width=16, length=8, batch_size=16)),
        "tied": (300, lambda: _gpt(32)),
        "wide": (80, lambda: _gpt(128)),
        "deep": (200, lambda: _gpt(16, 6)),
        "little text": (400, lambda: _gpt(32, count=6000)),
    },
    "trained transformer": {
        "whole": (150, lambda: _on_docs(FineTuning, 48)),
        "wide": (30, lambda: _on_docs(FineTuning, 128)),
        "little text": (100, lambda: _on_docs(FineTuning, 48, count=2000)),
        "adapters": (150, lambda: _on_docs(Adapters, 48, "blocks")),
    },
    "trained classifier": {
        "whole": (200, lambda: _on_digits(FineTuning, _turned)),
        "few examples": (100, lambda: _on_digits(FineTuning, lambda: _digits(seed=1), count=100)),
        "new head": (100, lambda: _on_digits(FineTuning, _turned, "layers[2]", count=2000)),
        "adapters": (300, lambda: _on_digits(Adapters, _turned, "layers")),
    },
    "autoencoder": {"": (500, lambda: tasks.Autoencoder(_digits(), (32, 12), 64))},
    "convolutions": {"": (400, lambda: tasks.ConvNet(_digits(), (8, 16), 16))},
    "recurrent": {"": (400, lambda: tasks.CharGRU(width=24, length=8, batch_size=16))},
    "convex": {"": (200, lambda: own.FullBatchSoftmax(_digits(), 2000))},
    "embeddings": {"": (1000, lambda: own.RareFeatures(1200, 8, 16))},
    "experts": {"": (500, lambda: own.RoutedExperts(_digits(), 4, 16, 64))},
    "physics": {"": (1500, lambda: own.Oscillator(16, 32))},
    "field": {"": (1000, lambda: own.SineField(_smooth(), 24, 64))},
}

TASKS = {
    ", ".join(filter(None, (kind, variant))): TrainingTask(num_steps, make)
    for kind, variants in _TASKS.items()
    for variant, (num_steps, make) in variants.items()
}
