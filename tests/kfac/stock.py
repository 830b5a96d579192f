"""A GPT, a ResNet, an LSTM and a ViT, written as the users of Equinox write them.

Each builder in `MODELS` gives the parameters, a `predict` for K-FAC, and a way to draw a batch.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr

import lopt

WIDTH, LENGTH, VOCABULARY, CLASSES = 32, 16, 256, 10


class Block(eqx.Module):
    norms: list
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key, width=WIDTH):
        first, second = jr.split(key)
        self.norms = [eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)]
        self.attention = eqx.nn.MultiheadAttention(4, width, key=first)
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=second)

    def __call__(self, x, mask=None):
        normed = jax.vmap(self.norms[0])(x)
        x += self.attention(normed, normed, normed, mask)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


class GPT(eqx.Module):
    embedding: eqx.nn.Embedding
    positions: jax.Array
    blocks: list
    norm: eqx.nn.LayerNorm

    def __init__(self, key):
        keys = jr.split(key, 4)
        self.embedding = eqx.nn.Embedding(weight=0.02 * jr.normal(keys[0], (VOCABULARY, WIDTH)))
        self.positions = 0.02 * jr.normal(keys[1], (2 * LENGTH, WIDTH))
        self.blocks, self.norm = [Block(key) for key in keys[2:]], eqx.nn.LayerNorm(WIDTH)

    def __call__(self, tokens):
        x = jax.vmap(self.embedding)(tokens) + self.positions[: len(tokens)]
        for block in self.blocks:
            x = eqx.filter_checkpoint(Block.__call__)(block, x, jnp.tri(len(x), dtype=bool))
        return jax.vmap(self.norm)(x) @ self.embedding.weight.T


class ResNet(eqx.Module):
    convolutions: list
    norms: list
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jr.split(key, 4)
        self.convolutions = [
            eqx.nn.Conv2d(ins, 16, 3, padding=1, use_bias=False, key=key)
            for ins, key in zip((1, 16, 16), keys, strict=False)
        ]
        self.norms = [eqx.nn.BatchNorm(16, "batch", mode="batch") for _ in range(3)]
        self.head = eqx.nn.Linear(16, CLASSES, key=keys[3])

    def __call__(self, x, state):
        def layer(i, x):
            nonlocal state
            x, state = self.norms[i](self.convolutions[i](x), state)
            return x

        x = jax.nn.relu(layer(0, x))
        x = jax.nn.relu(x + layer(2, jax.nn.relu(layer(1, x))))
        return self.head(x.mean((1, 2)))


class LSTM(eqx.Module):
    embedding: eqx.nn.Embedding
    cell: eqx.nn.LSTMCell
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jr.split(key, 3)
        self.embedding = eqx.nn.Embedding(VOCABULARY, WIDTH, key=keys[0])
        self.cell = eqx.nn.LSTMCell(WIDTH, WIDTH, key=keys[1])
        self.head = eqx.nn.Linear(WIDTH, VOCABULARY, key=keys[2])

    def __call__(self, tokens):
        def step(carry, x):
            carry = self.cell(x, carry)
            return carry, carry[0]

        start = jnp.zeros(WIDTH), jnp.zeros(WIDTH)
        return jax.vmap(self.head)(jax.lax.scan(step, start, jax.vmap(self.embedding)(tokens))[1])


class ViT(eqx.Module):
    patches: eqx.nn.Conv2d
    token: jax.Array
    positions: jax.Array
    blocks: list
    head: eqx.nn.Linear

    def __init__(self, key):
        keys = jr.split(key, 5)
        self.patches = eqx.nn.Conv2d(1, WIDTH, 4, 4, key=keys[0])
        self.token, self.positions = jnp.zeros((1, WIDTH)), 0.02 * jr.normal(keys[1], (5, WIDTH))
        self.blocks = [Block(key) for key in keys[2:4]]
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=keys[4])

    def __call__(self, image):
        x = jnp.concatenate([self.token, self.patches(image).reshape(WIDTH, -1).T]) + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(x[0])


def text(key):
    return lopt.datasets.load("python-docs").sample(key, 32, length=LENGTH)


def digits(key):
    return lopt.datasets.load("digits").sample(key, 64)


def in_equinox(make, draw, key):
    model, state = eqx.nn.make_with_state(make)(key)

    def predict(model, batch, key):
        fresh = jax.tree.map(lambda x: x, state)  # A state can be used only once.
        apply = functools.partial(model, state=fresh) if make is ResNet else model
        return lopt.Categorical(jax.vmap(apply, axis_name="batch")(batch[0]), batch[1])

    return model, predict, draw


MODELS = {
    "Equinox GPT": functools.partial(in_equinox, GPT, text),
    "Equinox ResNet": functools.partial(in_equinox, ResNet, digits),
    "Equinox LSTM": functools.partial(in_equinox, LSTM, text),
    "Equinox ViT": functools.partial(in_equinox, ViT, digits),
}
