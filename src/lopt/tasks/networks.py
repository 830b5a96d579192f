"""The models of the built-in tasks.

Each takes one example, and its task maps it over the batch. They are made of Equinox's own layers,
as a user's model would be. Those that have an activation keep it in a field `activation`, which
`SampledActivation` can replace.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, final, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from lopt._internal.checks import check_choice
from lopt._internal.pickling import AbstractPicklable

ActivationName = Literal["relu", "leaky_relu", "elu", "gelu", "silu", "tanh", "sigmoid"]
BATCH_AXIS = "batch"


def activation_named(name: str) -> Callable:
    """The function in `jax.nn` that an `ActivationName` stands for."""
    return getattr(jax.nn, name)


def check_activation(name: str, activation: str) -> None:
    """Refuses an argument called `name` that is not an `ActivationName`."""
    check_choice(name, activation, get_args(ActivationName))


@final
class MLP(AbstractPicklable):
    """Dense layers on a flattened input. `sizes` runs from the input to the output.

    The activation follows every layer but the last and the one whose index is `linear_layer`.
    """

    layers: tuple[eqx.nn.Linear, ...]
    activation: Callable
    linear_layer: int | None = eqx.field(static=True)

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str,
        *,
        linear_layer: int | None = None,
        key: PRNGKeyArray,
    ):
        self.layers = _draw_layers(list(itertools.pairwise(sizes)), key)
        self.activation = activation_named(activation)
        self.linear_layer = linear_layer

    def __call__(self, x: Float[Array, "..."]) -> Float[Array, " out"]:
        x = x.ravel()
        for index, layer in enumerate(self.layers[:-1]):
            x = layer(x) if index == self.linear_layer else self.activation(layer(x))
        return self.layers[-1](x)


def _draw_layers(shapes: list[tuple[int, int]], key: PRNGKeyArray) -> tuple[eqx.nn.Linear, ...]:
    """A dense layer for each `(inputs, outputs)` in `shapes`.

    Layers of one shape are drawn together under `vmap`, since each draw is slow to compile.
    """
    keys = jr.split(key, len(shapes))
    layers = {}
    for shape in dict.fromkeys(shapes):
        places = [place for place, other in enumerate(shapes) if other == shape]
        draw = functools.partial(eqx.nn.Linear, *shape)
        stack = jax.vmap(draw)(key=keys[np.array(places)])
        for index, place in enumerate(places):
            layers[place] = jax.tree.map(operator.itemgetter(index), stack)
    return tuple(layers[place] for place in range(len(shapes)))


@final
class CNN(AbstractPicklable):
    """Padded 3 by 3 convolutions, then a dense layer. BatchNorm needs a `vmap` on `BATCH_AXIS`."""

    convolutions: tuple[eqx.nn.Conv2d, ...]
    norms: tuple[eqx.nn.BatchNorm, ...]
    head: eqx.nn.Linear
    activation: Callable

    def __init__(
        self,
        image_shape: Sequence[int],
        channels: Sequence[int],
        num_classes: int,
        *,
        stride: int,
        batch_norm: bool,
        activation: str,
        key: PRNGKeyArray,
    ):
        head_key, *keys = jr.split(key, 1 + len(channels))
        shapes = itertools.pairwise((image_shape[0], *channels))
        # BatchNorm would cancel a bias, leaving it with a gradient of pure rounding error.
        self.convolutions = tuple(
            eqx.nn.Conv2d(*shape, 3, stride, padding=1, use_bias=not batch_norm, key=key)
            for shape, key in zip(shapes, keys, strict=True)
        )
        self.norms = tuple(
            eqx.nn.BatchNorm(size, BATCH_AXIS, momentum=0.9, mode="batch")
            for size in (channels if batch_norm else ())
        )
        sides = [math.ceil(side / stride ** len(channels)) for side in image_shape[1:]]
        self.head = eqx.nn.Linear(channels[-1] * math.prod(sides), num_classes, key=head_key)
        self.activation = activation_named(activation)

    def __call__(
        self,
        x: Float[Array, "*channels height width"],
        state: eqx.nn.State | None = None,
        inference: bool = False,
    ) -> tuple[Float[Array, " classes"], eqx.nn.State | None]:
        x = x.reshape(-1, *x.shape[-2:])
        for convolution, norm in itertools.zip_longest(self.convolutions, self.norms):
            x = convolution(x)
            if norm is not None:
                # BatchNorm raises a float to the power of its integer counter.
                with jax.numpy_dtype_promotion("standard"):
                    x, state = norm(x, state, inference=inference)  # pyright: ignore[reportArgumentType]
            x = self.activation(x)
        return self.head(x.ravel()), state


@final
class TransformerBlock(eqx.Module):
    """Causal attention, then a dense network, each behind a LayerNorm and added to its input."""

    attention_norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    dense_norm: eqx.nn.LayerNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, width: int, heads: int, *, key: PRNGKeyArray):
        attention_key, up_key, down_key = jr.split(key, 3)
        self.attention_norm = eqx.nn.LayerNorm(width)
        self.attention = eqx.nn.MultiheadAttention(heads, width, key=attention_key)
        self.dense_norm = eqx.nn.LayerNorm(width)
        self.up = eqx.nn.Linear(width, 4 * width, key=up_key)
        self.down = eqx.nn.Linear(4 * width, width, key=down_key)

    def __call__(
        self, x: Float[Array, "length width"], activation: Callable
    ) -> Float[Array, "length width"]:
        normed = jax.vmap(self.attention_norm)(x)
        x = x + self.attention(normed, normed, normed, mask=jnp.tri(len(x), dtype=bool))
        return x + jax.vmap(lambda row: self.down(activation(self.up(self.dense_norm(row)))))(x)


@final
class Transformer(AbstractPicklable):
    """A decoder with learned positions, whose output layer is not tied to its embedding."""

    embedding: eqx.nn.Embedding
    positions: eqx.nn.Embedding
    blocks: tuple[TransformerBlock, ...]
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear
    activation: Callable

    def __init__(
        self,
        vocabulary: int,
        length: int,
        *,
        width: int,
        depth: int,
        heads: int,
        activation: str,
        key: PRNGKeyArray,
    ):
        embedding_key, positions_key, head_key, *keys = jr.split(key, 3 + depth)
        self.embedding = eqx.nn.Embedding(vocabulary, width, key=embedding_key)
        self.positions = eqx.nn.Embedding(length, width, key=positions_key)
        self.blocks = tuple(TransformerBlock(width, heads, key=key) for key in keys)
        self.norm = eqx.nn.LayerNorm(width)
        self.head = eqx.nn.Linear(width, vocabulary, key=head_key)
        self.activation = activation_named(activation)

    def __call__(self, tokens: Int[Array, " length"]) -> Float[Array, "length vocabulary"]:
        x = jax.vmap(self.embedding)(tokens) + jax.vmap(self.positions)(jnp.arange(len(tokens)))
        for block in self.blocks:
            x = block(x, self.activation)
        return jax.vmap(self.head)(jax.vmap(self.norm)(x))


@final
class TiedTransformer(AbstractPicklable):
    """A decoder as in GPT-2: its logits are products with the rows of its own embedding."""

    embedding: eqx.nn.Embedding
    positions: eqx.nn.Embedding
    blocks: tuple[TransformerBlock, ...]
    norm: eqx.nn.LayerNorm
    activation: Callable

    def __init__(
        self, vocabulary: int, length: int, *, width: int, depth: int, heads: int, key: PRNGKeyArray
    ):
        embedding_key, positions_key, *keys = jr.split(key, 2 + depth)
        self.embedding = eqx.nn.Embedding(
            weight=0.02 * jr.normal(embedding_key, (vocabulary, width))
        )
        self.positions = eqx.nn.Embedding(weight=0.02 * jr.normal(positions_key, (length, width)))
        self.blocks = tuple(_draw_gpt_block(width, heads, depth, key) for key in keys)
        self.norm = eqx.nn.LayerNorm(width)
        self.activation = jax.nn.gelu

    def __call__(self, tokens: Int[Array, " length"]) -> Float[Array, "length vocabulary"]:
        x = jax.vmap(self.embedding)(tokens) + jax.vmap(self.positions)(jnp.arange(len(tokens)))
        for block in self.blocks:
            x = block(x, self.activation)
        return jax.vmap(self.norm)(x) @ self.embedding.weight.T


def _draw_gpt_block(width: int, heads: int, depth: int, key: PRNGKeyArray) -> TransformerBlock:
    """A block with GPT-2's initial weights, and biases of zero.

    The layers that write to the residual stream start smaller, by √(2 `depth`), than those that
    read from it.
    """

    def weights_and_biases(block: TransformerBlock) -> list[Any]:
        attention = block.attention
        readers = attention.query_proj, attention.key_proj, attention.value_proj, block.up
        writers = attention.output_proj, block.down
        layers = readers + writers
        return [*(layer.weight for layer in layers), block.up.bias, block.down.bias]

    block = TransformerBlock(width, heads, key=key)
    # In the order of `weights_and_biases`: four readers, two writers and two biases.
    deviations = [0.02] * 4 + [0.02 / math.sqrt(2 * depth)] * 2 + [0.0] * 2
    keys = jr.split(key, len(deviations))
    drawn = [
        deviation * jr.normal(key, jnp.shape(old))  # pyright: ignore[reportArgumentType]
        for old, deviation, key in zip(weights_and_biases(block), deviations, keys, strict=True)
    ]
    return eqx.tree_at(weights_and_biases, block, drawn)


@final
class GRU(eqx.Module):
    """Stacked GRUs between an embedding and an output layer, each starting from a zero state."""

    embedding: eqx.nn.Embedding
    cells: tuple[eqx.nn.GRUCell, ...]
    head: eqx.nn.Linear

    def __init__(self, vocabulary: int, *, width: int, depth: int, key: PRNGKeyArray):
        embedding_key, head_key, *keys = jr.split(key, 2 + depth)
        self.embedding = eqx.nn.Embedding(vocabulary, width, key=embedding_key)
        self.cells = tuple(eqx.nn.GRUCell(width, width, key=key) for key in keys)
        self.head = eqx.nn.Linear(width, vocabulary, key=head_key)

    def __call__(self, tokens: Int[Array, " length"]) -> Float[Array, "length vocabulary"]:
        x = jax.vmap(self.embedding)(tokens)
        for cell in self.cells:
            x = _hidden_states(cell, x)
        return jax.vmap(self.head)(x)


def _hidden_states(
    cell: eqx.nn.GRUCell, inputs: Float[Array, "length width"]
) -> Float[Array, "length width"]:
    """Runs `cell` along a sequence from a zero state, and returns its state after each input."""

    def step(hidden: Array, x: Array) -> tuple[Array, Array]:
        hidden = cell(x, hidden)
        return hidden, hidden

    return jax.lax.scan(step, jnp.zeros_like(inputs[0]), inputs)[1]
