"""Twelve tasks of the validation suite, whose models and data are not in meta-training.

Each entry makes a task and its length.
"""

from collections.abc import Callable

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from matplotlib import cbook, image
from scipy.integrate import odeint

import lopt
from lopt.datasets import Dataset
from lopt.datasets.arrays import split_sizes
from tests.benchmarks.transfer import dictionary


def cross_entropy(logits, labels):
    return jnp.mean(optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1])))


def squared_error(outputs, targets):
    return jnp.mean((outputs - targets) ** 2)


class Supervised(lopt.AbstractTask):
    """A Linen module that maps inputs to targets. With a `length`, its examples are passages."""

    module: nn.Module = eqx.field(static=True)
    data: Dataset
    batch_size: int
    length: int | None = None
    error: Callable = cross_entropy

    def init(self, key):
        return self.module.init(key, self.batch(key, "train")[0])

    def batch(self, key, split):
        return self.data.sample(key, self.batch_size, split, length=self.length)

    def loss(self, model, batch, key):
        return self.error(self.module.apply(model, batch[0]), batch[1])


class BagOfWords(nn.Module):
    """The mean of a text's word vectors. A batch touches about 2% of the table's rows."""

    @nn.compact
    def __call__(self, words):
        present = (words > 0)[..., None]
        vectors = nn.Embed(20_000, 16)(words) * present
        return nn.Dense(5)(vectors.sum(1) / jnp.maximum(present.sum(1), 1))


class LSTM(nn.Module):
    vocabulary: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.RNN(nn.OptimizedLSTMCell(64))(nn.Embed(self.vocabulary, 32)(tokens))
        return nn.Dense(self.vocabulary)(x)


class Expert(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(x.shape[-1])(nn.silu(nn.Dense(64)(x)))


class MixtureOfExperts(nn.Module):
    """Predicts a character from the eight before it, with the best two of eight experts."""

    vocabulary: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Conv(48, (8,), padding="CAUSAL")(nn.Embed(self.vocabulary, 16)(tokens))
        normed = nn.RMSNorm()(x)
        scores = nn.Dense(8, use_bias=False)(normed)
        second = jax.lax.top_k(scores, 2)[0][..., 1:]
        gates = nn.softmax(jnp.where(scores >= second, scores, -1e9))
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        experts = nn.vmap(Expert, in_axes=None, axis_size=8, **axes)(name="experts")
        x = x + jnp.einsum("ble,ebld->bld", gates, experts(normed))
        return nn.Dense(self.vocabulary)(nn.RMSNorm()(x))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        attention = nn.MultiHeadDotProductAttention(4, use_bias=False)
        x = x + attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x)))
        return x + nn.Dense(x.shape[-1])(hidden), None


class ScannedTransformer(nn.Module):
    """Seven blocks, 192 wide, stacked by `scan`: 3.2M parameters."""

    vocabulary: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocabulary, 192)(tokens)
        x = x + nn.Embed(tokens.shape[1], 192)(jnp.arange(tokens.shape[1]))
        blocks = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=7)
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(blocks()(x, None)[0]))


class ResNet(nn.Module):
    """Two residual blocks with group normalisation, each after a strided convolution."""

    @nn.compact
    def __call__(self, images):
        x = jnp.moveaxis(images, 1, -1)
        for channels in 16, 32:
            x = y = nn.Conv(channels, (3, 3), 2)(x)
            for _ in range(2):
                y = nn.Conv(channels, (3, 3), use_bias=False)(nn.relu(nn.GroupNorm(4)(y)))
            x = x + y
        return nn.Dense(10)(nn.relu(nn.GroupNorm(4)(x)).mean((1, 2)))


class Forecaster(nn.Module):
    """Gated, dilated 1-D convolutions that forecast a series from its past."""

    @nn.compact
    def __call__(self, series):
        x = nn.Dense(24)(series)
        for dilation in 1, 2, 4:
            gated = nn.glu(nn.Conv(48, (3,), kernel_dilation=dilation, padding="CAUSAL")(x))
            x = x + nn.Dense(24)(gated)
        return nn.Dense(1)(x)


class FourierField(nn.Module):
    """Maps a position to its colour, through fixed random sines (Tancik et al. 2020)."""

    @nn.compact
    def __call__(self, positions):
        angles = positions @ np.random.RandomState(0).normal(0, 12, (2, 32)).astype(np.float32)
        x = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
        for _ in range(3):
            x = nn.relu(nn.Dense(64)(x))
        return nn.sigmoid(nn.Dense(3)(x))


class RidgeSoftmax(lopt.AbstractTask):
    """Softmax regression with a small L2 penalty, on all its examples at once, from zero."""

    train: tuple[jax.Array, jax.Array]
    held_out: tuple[jax.Array, jax.Array]

    def init(self, key):
        return {"kernel": jnp.zeros((self.train[0].shape[1], 8)), "bias": jnp.zeros(8)}

    def batch(self, key, split):
        return self.train if split == "train" else self.held_out

    def loss(self, model, batch, key):
        penalty = 1e-4 / 2 * jnp.sum(model["kernel"] ** 2)
        return cross_entropy(batch[0] @ model["kernel"] + model["bias"], batch[1]) + penalty


class Helmholtz(lopt.AbstractTask):
    """A physics-informed network for Δu + u = f on a square, with a penalty at the edges.

    The solution is sin(πx) sin(2πy).
    """

    def init(self, key):
        return eqx.nn.MLP(2, "scalar", 32, 3, jnp.tanh, key=key)

    def batch(self, key, split):
        inside, along = jnp.split(jr.uniform(key, (144, 2), minval=-1), [128])
        on_edge = jnp.stack([jnp.sign(along[:, 0]), along[:, 1]], 1)
        return inside, jnp.concatenate([on_edge, on_edge[:, ::-1]])

    def loss(self, model, batch, key):
        def residual(point):
            def curvature(axis):
                return jax.jvp(lambda p: jax.jvp(model, (p,), (axis,))[1], (point,), (axis,))[1]

            solution = jnp.sin(jnp.pi * point[0]) * jnp.sin(2 * jnp.pi * point[1])
            source = (1 - 5 * jnp.pi**2) * solution
            return jax.vmap(curvature)(jnp.eye(2)).sum() + model(point) - source

        inside, edges = jax.vmap(residual)(batch[0]), jax.vmap(model)(batch[1])
        return jnp.mean(inside**2) + 100 * jnp.mean(edges**2)


class FlowMatching(lopt.AbstractTask):
    """Learns the velocity that carries noise to images along straight lines."""

    data: Dataset

    def init(self, key):
        return eqx.nn.MLP(64 + 8, 64, 128, 3, jax.nn.silu, key=key)

    def batch(self, key, split):
        return 4 * self.data.sample(key, 128, split)[0].reshape(128, 64) - 1

    def loss(self, model, batch, key):
        noise_key, time_key = jr.split(key)
        noise, time = jr.normal(noise_key, batch.shape), jr.uniform(time_key, (len(batch), 1))
        clock = jnp.cos(jnp.pi * time * jnp.arange(1, 9))
        inputs = jnp.concatenate([time * batch + (1 - time) * noise, clock], 1)
        return squared_error(jax.vmap(model)(inputs), batch - noise)


def _on_characters(make_module, batch_size, length):
    text = dictionary.characters()
    return Supervised(make_module(text.num_classes), text, batch_size, length)


def _subjects():
    """Which of 300 common words each of 3,000 definitions has, and its subject."""
    texts, subjects = dictionary.definitions_by_subject()
    bags = dictionary.bags_of_words(texts[:6000], vocabulary=301, length=40)
    present = (bags[..., None] == np.arange(1, 301)).any(1).astype(np.float32)
    halves = (present[:3000], subjects[:3000]), (present[3000:], subjects[3000:6000])
    return RidgeSoftmax(*jax.device_put(halves))


def _portrait():
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = image.imread(file) / 255
    positions = np.indices(photo.shape[:2]).reshape(2, -1).T / (np.array(photo.shape[:2]) / 2) - 1
    return lopt.datasets.from_arrays(positions, photo.reshape(-1, 3))


def _lorenz_series():
    """One coordinate of Lorenz's system, read with noise, and its true value five readings on."""

    def velocity(p, _):
        return 10 * (p[1] - p[0]), p[0] * (28 - p[2]) - p[1], p[0] * p[1] - 8 / 3 * p[2]

    series = odeint(velocity, (1, 1, 20), 0.04 * np.arange(100_005))[:, :1].astype(np.float32) / 8
    readings = series[:-5] + np.random.RandomState(0).normal(0, 0.01, (100_000, 1))
    return Dataset(jnp.asarray(readings), jnp.asarray(series[5:]), split_sizes(100_000, 0.1, 0.1))


def _error_with_full_past(outputs, targets):
    return squared_error(outputs[:, 14:], targets[:, 14:])


def _clothes(size):
    return lopt.datasets.load("fashion-mnist", size)


TASKS = {
    "Large transformer": lambda: (_on_characters(ScannedTransformer, 8, 48), 300),
    "Tied GPT": lambda: (
        lopt.tasks.GPT(dictionary.words(2048), width=64, depth=2, length=32, batch_size=8),
        1000,
    ),
    "LSTM": lambda: (_on_characters(LSTM, 16, 24), 1500),
    "Mixture of experts": lambda: (_on_characters(MixtureOfExperts, 8, 32), 1500),
    "Bag of words": lambda: (
        Supervised(BagOfWords(), dictionary.definitions_by_part_of_speech(20_000, 16), 64),
        1500,
    ),
    "ResNet": lambda: (Supervised(ResNet(), _clothes(14), 32), 1000),
    "Deep autoencoder": lambda: (lopt.tasks.Autoencoder(_clothes(20), (128, 64, 16), 256), 1500),
    "Flow matching": lambda: (FlowMatching(_clothes(8)), 3000),
    "Forecaster": lambda: (
        Supervised(Forecaster(), _lorenz_series(), 8, 46, _error_with_full_past),
        2000,
    ),
    "Image field": lambda: (
        Supervised(FourierField(), _portrait(), 512, None, squared_error),
        3000,
    ),
    "Helmholtz PINN": lambda: (Helmholtz(), 4000),
    "Convex softmax": lambda: (_subjects(), 300),
}
