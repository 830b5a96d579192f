"""Tensors are read as their layers use them, in Equinox's, Linen's and NNX's layouts."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.random as jr
import pytest
from flax import nnx

from lopt.optimizers.axes import read_matrices

pytestmark = pytest.mark.usefixtures("standard_promotion")


def matrices(make):
    """The readings that are not vectors."""
    params = eqx.filter(eqx.filter_eval_shape(make), lambda x: isinstance(x, jax.ShapeDtypeStruct))
    return sorted(reading for reading in read_matrices(params) if min(reading[1:]) > 1)


def linen(module, *shape):
    return lambda: module.init(jr.key(0), jnp.zeros(shape))


def stacked(make):
    return lambda: eqx.filter_vmap(make)(jr.split(jr.key(0), 12))


def nnx_layer(cls, *arguments, **settings):
    return lambda key=0: cls(*arguments, **settings, rngs=nnx.Rngs(key))


def nnx_state(make):
    return lambda: nnx.state(make(), nnx.Param)


ATTENTION = [(1, 4, 24)] * 3 + [(1, 24, 4)]
nnx_attention = nnx_layer(nnx.MultiHeadAttention, 4, 4, 24, decode=False)

CASES = {
    "Equinox 1-D convolution": (lambda: eqx.nn.Conv1d(4, 2, 3, key=jr.key(0)), [(1, 2, 12)]),
    "Equinox oblong window": (lambda: eqx.nn.Conv2d(4, 2, (1, 7), key=jr.key(0)), [(1, 2, 28)]),
    "Equinox stacked layers": (stacked(lambda key: eqx.nn.Linear(4, 5, key=key)), [(12, 5, 4)]),
    "Equinox stacked norms": (stacked(lambda key: eqx.nn.LayerNorm(6)), []),
    "Equinox stacked convolutions": (
        stacked(lambda key: eqx.nn.Conv1d(4, 2, 3, key=key)),
        [(12, 2, 12)],
    ),
    "Linen convolution": (linen(nn.Conv(8, (3, 3)), 1, 5, 5, 2), [(1, 18, 8)]),
    "Linen 1-D convolution": (linen(nn.Conv(8, (3,)), 1, 5, 4), [(1, 12, 8)]),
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
