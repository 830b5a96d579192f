"""The operations that are replaced on a CPU give the results of those that they replace."""

import re

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax import lax

import lopt
from lopt.kfac.curvature.blocks import damped_inverse, gram_factor
from lopt.parallel import backend
from lopt.parallel.problems import map_problems
from lopt.parallel.rewriting import adapt_to_cpu

pytestmark = pytest.mark.skipif(not backend.on_cpu(), reason="Only a CPU has replacements.")


def invert(key):
    return damped_inverse(gram_factor(jr.normal(key, (3, 9, 4)), 100), jnp.ones(3), jnp.ones(3))


def draw_axes(key):
    return lopt.tasks.Quadratics(4, condition=10).sample(key).matrix


@pytest.mark.parametrize("function", [invert, draw_axes])
def test_a_cpu_never_hands_lapack_a_batch_which_could_deadlock(function, monkeypatch):
    def run():
        keys = jr.split(jr.key(0), 2)
        lowered = jax.jit(jax.vmap(function)).lower(keys)
        return batch_ranks(lowered), lowered.compile()(keys)

    ranks, looped = run()
    monkeypatch.setattr(backend, "on_cpu", lambda: False)
    other_ranks, batched = run()
    assert ranks == {"0"} and "0" not in other_ranks
    np.testing.assert_allclose(looped, batched, atol=1e-5)


def batch_ranks(lowered):
    return set(re.findall(r'num_batch_dims = "(\d)"', lowered.as_text()))


def nested(matrix):
    """Factorises inside a loop, a branch, a checkpoint and a gradient."""
    ones = jnp.ones(len(matrix))
    energy = jax.checkpoint(lambda matrix: ones @ jnp.linalg.solve(matrix, ones))

    def body(total, _):
        return total + lax.cond(total[0, 0] < 9, jax.grad(energy), jnp.zeros_like, matrix), None

    return lax.scan(body, jnp.zeros_like(matrix), length=2)[0]


def test_looping_over_matrices_gives_numpys_results_with_no_batch_left():
    factors = np.random.default_rng(0).normal(size=(2, 3, 4, 9)).astype(np.float32)
    matrices = factors @ factors.mT
    solved = np.linalg.inv(matrices).sum(-1)
    expected = [np.linalg.cholesky(matrices), -2 * solved[..., None] * solved[..., None, :]]

    batched = jax.vmap(jax.vmap(lambda matrix: [jnp.linalg.cholesky(matrix), nested(matrix)]))
    assert "2" in batch_ranks(jax.jit(batched).lower(matrices))
    lowered = jax.jit(adapt_to_cpu(batched)).lower(matrices)
    assert batch_ranks(lowered) == {"0"}
    for ours, theirs in zip(lowered.compile()(matrices), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        *(jnp.linalg.eig, jnp.linalg.eigh, jnp.linalg.pinv, jnp.linalg.qr, jnp.linalg.slogdet),
        *(lax.linalg.hessenberg, lax.linalg.schur, lax.linalg.tridiagonal, jax.scipy.linalg.expm),
        lambda x: jnp.linalg.slogdet(x, method="qr"),
        lambda x: jnp.linalg.qr(x, mode="raw"),
        lambda x: jax.scipy.linalg.qr(x, pivoting=True),
        lambda x: lax.linalg.householder_product(x, x[0]),
        lambda x: lax.linalg.ormqr(x, x[0], x),
        lambda x: lax.linalg.tridiagonal_solve(x[0], x[1], x[2], x),
    ],
)
def test_no_kind_of_factorisation_stays_batched(function, standard_promotion):
    looped = jax.jit(adapt_to_cpu(jax.vmap(function)))
    assert batch_ranks(looped.lower(np.ones((2, 4, 4), np.float32))) == {"0"}


def test_problems_that_are_vectorised_hand_lapack_no_batch():
    def invert_all(matrices):
        return map_problems(lambda _: lambda x: (None, jnp.linalg.inv(x)), None, matrices)[1]

    matrices = np.arange(1, 5, dtype=np.float32)[:, None, None] * np.eye(2, dtype=np.float32)
    lowered = jax.jit(invert_all).lower(matrices)
    assert batch_ranks(lowered) == {"0"}
    np.testing.assert_allclose(lowered.compile()(matrices), np.linalg.inv(matrices), rtol=1e-6)


def draw_many_ways(key):
    keys = jr.split(key, (2, 3))
    folded = jax.vmap(jax.vmap(jr.fold_in, (0, None)), (None, 0))(keys[0], jnp.arange(4))
    draws = jax.vmap(lambda key: jr.normal(key, (3, 5)))(keys[1]), jr.bits(jr.fold_in(key, 7))
    return jr.key_data(keys), jr.key_data(folded), *draws, jr.permutation(key, 9), jr.bits(key, 0)


@pytest.mark.heavy
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("partitionable", [True, False])
def test_random_numbers_are_those_of_jax(impl, partitionable):
    def draw(key):
        return *draw_many_ways(key), jr.bits(key, (3,), jnp.uint8)

    with jax.threefry_partitionable(partitionable):
        key = jr.key(2**31 - 5, impl=impl)
        ours, theirs = jax.jit(adapt_to_cpu(draw))(key), jax.jit(draw)(key)
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_a_random_draw_has_no_loop():
    assert "stablehlo.while" not in jax.jit(adapt_to_cpu(draw_many_ways)).lower(jr.key(0)).as_text()


def test_a_chain_of_splits_compiles_each_hash_once():
    def chain(key):
        draws = []
        for size in range(1, 9):
            key, other = jr.split(key)
            draws.append(jr.bits(other, size))
        return draws

    text = jax.jit(adapt_to_cpu(chain)).lower(jr.key(0)).compile().as_text()
    assert 0 < text.count(" shift-right-logical(") <= 16 * 20


@pytest.mark.parametrize(
    "layout", [("NCHW", "OIHW", "NCHW"), ("HNWC", "WOHI", "CWNH"), ("NCH", "OIH", "NHC")]
)
def test_every_convolution_of_a_gradient_gets_the_fast_layout_and_the_same_result(layout):
    def draw(letters, **sizes):
        shape = [sizes[letter] for letter in letters]
        return np.random.default_rng(0).normal(size=shape).astype(np.float32)

    images, kernel = draw(layout[0], N=3, C=4, H=7, W=6), draw(layout[1], O=6, I=2, H=3, W=2)
    strides = (2, 1)[: images.ndim - 2]

    def loss(images, kernel):
        options = {"dimension_numbers": layout, "feature_group_count": 2}
        return jnp.sin(lax.conv_general_dilated(images, kernel, strides, "SAME", **options)).sum()

    gradients = jax.vmap(jax.value_and_grad(loss, (0, 1)), (None, 0))
    arguments = images, np.stack([kernel, -kernel / 2])
    lowered = jax.jit(adapt_to_cpu(gradients)).lower(*arguments)
    layouts = set(re.findall(r"dim_numbers = (\S.*?\]->\[.*?\])", lowered.as_text()))
    assert {x.replace(" 1,", "") for x in layouts} == {"[b, 0, f]x[0, i, o]->[b, 0, f]"}
    for ours, theirs in zip(
        *map(jax.tree.leaves, (lowered.compile()(*arguments), gradients(*arguments))), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
