"""A GPT, a ResNet, an LSTM and a ViT, written as the users of Equinox and of Flax NNX write them.

Each builder in `MODELS` gives the parameters, a `predict` for K-FAC, and a way to draw a batch.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from flax import nnx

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


class FlaxBlock(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x, mask=None):
        x += self.attention(self.first(x), mask=mask)
        return x + self.dropout(self.down(nnx.gelu(self.up(self.second(x)))))


class FlaxGPT(nnx.Module):
    def __init__(self, rngs):
        self.embedding = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(2 * LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.List([FlaxBlock(rngs) for _ in range(2)])
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, tokens):
        x = self.embedding(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x, nnx.make_causal_mask(tokens))
        return self.embedding.attend(self.norm(x))


class FlaxResNet(nnx.Module):
    def __init__(self, rngs):
        self.convolutions = nnx.List(
            [nnx.Conv(ins, 16, (3, 3), use_bias=False, rngs=rngs) for ins in (1, 16, 16)]
        )
        # The last scale of a residual branch starts at zero, as in Flax's own example.
        starts = [nnx.initializers.ones, nnx.initializers.ones, nnx.initializers.zeros]
        self.norms = nnx.List([nnx.BatchNorm(16, scale_init=init, rngs=rngs) for init in starts])
        self.head = nnx.Linear(16, CLASSES, rngs=rngs)

    def __call__(self, images):
        def layer(i, x):
            return self.norms[i](self.convolutions[i](x))

        x = nnx.relu(layer(0, jnp.moveaxis(images, 1, -1)))
        x = nnx.relu(x + layer(2, nnx.relu(layer(1, x))))
        return self.head(x.mean((1, 2)))


class FlaxLSTM(nnx.Module):
    def __init__(self, rngs):
        self.embedding = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.rnn = nnx.RNN(nnx.OptimizedLSTMCell(WIDTH, WIDTH, rngs=rngs))
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.rnn(self.embedding(tokens)))


class FlaxViT(nnx.Module):
    def __init__(self, rngs):
        self.patches = nnx.Conv(1, WIDTH, (4, 4), 4, padding="VALID", rngs=rngs)
        self.token = nnx.Param(jnp.zeros((1, 1, WIDTH)))
        self.positions = nnx.Param(0.02 * jr.normal(rngs.params(), (1, 5, WIDTH)))
        self.blocks = nnx.List([FlaxBlock(rngs) for _ in range(2)])
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, images):
        x = self.patches(jnp.moveaxis(images, 1, -1)).reshape(len(images), -1, WIDTH)
        x = jnp.concatenate([jnp.tile(self.token[...], (len(x), 1, 1)), x], 1) + self.positions[...]
        for block in self.blocks:
            x = block(x)
        return self.head(x[:, 0])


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


def in_flax(make, draw, key):
    graph, params, rest = nnx.split(make(nnx.Rngs(key)), nnx.Param, ...)

    def predict(params, batch, key):
        return lopt.Categorical(nnx.merge(graph, params, rest, copy=True)(batch[0]), batch[1])

    return params, predict, draw


MODELS = {
    "Equinox GPT": functools.partial(in_equinox, GPT, text),
    "Equinox ResNet": functools.partial(in_equinox, ResNet, digits),
    "Equinox LSTM": functools.partial(in_equinox, LSTM, text),
    "Equinox ViT": functools.partial(in_equinox, ViT, digits),
    "Flax GPT": functools.partial(in_flax, FlaxGPT, text),
    "Flax ResNet": functools.partial(in_flax, FlaxResNet, digits),
    "Flax LSTM": functools.partial(in_flax, FlaxLSTM, text),
    "Flax ViT": functools.partial(in_flax, FlaxViT, digits),
}
