"""The data and the objective that the pretraining recipes use."""

import jax.numpy as jnp
import numpy as np
from scipy import ndimage

import lopt
from lopt.estimators.mixture import balance


def distorted_digits(size: int = 8, count: int = 60_000, seed: int = 0):
    """The handwritten digits, turned, stretched, moved and blotted: too many to learn by heart."""
    random = np.random.RandomState(seed)
    images, labels = (np.asarray(x) for x in lopt.datasets.load("digits").split("train"))
    chosen = random.randint(len(labels), size=count)
    grid = (np.mgrid[:size, :size].reshape(2, -1) + 0.5) * 8 / size - 4
    maps = np.eye(2) + random.normal(0, 0.2, (count, 2, 2))
    points = maps @ grid + random.normal(3.5, 0.7, (count, 2, 1))
    where = [np.broadcast_to(chosen[:, None], points[:, 0].shape), points[:, 0], points[:, 1]]
    pixels = ndimage.map_coordinates(images[:, 0], where, order=1, mode="grid-constant")
    pixels = np.clip(pixels + random.normal(0, 0.1, pixels.shape), 0, 1)
    return lopt.datasets.from_arrays(pixels.reshape(count, 1, size, size), labels[chosen])


def teacher(
    dim: int,
    outputs: int,
    noise: float = 0.0,
    classes: bool = False,
    seed: int = 0,
    scale: float = 1.0,
):
    """What a random network makes of correlated normal inputs: its outputs, or the greatest."""
    random = np.random.RandomState(seed)
    x = random.normal(size=(60_000, dim)) @ _correlate(random, dim)
    y = x
    for size in (32, 32):
        y = np.tanh(1.5 * y @ random.normal(0, y.shape[1] ** -0.5, (y.shape[1], size)))
    y = y @ random.normal(size=(32, outputs))
    y = y / y.std() + random.normal(0, noise, y.shape)
    return lopt.datasets.from_arrays(x, y.argmax(1) if classes else scale * y)


def _correlate(random, dim):
    """Mixes a spectrum of variances that falls as 1/k, as those of natural data do."""
    deviations = np.arange(1, dim + 1) ** -0.5
    axes = np.linalg.qr(random.normal(size=(dim, dim)))[0]
    return deviations[:, None] / np.sqrt(np.mean(deviations**2)) * axes


def varied(task: lopt.AbstractTask, units=(0.4, 4.0)):
    """Starts a task at a range of scales, and gives each of its tensors a unit of its own."""
    started = lopt.tasks.SampledInitScale(task, (0.5, 2.0))
    return lopt.tasks.Rescaled(started, units, per_tensor=True)


def final_log_loss(parts: int = 10, floor: float = 1e-4):
    """The meta-loss: the log of the mean loss over the last of an episode's `parts`."""

    def meta_loss(curve, length):
        steps = jnp.arange(len(curve))
        final = jnp.mean(curve, where=(steps >= length - length // parts) & (steps < length))
        # Once a task is learned by heart there is nothing more to gain from it.
        return jnp.log(final + floor * curve[0])

    return meta_loss


class Balanced(lopt.AbstractEstimator):
    """What `Mixture(balance=True)` does, for one member. Stored run folders name this class."""

    estimator: lopt.AbstractEstimator

    def init(self, meta, key, trainable=None):
        return self.estimator.init(meta, key, trainable), jnp.zeros(2, jnp.float32)

    def estimate(self, meta, state, outer_step, key):
        estimate, inner = self.estimator.estimate(meta, state[0], outer_step, key)
        estimate, sizes = balance(estimate, state[1])
        return estimate, (inner, sizes)
