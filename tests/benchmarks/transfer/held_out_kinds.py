"""The test suite's own models. No model of these kinds is in meta-training or in validation."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np

import lopt
from lopt.datasets import Dataset
from tests.benchmarks.transfer.unseen import cross_entropy


def _feed_forward(x, hidden):
    return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(hidden)(x)))


class MixerBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + _feed_forward(nn.LayerNorm()(x).swapaxes(1, 2), 32).swapaxes(1, 2)
        return x + _feed_forward(nn.LayerNorm()(x), 2 * x.shape[-1])


class Mixer(nn.Module):
    """An MLP-Mixer (Tolstikhin et al. 2021) on the 16 patches of an image of 28 by 28."""

    @nn.compact
    def __call__(self, images):
        x = nn.Dense(48)(images.reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 49))
        for _ in range(3):
            x = MixerBlock()(x)
        return nn.Dense(10, name="head")(nn.LayerNorm()(x).mean(1))


class GatedMLP(nn.Module):
    """A causal gMLP (Liu et al. 2021), which mixes positions by a triangular matrix."""

    @nn.compact
    def __call__(self, tokens):
        x, length = nn.Embed(128, 64)(tokens), tokens.shape[1]
        for index in range(3):
            values, gates = jnp.split(nn.gelu(nn.Dense(192)(nn.LayerNorm()(x))), 2, -1)
            mixing = self.param(f"mixing_{index}", nn.initializers.normal(1e-3), (length, length))
            x = x + nn.Dense(64)(values * (1 + jnp.tril(mixing) @ nn.LayerNorm()(gates)))
        return nn.Dense(128, name="head")(nn.LayerNorm()(x))


class Highway(nn.Module):
    """One highway layer (Srivastava et al. 2015), 1,024 wide, with a gate of low rank."""

    @nn.compact
    def __call__(self, images):
        x = nn.relu(nn.Dense(1024)(images.reshape(len(images), -1)))
        gate = nn.sigmoid(nn.Dense(1024)(nn.Dense(32)(x)) - 1)
        return nn.Dense(10, name="head")(x + gate * (jnp.tanh(nn.Dense(1024)(x)) - x))


class CouplingFlow(nn.Module):
    """RealNVP (Dinh et al. 2017) with 24 couplings. It gives each point's negative log density."""

    @nn.compact
    def __call__(self, x):
        log_volume = 0
        for _ in range(24):
            kept, changed = jnp.split(x, 2, -1)
            hidden = nn.silu(nn.Dense(24)(kept))
            last = nn.Dense(x.shape[-1], kernel_init=nn.initializers.zeros)
            shift, log_scale = jnp.split(last(hidden), 2, -1)
            log_scale = jnp.tanh(log_scale)
            x = jnp.concatenate([changed * jnp.exp(log_scale) + shift, kept], -1)
            log_volume += log_scale.sum(-1)
        return -jax.scipy.stats.norm.logpdf(x).sum(-1) - log_volume


def principal_components(data, count):
    """The images' first principal components, each with a deviation of 1."""
    x = np.asarray(data.x).reshape(len(data.x), -1)
    x = x - x.mean(0)
    x = x @ np.linalg.eigh(x.T @ x)[1][:, -count:]
    return Dataset(jnp.asarray(x / x.std(0)), data.y, data.sizes, data.classes)


class DeepSets(lopt.AbstractTask):
    """Deep sets (Zaheer et al. 2017) that find the width of six points, in units of a thousand."""

    def init(self, key):
        keys = jr.split(key)
        return eqx.nn.MLP(2, 32, 32, 1, key=keys[0]), eqx.nn.MLP(32, "scalar", 32, 1, key=keys[1])

    def batch(self, key, split):
        return jr.normal(key, (2048, 6, 2))

    def loss(self, model, batch, key):
        def error(points):
            widest = jnp.linalg.norm(points[:, None] - points[None], axis=-1).max()
            return model[1](jax.vmap(model[0])(points).sum(0)) - 1000 * widest

        return jnp.mean(jax.vmap(error)(batch) ** 2)


class MixtureDensity(lopt.AbstractTask):
    """A mixture density network (Bishop 1994), 16 wide, that inverts a noisy wave."""

    def init(self, key):
        return eqx.nn.MLP("scalar", 15, 16, 2, jnp.tanh, key=key)

    def batch(self, key, split):
        causes_key, noise_key = jr.split(key)
        causes = jr.uniform(causes_key, (8,), minval=-10, maxval=10)
        return (7 * jnp.sin(0.75 * causes) + causes / 2 + jr.normal(noise_key, (8,))) / 6, causes

    def loss(self, model, batch, key):
        logits, means, log_widths = jnp.split(jax.vmap(model)(batch[0]), 3, -1)
        densities = jax.scipy.stats.norm.logpdf(batch[1][:, None], means, jnp.exp(log_widths))
        return -jnp.mean(jax.nn.logsumexp(jax.nn.log_softmax(logits) + densities, -1))


class GraphNetwork(lopt.AbstractTask):
    """A graph convolutional network (Kipf and Welling 2017) on images linked to those alike.

    Of its 900 nodes, a third each have their labels in training, validation and test.
    """

    features: jax.Array
    links: jax.Array
    labels: jax.Array

    def __init__(self, data):
        x, self.labels = (column[:900] for column in data.split("train"))
        self.features = x = x.reshape(900, -1)
        distances = jnp.sum((x[:, None] - x[None]) ** 2, -1)
        self.links = jnp.argsort(distances, 1)[:, :5]

    def init(self, key):
        sizes = zip((self.features.shape[1], 64, 64), (64, 64, 10), jr.split(key, 3), strict=True)
        return [eqx.nn.Linear(inputs, outputs, key=key) for inputs, outputs, key in sizes]

    def batch(self, key, split):
        return jnp.arange(300) + 300 * ("train", "valid", "test").index(split)

    def loss(self, model, batch, key):
        x = self.features
        for layer in model[:-1]:
            x = jax.nn.relu(jax.vmap(layer)(x)[self.links].mean(1))
        return cross_entropy(jax.vmap(model[-1])(x[batch]), self.labels[batch])
