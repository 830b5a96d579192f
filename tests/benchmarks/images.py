"""The images that the timings run on.

They are Fashion-MNIST. Where nothing may be downloaded, set `LOPT_RANDOM_IMAGES=1` for as many
images of noise, which take the same work.
"""

import os

import numpy as np

import lopt


def load(size=28):
    if not os.environ.get("LOPT_RANDOM_IMAGES"):
        return lopt.datasets.load("fashion-mnist", size=size)
    generator = np.random.default_rng(0)
    x = generator.random((70_000, 1, size, size), np.float32)
    return lopt.datasets.from_arrays(x, generator.integers(10, size=len(x)))
