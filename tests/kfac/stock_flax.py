"""The models of `stock.py`, written as the users of Flax NNX write them."""

import functools

import jax.numpy as jnp
import jax.random as jr
from flax import nnx

import lopt
from tests.kfac.stock import CLASSES, LENGTH, VOCABULARY, WIDTH, digits, text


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


def in_flax(make, draw, key):
    graph, params, rest = nnx.split(make(nnx.Rngs(key)), nnx.Param, ...)

    def predict(params, batch, key):
        return lopt.Categorical(nnx.merge(graph, params, rest, copy=True)(batch[0]), batch[1])

    return params, predict, draw


MODELS = {
    "Flax GPT": functools.partial(in_flax, FlaxGPT, text),
    "Flax ResNet": functools.partial(in_flax, FlaxResNet, digits),
    "Flax LSTM": functools.partial(in_flax, FlaxLSTM, text),
    "Flax ViT": functools.partial(in_flax, FlaxViT, digits),
}
