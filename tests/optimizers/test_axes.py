"""Tensors are read as their layers use them, in Equinox's, Linen's and NNX's layouts."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.random as jr
import pytest
from flax import nnx

from lopt.features.axes import leaf_layouts, matrix_shapes

pytestmark = pytest.mark.usefixtures("standard_promotion")


def matrices(make):
    """The stack shapes that are not vectors."""
    params = eqx.filter(eqx.filter_eval_shape(make), lambda x: isinstance(x, jax.ShapeDtypeStruct))
    return sorted(shape for shape in matrix_shapes(params) if min(shape[1:]) > 1)


def linen(module, *shape):
    return lambda: module.init(jr.key(0), jnp.zeros(shape))


def stacked(make):
    return lambda: eqx.filter_vmap(make)(jr.split(jr.key(0), 12))


def nnx_layer(cls, *arguments, **settings):
    return lambda key=0: cls(*arguments, **settings, rngs=nnx.Rngs(key))


def nnx_state(make):
    return lambda: nnx.state(make(), nnx.Param)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = nn.MultiHeadAttention(2, qkv_features=6, use_bias=False)(nn.RMSNorm()(x))
        return x * self.param("gain", nn.initializers.ones, (4,)), None


LAYERS = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
ATTENTION = [(1, 4, 24)] * 3 + [(1, 24, 4)]
nnx_attention = nnx_layer(nnx.MultiHeadAttention, 4, 4, 24, decode=False)

CASES = {
    "Equinox 1-D convolution": (lambda: eqx.nn.Conv1d(4, 2, 3, key=jr.key(0)), [(1, 2, 12)]),
    "Equinox oblong window": (lambda: eqx.nn.Conv2d(4, 2, (1, 7), key=jr.key(0)), [(1, 2, 28)]),
    "Equinox depthwise convolution": (
        lambda: eqx.nn.Conv2d(8, 8, 3, groups=8, key=jr.key(0)),
        [(1, 8, 9)],
    ),
    "Equinox stacked layers": (stacked(lambda key: eqx.nn.Linear(4, 5, key=key)), [(12, 5, 4)]),
    "Equinox stacked norms": (stacked(lambda key: eqx.nn.LayerNorm(6)), []),
    "Equinox stacked convolutions": (
        stacked(lambda key: eqx.nn.Conv1d(4, 2, 3, key=key)),
        [(12, 2, 12)],
    ),
    "Linen convolution": (linen(nn.Conv(8, (3, 3)), 1, 5, 5, 2), [(1, 18, 8)]),
    "Linen 1-D convolution": (linen(nn.Conv(8, (3,)), 1, 5, 4), [(1, 12, 8)]),
    "Linen depthwise convolution": (
        linen(nn.Conv(8, (3,), feature_group_count=8, use_bias=False), 1, 5, 8),
        [(1, 3, 8)],
    ),
    "Linen experts": (
        linen(nn.vmap(nn.Dense, in_axes=None, axis_size=9, **LAYERS)(5), 2, 4),
        [(9, 4, 5)],
    ),
    "Linen scanned blocks, with a gain of their own": (
        lambda: nn.scan(Block, length=7, **LAYERS)().init(jr.key(0), jnp.zeros((1, 2, 4)), None),
        [(7, 4, 6)] * 3 + [(7, 6, 4)],
    ),
    "Linen attention": (linen(nn.MultiHeadAttention(4, qkv_features=24), 1, 2, 4), ATTENTION),
    "Linen attention without biases": (
        linen(nn.MultiHeadAttention(4, qkv_features=24, use_bias=False), 1, 2, 4),
        ATTENTION,
    ),
    "Linen stacked layers": (
        stacked(lambda key: nn.Dense(5).init(key, jnp.zeros(4))),
        [(12, 4, 5)],
    ),
    "NNX 1-D convolution": (nnx_layer(nnx.Conv, 4, 8, 3, use_bias=False), [(1, 12, 8)]),
    "NNX attention": (nnx_attention, ATTENTION),
    "NNX attention's state": (nnx_state(nnx_attention), ATTENTION),
    "NNX stacked layers": (stacked(nnx_layer(nnx.Linear, 4, 5, use_bias=False)), [(12, 4, 5)]),
    "NNX stacked norms": (stacked(nnx_layer(nnx.LayerNorm, 6)), []),
}


@pytest.mark.parametrize("case", CASES)
def test_a_layer_is_read_as_its_inputs_by_its_outputs(case):
    make, expected = CASES[case]
    assert matrices(make) == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda: eqx.nn.Embedding(9, 4, key=jr.key(0)),
        lambda: nn.Embed(9, 4).init(jr.key(0), jnp.zeros(2, int)),
        nnx_state(nnx_layer(nnx.Embed, 9, 4)),
    ],
    ids=["Equinox", "Linen", "NNX"],
)
def test_an_embedding_is_a_table(make):
    (layout,) = leaf_layouts(eqx.filter_eval_shape(make)).values()
    assert layout.is_table and layout.stack_shape == (1, 9, 4)
