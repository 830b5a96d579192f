"""Validation tasks whose architectures and data are not in meta-training.

Their parameters are bare arrays in lists and dictionaries, as in a model written by hand. Each
entry makes a task and its length.
"""

import collections
import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from sklearn.datasets import load_sample_image

import lopt
from lopt.datasets import Dataset
from lopt.datasets.files import from_string
from tests.benchmarks.transfer.training_tasks import source_code


def _dense(key, inputs, outputs, deviation=None):
    """A layer as Flax lays it out and draws it."""
    kernel = jr.normal(key, (inputs, outputs)) * (deviation or inputs**-0.5)
    return {"kernel": kernel, "bias": jnp.zeros(outputs)}


def _apply(layer, x):
    return x @ layer["kernel"] + layer["bias"]


def _stack(key, *sizes):
    keys = jr.split(key, len(sizes) - 1)
    return [_dense(*layer) for layer in zip(keys, sizes, sizes[1:], strict=False)]


def _forward(layers, x, activation):
    for layer in layers[:-1]:
        x = activation(_apply(layer, x))
    return _apply(layers[-1], x)


def _rms_norm(scale, x):
    return scale * x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def cross_entropy(logits, labels):
    return jnp.mean(optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1])))


def _attend(queries, keys, values, causal):
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys) * queries.shape[-1] ** -0.5
    if causal:
        scores = jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores, -1e9)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), values)
    return mixed.reshape(*mixed.shape[:2], -1)


class AbstractSampled(lopt.AbstractTask):
    data: eqx.AbstractVar[Dataset]
    batch_size: eqx.AbstractVar[int]

    def batch(self, key, split):
        return self.data.sample(key, self.batch_size, split)


class ResidualMLP(AbstractSampled):
    """Four normalised residual blocks, 64 wide with 2,048 hidden units: 1.1M parameters."""

    data: Dataset
    batch_size: int = 64

    def init(self, key):
        first, last, *keys = jr.split(key, 6)
        blocks = [(jnp.ones(64), _stack(key, 64, 2048, 64)) for key in keys]
        return _dense(first, 784, 64), blocks, jnp.ones(64), _dense(last, 64, 10)

    def loss(self, model, batch, key):
        first, blocks, norm, last = model
        x = _apply(first, batch[0].reshape(-1, 784))
        for scale, layers in blocks:
            x = x + _forward(layers, _rms_norm(scale, x), jax.nn.relu)
        return cross_entropy(_apply(last, _rms_norm(norm, x)), batch[1])


class VisionTransformer(AbstractSampled):
    """Two blocks on 16 patches, with a head that starts at zero."""

    data: Dataset
    batch_size: int = 32

    def init(self, key):
        def block(key):
            keys = jr.split(key, 3)
            mix = _dense(keys[0], 32, 96), _dense(keys[1], 32, 32)
            return jnp.ones(32), mix, jnp.ones(32), _stack(keys[2], 32, 64, 32)

        patches, positions, *keys = jr.split(key, 4)
        head = {"kernel": jnp.zeros((32, 10)), "bias": jnp.zeros(10)}
        embedding = _dense(patches, 49, 32), 0.02 * jr.normal(positions, (16, 32))
        return embedding, [block(key) for key in keys], jnp.ones(32), head

    def loss(self, model, batch, key):
        (patches, positions), blocks, norm, head = model
        x = batch[0].reshape(-1, 4, 7, 4, 7).swapaxes(2, 3).reshape(-1, 16, 49)
        x = _apply(patches, x) + positions
        for first, (project, out), second, layers in blocks:
            heads = _apply(project, _rms_norm(first, x)).reshape(-1, 16, 3, 2, 16)
            x = x + _apply(out, _attend(*jnp.unstack(heads, axis=2), causal=False))
            x = x + _forward(layers, _rms_norm(second, x), jax.nn.gelu)
        return cross_entropy(_apply(head, _rms_norm(norm, x).mean(1)), batch[1])


class VariationalAutoencoder(AbstractSampled):
    """The negative evidence lower bound, with 16 latent numbers."""

    data: Dataset
    batch_size: int = 64

    def init(self, key):
        encoder, decoder = jr.split(key)
        return _stack(encoder, 196, 64, 32), _stack(decoder, 16, 64, 196)

    def loss(self, model, batch, key):
        x = batch[0].reshape(-1, 196)
        mean, log_variance = jnp.split(_forward(model[0], x, jax.nn.relu), 2, -1)
        code = mean + jnp.exp(log_variance / 2) * jr.normal(key, mean.shape)
        error = optax.sigmoid_binary_cross_entropy(_forward(model[1], code, jax.nn.relu), x)
        divergence = (mean**2 + jnp.exp(log_variance) - 1 - log_variance) / 2
        return (error.sum() + divergence.sum()) / len(x)


class Siren(AbstractSampled):
    """A network of sines that maps a position to its colour (Sitzmann et al. 2020)."""

    data: Dataset
    batch_size: int = 256

    def init(self, key):
        def layer(key, inputs, outputs):
            limit = 1 / inputs if inputs == 2 else (6 / inputs) ** 0.5 / 30
            kernel = jr.uniform(key, (inputs, outputs), minval=-limit, maxval=limit)
            return {"kernel": kernel, "bias": jnp.zeros(outputs)}

        sizes = 2, 48, 48, 48, 3
        return [layer(*x) for x in zip(jr.split(key, 4), sizes, sizes[1:], strict=False)]

    def loss(self, model, batch, key):
        return jnp.mean((_forward(model, batch[0], lambda x: jnp.sin(30 * x)) - batch[1]) ** 2)


class Denoiser(AbstractSampled):
    """Convolutions with a skip connection that subtract noise. The last starts at zero."""

    data: Dataset
    batch_size: int = 8

    def init(self, key):
        sizes = zip((3, 16, 16, 16), (16, 16, 16, 3), jr.split(key, 4), strict=True)
        layers = [eqx.nn.Conv2d(a, b, 3, padding=1, key=key) for a, b, key in sizes]
        return [*layers[:-1], jax.tree.map(jnp.zeros_like, layers[-1])]

    def loss(self, model, batch, key):
        def find_noise(image):
            x = jax.nn.relu(model[0](image))
            return model[3](x + model[2](jax.nn.relu(model[1](x))))

        noise = 0.2 * jr.normal(key, batch[0].shape)
        return jnp.mean((jax.vmap(find_noise)(batch[0] + noise) - noise) ** 2)


class Burgers(lopt.AbstractTask):
    """A physics-informed network for u_t + u u_x = 0.02 u_xx, from u = -sin πx, on fresh points."""

    def init(self, key):
        return _stack(key, 2, 24, 24, 24, 1)

    def batch(self, key, split):
        return jr.uniform(key, (2, 128), minval=jnp.array([[0.0], [-1.0]]))

    def loss(self, model, batch, key):
        def u(t, x):
            free = _forward(model, jnp.stack([t, x], -1), jnp.tanh)[:, 0]
            return t * (1 - x**2) * free - jnp.sin(jnp.pi * x)

        def slope(function, at):
            return jax.jvp(function, (at,), (jnp.ones_like(at),))

        t, x = batch
        (value, u_x), (_, u_xx) = slope(lambda x: slope(lambda x: u(t, x), x), x)
        return jnp.mean((slope(lambda t: u(t, x), t)[1] + value * u_x - 0.02 * u_xx) ** 2)


class WordVectors(AbstractSampled):
    """Two tables of embeddings, which pick each word's successor out of the batch's."""

    data: Dataset
    batch_size: int = 128

    def init(self, key):
        return list(0.1 * jr.normal(key, (2, self.data.num_classes, 24)))

    def loss(self, model, batch, key):
        scores = model[0][batch[0]] @ model[1][batch[1]].T
        return cross_entropy(scores, jnp.arange(len(scores)))


class RotaryDecoder(lopt.AbstractTask):
    """A language model with RMSNorm, rotary positions, SwiGLU and a tied embedding."""

    data: Dataset

    def init(self, key):
        def draw(key, *shapes):
            keys = jr.split(key, len(shapes))
            return [0.02 * jr.normal(key, shape) for key, shape in zip(keys, shapes, strict=True)]

        table, *keys = jr.split(key, 3)
        shapes = [(48, 48)] * 4 + [(48, 128), (48, 128), (128, 48)]
        blocks = [(jnp.ones(48), jnp.ones(48), *draw(key, *shapes)) for key in keys]
        return *draw(table, (self.data.num_classes, 48)), blocks, jnp.ones(48)

    def batch(self, key, split):
        return self.data.sample(key, 8, split, length=32)

    def loss(self, model, batch, key):
        angles = jnp.arange(32)[:, None, None] * 1000 ** -jnp.linspace(0, 1, 12)
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def rotate(x):
            a, b = jnp.split(x, 2, -1)
            return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

        table, blocks, norm = model
        x = table[batch[0]]
        for first, second, *projections, out, gate, up, down in blocks:
            q, k, v = ((_rms_norm(first, x) @ w).reshape(-1, 32, 2, 24) for w in projections)
            x = x + _attend(rotate(q), rotate(k), v, causal=True) @ out
            normed = _rms_norm(second, x)
            x = x + (jax.nn.silu(normed @ gate) * (normed @ up)) @ down
        return cross_entropy(_rms_norm(norm, x) @ table.T, batch[1])


def _words(vocabulary=2000):
    words = re.findall(r"\w+", source_code())
    common = [word for word, _ in collections.Counter(words).most_common(vocabulary)]
    index = {word: number for number, word in enumerate(common)}
    tokens = jnp.asarray([index[word] for word in words if word in index])
    held = len(tokens) // 10
    sizes = len(tokens) - 1 - 2 * held, held, held
    return Dataset(tokens[:-1], tokens[1:], sizes, tuple(common))


def _pixels():
    photo = load_sample_image("china.jpg")[:426] / 127.5 - 1
    positions = np.indices(photo.shape[:2]).reshape(2, -1).T / (np.array(photo.shape[:2]) / 2) - 1
    return lopt.datasets.from_arrays(positions, photo.reshape(-1, 3))


def _patches(side=10):
    photo = load_sample_image("flower.jpg") / 255
    windows = np.lib.stride_tricks.sliding_window_view(photo, (side, side), (0, 1))[::5, ::5]
    return lopt.datasets.from_arrays(windows.reshape(-1, 3, side, side))


_clothes = functools.partial(lopt.datasets.load, "fashion-mnist")

TASKS = {
    "Residual MLP": lambda: (ResidualMLP(_clothes()), 1000),
    "Vision transformer": lambda: (VisionTransformer(_clothes()), 1500),
    "VAE": lambda: (VariationalAutoencoder(_clothes(14)), 3000),
    "Rotary decoder": lambda: (RotaryDecoder(from_string(source_code())), 1500),
    "Word vectors": lambda: (WordVectors(_words()), 3000),
    "Denoiser": lambda: (Denoiser(_patches()), 2000),
    "SIREN": lambda: (Siren(_pixels()), 5000),
    "Burgers PINN": lambda: (Burgers(), 10_000),
}
