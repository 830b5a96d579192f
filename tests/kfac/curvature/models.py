"""Small models that use their parameters in every way that K-FAC knows, and in some others."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax import lax

import lopt

KEY = jr.key(0)
BATCH = 3


class Case(NamedTuple):
    """`blocks` has a letter for each leaf or part: Kronecker, its bias, Diagonal or Generic."""

    params: Any
    apply: Callable  # to one example
    x: Any
    blocks: str

    def outputs(self, params, x):
        return jax.vmap(lambda x: self.apply(params, x))(x)

    def predict(self, params, batch, key):
        return lopt.Normal(self.outputs(params, batch[0]), batch[1], variance=1.0)

    @property
    def batch(self):
        shape = eqx.filter_eval_shape(self.outputs, self.params, self.x).shape
        return self.x, normal(*shape, seed=99)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape))


def tokens(*shape, size):
    return jnp.asarray(np.random.default_rng(0).integers(size, size=shape), jnp.int32)


def drawn(make):
    """The module that `make(key)` builds, with NumPy's numbers: JAX's compile for every shape."""
    shapes = eqx.filter_eval_shape(make, KEY)
    arrays, static = eqx.partition(shapes, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    leaves, structure = jax.tree.flatten(arrays)
    leaves = [normal(*x.shape, seed=i) / 2 for i, x in enumerate(leaves)]
    return eqx.combine(jax.tree.unflatten(structure, leaves), static)


def linear(ins, outs, **options):
    return drawn(lambda key: eqx.nn.Linear(ins, outs, key=key, **options))


def call(model, x):
    return model(x)


def mlp():
    model = drawn(lambda key: eqx.nn.MLP(4, 2, 5, 1, jnp.tanh, key=key))
    return Case(model, call, normal(BATCH, 4), "KbKb")


def all_sizes_equal():
    def apply(model, x):
        return model[2](model[1](jnp.tanh(model[0](x))))

    model = linear(3, 3), drawn(lambda key: eqx.nn.LayerNorm(3)), linear(3, 3)
    return Case(model, apply, normal(3, 3), "KbDDKb")


def plain_function():
    def apply(p, x):
        return jnp.tanh(x @ p[0] + p[1]) @ p[2] + p[3]

    return Case([normal(4, 5), normal(5), normal(5), normal()], apply, normal(BATCH, 4), "KbKb")


def convolution():
    def make(key):
        return eqx.nn.Conv2d(4, 6, (3, 2), (2, 1), ((1, 2), (0, 1)), (1, 2), groups=2, key=key)

    return Case(drawn(make), call, normal(BATCH, 4, 5, 4), "Kb")


def transposed_convolution():
    model = drawn(lambda key: eqx.nn.ConvTranspose1d(2, 3, 3, stride=2, padding=1, key=key))
    return Case(model, call, normal(BATCH, 2, 4), "Kb")


def channels_last():
    def apply(p, x):
        layout = ("NHWC", "HWIO", "NHWC")
        padding = ((-1, 1), (1, 0))
        y = lax.conv_general_dilated(x[None], p[0], (1, 2), padding, None, None, layout, 2)
        return y + p[1].reshape(1, 1, 1, -1)

    return Case([normal(2, 3, 1, 4), normal(4)], apply, normal(BATCH, 4, 5, 2), "Kb")


def norms():
    def make(key):
        return eqx.nn.GroupNorm(2, 4), eqx.nn.LayerNorm(3), eqx.nn.RMSNorm(3), eqx.nn.PReLU()

    def apply(model, x):
        return jax.vmap(lambda x: model[3](model[2](model[1](x))))(model[0](x))

    return Case(drawn(make), apply, normal(BATCH, 4, 3), "DDDDDDD")


def embedding():
    def apply(model, x):
        return jax.vmap(model[1])(jax.vmap(model[0])(x))

    model = drawn(lambda key: eqx.nn.Embedding(7, 3, key=key)), linear(3, 2)
    return Case(model, apply, tokens(BATCH, 4, size=7), "KKb")


def plain_lookups():
    def apply(p, x):
        # Token 5 is beyond the second table: it reads zeros, and trains nothing.
        return p[0][x] * jnp.take(p[1], x, axis=1, fill_value=0).T + p[2][x][:, None]

    x = tokens(BATCH, 4, size=6).at[0, 0].set(5)
    return Case([normal(6, 2), normal(2, 5), normal(6)], apply, x, "KKK")


def attention():
    model = drawn(lambda key: eqx.nn.MultiheadAttention(2, 4, use_value_bias=True, key=key))
    return Case(model, lambda model, x: model(x, x, x), normal(BATCH, 5, 4), "KKKbK")


def einsum_heads():
    def apply(p, x):
        heads = jnp.tanh(jnp.einsum("td,dhk->thk", x, p[0]) + p[1][None])
        return jnp.einsum("thk,hok->oh", heads, p[2])

    params = [normal(4, 2, 3), normal(2, 3), normal(2, 5, 3)]
    return Case(params, apply, normal(BATCH, 2, 4), "KbK")


def gru():
    def apply(cell, x):
        return lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(3), x)[0]

    cell = drawn(lambda key: eqx.nn.GRUCell(2, 3, key=key))
    return Case(cell, apply, normal(BATCH, 4, 2), "KKbD")


def stacked_scan():
    def make(key):
        def layer(key):
            return eqx.nn.Linear(4, 4, key=key), eqx.nn.LayerNorm(4)

        return eqx.filter_vmap(layer)(jr.split(key, 2))

    def apply(layers, x):
        return lax.scan(lambda h, layer: (layer[1](layer[0](h)), None), x, layers, reverse=True)[0]

    return Case(drawn(make), apply, normal(BATCH, 4), "KbDD")


def nested_scans():
    def apply(p, x):
        def layer(h, w):
            return lax.scan(lambda c, x: (jnp.tanh(w @ c + x), c + x), h[0], h)[1], None

        return lax.scan(layer, x, p)[0]

    return Case(normal(2, 3, 3), apply, normal(BATCH, 4, 3), "K")


def ensemble():
    def apply(p, x):
        return jax.vmap(lambda table, w, x: jnp.tanh(table[x] @ w))(*p, x)

    return Case([normal(2, 5, 3), normal(2, 3, 4)], apply, tokens(BATCH, 2, 4, size=5), "KK")


def used_twice():
    return Case(linear(4, 4), lambda f, x: f(jnp.tanh(f(x))), normal(BATCH, 4), "Kb")


def under_jit():
    apply = eqx.filter_jit(lambda f, x: jnp.tanh(f(x)))
    return Case(linear(4, 4), lambda f, x: apply(f, apply(f, x)), normal(BATCH, 4), "Kb")


def under_remat():
    return Case(linear(4, 2), eqx.filter_checkpoint(call), normal(BATCH, 4), "Kb")


def custom_derivatives():
    @jax.custom_vjp
    def product(w, x):
        return w @ x

    @jax.custom_vjp
    def scale(s, x):
        return s * x

    product.defvjp(lambda w, x: (w @ x, (w, x)), lambda r, g: (jnp.outer(g, r[1]), g @ r[0]))
    scale.defvjp(lambda s, x: (s * x, (s, x)), lambda r, g: (g * r[1], g * r[0]))
    params = [normal(2, 4), normal(2)]
    return Case(params, lambda p, x: scale(p[1], product(p[0], x)), normal(BATCH, 4), "KG")


def under_cond():
    def apply(model, x):
        return model[1](lax.cond(jnp.array(True), lambda: model[0](x), lambda: x))

    return Case((linear(4, 4), linear(4, 2)), apply, normal(BATCH, 4), "GGKb")


def unmerged_biases():
    def apply(p, x):
        shared = p[0] @ x  # It has a second consumer.
        across = (p[2] @ jnp.outer(x, x)[:, :2]) + p[3][None]  # The bias runs along the rows.
        uneven = p[4] @ jnp.tanh(p[4] @ x + p[5])  # Only one use has it.
        return jnp.concatenate([(shared + p[1]) * shared, across.ravel(), uneven])

    params = [normal(2, 4), normal(2), normal(2, 4, seed=1), normal(2), normal(4, 4), normal(4)]
    return Case(params, apply, normal(BATCH, 4), "KDKDKD")


def dead_ends():
    def apply(p, x):
        def step(carry, x):
            return (jnp.tanh(p[0] @ carry[0] + x), carry[1] + jnp.sum(p[0] ** 2)), None

        jnp.linalg.norm(p[0])
        h, _ = lax.scan(step, (x[0], jnp.zeros(())), x)[0]
        return h / lax.stop_gradient(jnp.abs(p[0]).max())

    return Case([normal(2, 2), normal(3)], apply, normal(BATCH, 4, 2), "KG")


def multiples():
    def apply(p, x):
        hidden = (p[1] * 0.5).T @ (p[0] / 3)[x] + 2 * p[2]
        return jnp.tanh(hidden) * (p[3] * jnp.exp(p[4]) / 7)

    params = [normal(5, 3), normal(3, 2), normal(2), normal(2, seed=1), normal()]
    return Case(params, apply, tokens(BATCH, size=5), "KKbDG")


def tied_embedding():
    return Case(normal(5, 3), lambda table, x: table[x] @ table.T, tokens(BATCH, 2, size=5), "K")


def scales_that_meet_the_batch_later():
    def apply(p, x):
        def step(h, scale):
            return jnp.tanh(h * (1 + scale) * (1 + p[3])), None

        as_batch_norm = x * (normal(4) * p[0])[None] + p[1][None]
        with_slices = as_batch_norm[0, :2] * (2 * (1 + p[4]))[1:3]
        return jnp.concatenate([lax.scan(step, as_batch_norm[1], p[2])[0], with_slices])

    params = [normal(4, seed=1), normal(4, seed=2), normal(2, 4), normal(4, seed=3), normal(3)]
    return Case(params, apply, normal(BATCH, 2, 4), "DDDDD")


def concatenated():
    def apply(p, x):
        def step(h, x):
            gates = jnp.concatenate([x, h]) @ jnp.concatenate(p[:2], 1) + jnp.hstack(p[2:4])
            return jnp.tanh(gates[:3]) * jax.nn.sigmoid(gates[3:]), None

        return jnp.stack(p[4:]) @ lax.scan(step, jnp.zeros(3), x)[0]

    params = [normal(*shape, seed=i) for i, shape in enumerate([(5, 3)] * 2 + [(3,)] * 4)]
    return Case(params, apply, normal(BATCH, 4, 2), "KKbbKK")


def indexed():
    def apply(p, x):
        for w, b in zip(p[0], jnp.unstack(p[1]), strict=True):
            x = jnp.tanh(w @ x + b)
        return p[2][jnp.array(-1)] @ x

    return Case([normal(2, 3, 3), normal(2, 3), normal(2, 4, 3)], apply, normal(BATCH, 3), "KKbbKG")


def indexed_in_loops():
    def apply(p, x):
        x = lax.fori_loop(0, 2, lambda i, h: jnp.tanh(p[0][i] @ h + p[1][i]), x)
        return lax.scan(lambda h, i: (jnp.tanh(h @ p[2][:, 2 - i]), None), x, jnp.arange(3))[0]

    return Case([normal(2, 3, 3), normal(2, 3), normal(3, 3, 3)], apply, normal(BATCH, 3), "KbK")


def fused_projections():
    def apply(p, x):
        def layer(h, w):
            first, second = jnp.split(w, 2, axis=1)
            return jnp.tanh(h @ first) @ second, None

        return p[1].T[::2] @ jnp.tanh(p[1].T[1::2] @ lax.scan(layer, x, p[0])[0])

    return Case([normal(2, 3, 6), normal(3, 6)], apply, normal(BATCH, 3), "KKKK")


def class_token_and_positions():
    def apply(p, x):
        tokens = jnp.concatenate([jnp.tile(p[0], (2, 1)), x])
        return jnp.tanh(tokens + p[1][:5]) * p[1][2:7]

    return Case([normal(1, 4), normal(8, 4)], apply, normal(BATCH, 3, 4), "DD")


def checkpoints_within_a_scan():
    def apply(p, x):
        @jax.checkpoint
        def layer(h, p):
            inner = jax.checkpoint(lambda h: jnp.tanh(p[0] @ h + p[1]), prevent_cse=False)
            return inner(h) * p[2], None

        return lax.scan(layer, x, p)[0]

    return Case(
        [normal(2, 3, 3), normal(2, 3), normal(2, 3, seed=1)], apply, normal(BATCH, 3), "KbD"
    )


CASES = [
    mlp,
    all_sizes_equal,
    plain_function,
    convolution,
    transposed_convolution,
    channels_last,
    norms,
    embedding,
    plain_lookups,
    attention,
    einsum_heads,
    gru,
    stacked_scan,
    nested_scans,
    ensemble,
    used_twice,
    under_jit,
    under_remat,
    custom_derivatives,
    under_cond,
    unmerged_biases,
    dead_ends,
    multiples,
    tied_embedding,
    scales_that_meet_the_batch_later,
    concatenated,
    indexed,
    indexed_in_loops,
    fused_projections,
    class_token_and_positions,
    checkpoints_within_a_scan,
]
