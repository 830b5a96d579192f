"""The architecture of the pretrained optimizer, against plain NumPy, and what it promises."""

import math

import equinox as eqx
import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lopt
from lopt._pretrained.retired.muon_controller import (
    init_factors,
    normalise,
    orthogonalise,
    rms,
    update_factors,
    whiten,
)
from lopt.features.axes import as_matrices
from tests.optimizers.support import array, assert_close, draw, perturb_weights, replay
from tests.pretrained.retired import plain_muon

# A vector; two dense factors; and a long side, whose factor is diagonal.
SHAPES, STEPS = [(6,), (5, 7), (20, 4)], 24


def recorded(scale=1.0):
    """Gradients that share a direction, and whose size rises and then falls."""
    sizes = np.exp(3 * np.sin(np.arange(STEPS) / 5))
    pairs = zip(draw(SHAPES, 1), draw(SHAPES, 2, STEPS), strict=True)
    return [array(scale * ((np.asarray(a) + np.asarray(b)).T * sizes).T) for a, b in pairs]


def run(optimizer, grads=None, num_steps=STEPS, params=None):
    params = params or draw(SHAPES, 0, scale=0.2)
    return replay(optimizer, params, grads or recorded(), num_steps=array(num_steps, np.int32))


def run_in_numpy(rule, num_steps, params=None):
    pairs = zip(params or draw(SHAPES, 0, scale=0.2), recorded(), strict=True)
    return [np.stack([*rule(np.float64(p), np.float64(g), num_steps)]) for p, g in pairs]


@pytest.mark.parametrize("scale", [0.2, 0], ids=["drawn", "zero-initialised"])
def test_zero_weights_are_the_starting_rule(scale):
    params = draw(SHAPES, 0, scale=scale)
    expected = run_in_numpy(plain_muon.starting_rule, STEPS, params)
    assert_close(run(lopt.MuonController(), params=params), expected, 2e-4)


@pytest.mark.parametrize("num_steps", [10, STEPS, 700, 100_000])
@pytest.mark.parametrize(
    "make", [lambda: lopt.pretrained("v1"), lambda: perturb_weights(lopt.pretrained("v1"), 0.2)]
)
def test_other_weights_give_the_learned_rule(make, num_steps):
    weights = np.float64(make().weights)
    expected = run_in_numpy(
        lambda *arguments: plain_muon.learned_rule(weights, *arguments), num_steps
    )
    assert_close(run(make(), num_steps=num_steps), expected, 1e-3)


@pytest.mark.parametrize("scale", [1e-25, 1e-6, 3.0, 1e25])
def test_the_scale_of_the_loss_changes_nothing(scale):
    assert_close(run(lopt.pretrained("v1"), recorded(scale)), run(lopt.pretrained("v1")), 1e-3)


def test_a_tensor_without_gradients_stays_where_it_is():
    assert not any(np.any(update) for update in run(lopt.pretrained("v1"), recorded(0)))


def test_past_the_end_the_steps_stay_small_and_go_downhill():
    for updates, grads in zip(run(lopt.pretrained("v1"), num_steps=8), recorded(), strict=True):
        updates, grads = (np.asarray(x).reshape(STEPS, -1) for x in (updates, grads))
        sizes = np.linalg.norm(updates, axis=1)
        assert (sizes[8:] > sizes[7] / 4).all() and (sizes[8:] < 4 * sizes[7]).all()
        assert np.sum(updates[8:] * grads[8:]) < 0


def test_step_scale_multiplies_the_update_and_weight_decay_is_decoupled():
    params, changed = (
        draw(SHAPES, 0, scale=0.2),
        lopt.pretrained("v1", step_scale=3, weight_decay=0.5),
    )
    for param, plain, ours in zip(params, run(lopt.pretrained("v1")), run(changed), strict=True):
        param, plain = np.asarray(param), np.asarray(plain)[0]
        assert_close(ours[0], 3 * (plain - 0.5 * plain_muon.rms(plain) * param), 1e-4)


@pytest.mark.heavy
def test_equinoxs_layouts_and_flaxs_get_the_same_updates():
    shapes = [(5, 7), (4, 2, 3, 3), (2, 5, 7)]

    def as_flax(leaves, lead=()):
        axes = [(1, 0), (2, 3, 1, 0), (0, 2, 1)]
        orders = [(*lead, *(len(lead) + axis for axis in order)) for order in axes]
        return [array(np.transpose(x, order)) for x, order in zip(leaves, orders, strict=True)]

    params, grads = draw(shapes, 0, scale=0.2), draw(shapes, 1, STEPS)
    ours = run(lopt.pretrained("v1"), grads, params=params)
    theirs = run(lopt.pretrained("v1"), as_flax(grads, [0]), params=as_flax(params))
    assert_close(theirs, as_flax(ours, [0]), 1e-3)

    # A kernel is one matrix, and each layer of a stack is one.
    weights = np.float64(lopt.pretrained("v1").weights)
    for leaf, pick in (1, lambda x: x.reshape(*x.shape[:-3], 18)), (2, lambda x: x[..., 1, :, :]):
        param, grad = (pick(np.float64(x[leaf])) for x in (params, grads))
        expected = np.stack([*plain_muon.learned_rule(weights, param, grad, STEPS)])
        assert_close(pick(np.asarray(ours[leaf])), expected, 1e-3)


@pytest.mark.parametrize(
    ("shape", "matrices"),
    [
        ((), (1, 1, 1)),
        ((16, 1, 1), (1, 16, 1)),  # the bias of Equinox's convolution
        ((50_000, 64), (1, 50_000, 64)),
        ((16, 8, 5), (1, 16, 40)),  # Equinox's kernels
        ((8, 16, 5), (1, 8, 80)),
        ((16, 1, 3, 3), (1, 16, 9)),
        ((3, 16, 3, 3), (1, 3, 144)),
        ((16, 8, 1, 7), (1, 16, 56)),
        ((768, 3, 16, 16), (1, 768, 768)),
        ((16, 8, 3, 3, 3), (1, 16, 216)),
        ((3, 3, 1, 16), (1, 9, 16)),  # Flax's kernels
        ((3, 3, 8, 8), (1, 72, 8)),
        ((1, 1, 8, 16), (1, 8, 16)),
        ((16, 16, 3, 768), (1, 768, 768)),
        ((64, 4, 16), (1, 64, 64)),  # Flax's attention, in and out
        ((4, 16, 64), (4, 16, 64)),
        ((12, 64, 256), (12, 64, 256)),  # stacked layers
        ((12, 64, 4, 16), (12, 64, 64)),
        ((12, 16, 8, 3, 3), (12, 16, 72)),
        ((12, 3, 3, 8, 16), (12, 72, 16)),
    ],
)
def test_common_shapes_are_read_as_the_expected_matrices(shape, matrices):
    assert as_matrices(shape) == matrices


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5).map(tuple))
def test_the_state_is_at_most_four_numbers_a_parameter(shape):
    count, rows, columns = as_matrices(shape)
    assert count * rows * columns == math.prod(shape)
    param = jax.ShapeDtypeStruct(shape, jnp.float32)
    state = jax.eval_shape(lambda p: lopt.MuonController().init(p, num_steps=9), param)
    # Only a lone number is outweighed by the four readings that every tensor has.
    assert sum(x.size for x in jax.tree.leaves(state.tensors)) <= max(4 * param.size, 6 * count)


@pytest.mark.parametrize("shape", [(48, 48), (32, 512), (512, 32)])
def test_orthogonalising_is_accurate_across_six_decades_of_singular_values(shape):
    u, _, vt = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    matrix = u * np.logspace(0, -6, min(shape)) @ vt
    assert_close(jax.jit(orthogonalise)(array(matrix)), plain_muon.newton_schulz(matrix), 0.02)


def test_the_derivative_of_normalising_is_the_plain_one_but_at_zero():
    x, tangent = draw([(3, 4), (3, 4)], 0)
    plain = jax.jvp(lambda x: x / jnp.sqrt(jnp.mean(x**2)), [x], [tangent])
    assert_close(jax.jvp(normalise, [x], [tangent]), plain)
    assert not np.any(jax.jvp(normalise, [0 * x], [tangent])[1])


def test_strong_whitening_is_the_inverse_cube_root_of_the_covariance():
    generator = np.random.default_rng(0)
    axes, variances = np.linalg.qr(generator.normal(size=(4, 4)))[0], np.array([1, 8, 27, 64])
    grads = axes * np.sqrt(variances) @ generator.normal(size=(4000, 4, 64))

    def step(factors, grad):
        white = whiten(factors, grad)
        settings = array(0.01), array(200), array(0)
        return update_factors(factors, white / rms(white), *settings), None

    left, right = eqx.filter_jit(jax.lax.scan)(step, init_factors(4, 64), array(grads))[0]
    found = axes.T @ np.asarray(left) @ axes
    np.testing.assert_allclose(found / found[0, 0], np.diag([1, 1 / 2, 1 / 3, 1 / 4]), atol=0.03)
    np.testing.assert_allclose(right, 1, atol=1e-4)


def test_every_product_asks_for_full_precision_and_so_does_its_derivative():
    params = draw([*SHAPES, (6, 6)], 0)

    def size_of_update(optimizer):
        updates, _ = optimizer.update(params, optimizer.init(params, num_steps=9), params)
        return sum(jnp.sum(update**3) for update in updates)

    def products(jaxpr):
        yield from (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "dot_general")
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from products(inner)

    found = list(
        products(jax.make_jaxpr(jax.value_and_grad(size_of_update))(lopt.pretrained("v1")).jaxpr)
    )
    assert len(found) > 20
    assert {eqn.params["precision"] for eqn in found} == {(jax.lax.Precision.HIGHEST,) * 2}
