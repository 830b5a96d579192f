"""The tasks that every choice about the pretrained optimizer is made on.

They are larger and longer than those of meta-training. Each entry makes a task and its length.
"""

import numpy as np
from matplotlib import cbook

import lopt
from lopt import tasks
from lopt.datasets import load
from recipes.pretraining import distorted_digits, teacher
from recipes.pretraining_tasks import FullBatchSoftmax, RareFeatures, RoutedExperts
from tests.benchmarks.transfer import architectures


def _elevation():
    """The height of the ground by position, from the sample map that comes with Matplotlib."""
    heights = cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"].astype(float)
    positions = np.indices(heights.shape).reshape(2, -1).T
    return lopt.datasets.from_arrays(positions, heights.ravel(), standardise=True)


def _digits():
    return distorted_digits(size=12, seed=7)


TASKS = {
    "MLP": lambda: (tasks.ImageMLP(_digits(), (64, 64, 64), 64), 2000),
    "Wide MLP": lambda: (tasks.RegressionMLP(teacher(32, 8, 0.05, seed=7), (128, 128), 128), 1000),
    "ConvNet": lambda: (tasks.ConvNet(_digits(), (16, 32), 16, batch_norm=True), 1000),
    "Autoencoder": lambda: (tasks.Autoencoder(_digits(), (64, 32), 64), 2000),
    "Terrain": lambda: (tasks.RegressionMLP(_elevation(), (48, 48, 48), 128), 6000),
    "Transformer": lambda: (tasks.CharTransformer(width=32, depth=2, batch_size=8), 2000),
    "GRU": lambda: (tasks.CharGRU(width=48, length=16, batch_size=16), 1500),
    "Wider MLP": lambda: (tasks.ImageMLP(_digits(), (256, 256), 128), 400),
    "Wider transformer": lambda: (tasks.CharTransformer(width=128, heads=4, batch_size=8), 400),
    "Full batch": lambda: (FullBatchSoftmax(_digits(), 2000), 500),
    "Rare features": lambda: (RareFeatures(8000, 12, 128, ids=8), 1000),
    "Experts": lambda: (RoutedExperts(_digits(), 6, 40, 128), 1500),
    "Tied transformer": lambda: (
        tasks.GPT(load("python-docs"), width=48, length=32, batch_size=8),
        800,
    ),
} | architectures.TASKS
