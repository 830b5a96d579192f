"""The parts that users build optimizers from."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lopt import features
from tests.optimizers.support import array, assert_close, draw, signature

LOSSES = features.LossFeatures((0.5, 0.9))
curves = st.lists(st.integers(-1000, 1000), min_size=6, max_size=6)


@jax.jit
def describe(losses):
    return jax.lax.scan(lambda h, loss: LOSSES.update(h, loss)[::-1], LOSSES.init(), losses)[1]


def test_loss_features_match_a_worked_example():
    # After 8, 4, 2 the means are (4, 14/3), and the spreads (3, 8/3).
    expected = [
        [0, 0, 0, 0],
        [np.tanh(-4 / 2), np.tanh(-4 / 2), 0, -4 / 12],
        [np.tanh(-4 / 3), np.tanh(-4 / (8 / 3)), np.tanh((4 - 14 / 3) / (8 / 3)), -6 / 10],
    ]
    described = np.asarray(describe(array([8, 4, 2, 0, 0, 0])))
    assert described.shape[1] == LOSSES.size
    np.testing.assert_allclose(described[:3], expected, atol=1e-6)


@given(curves, st.sampled_from([2.0**-12, 2.0**40]))
def test_loss_features_are_bounded_and_ignore_the_scale(curve, scale):
    described = np.asarray(describe(array(curve)))
    assert np.abs(described).max() <= 1
    np.testing.assert_allclose(describe(array(np.multiply(curve, scale))), described, atol=1e-4)


@given(curves, st.integers(0, 5), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_loss_features_skip_a_loss_that_is_not_finite(curve, position, bad):
    with_bad_loss = np.asarray(describe(array(np.insert(np.float32(curve[:5]), position, bad))))
    assert not with_bad_loss[position].any()
    without = np.asarray(describe(array(curve)))[:5]
    np.testing.assert_array_equal(np.delete(with_bad_loss, position, axis=0), without)


def test_progress_features_cross_zero_at_their_fractions():
    fractions = np.array([0.03, 0.1, 0.2, 0.4, 0.6, 0.8, 0.9, 1])
    progress = jax.jit(features.progress_features)(array(80, np.int32), 200)
    assert_close(progress, np.tanh(10 * (0.4 - fractions)))


def test_tensor_statistics_match_a_worked_example():
    grad, opposite, across = array([[3, 4]]), array([[-30, -40]]), array([[4, -3]])
    rms = np.sqrt(12.5)
    expected = [*np.log([rms, 10 * rms, rms]) / 10, -1, 0, np.log(2) / 10, 1]
    assert_close(jax.jit(features.tensor_statistics)(grad, [opposite, across]), np.array(expected))


def test_factored_moments_are_exact_when_the_squared_gradient_has_rank_one():
    grad = np.outer([1, -2, 5], [0.1, 3, -1, 2])
    factored = features.FactoredMoments([0.75])

    @jax.jit
    def precondition(grad):
        rows, columns = factored.preconditioner(factored.update(factored.init(grad), grad))
        return rows * columns

    assert_close(precondition(array(grad)), 1 / np.sqrt(0.25 * grad[None] ** 2))


@pytest.mark.parametrize("decays", [[], [1.0], [0.9, -0.1], [float("nan")]])
@pytest.mark.parametrize("cls", [features.Momenta, features.FactoredMoments, features.LossFeatures])
def test_bad_decays_are_refused(cls, decays):
    with pytest.raises(ValueError, match="`decays` must be"):
        cls(decays)


def test_each_tensor_gets_its_own_gradient_state_and_update():
    shapes = [(2,), (3, 1), (2,), (), (2,)]
    params, grads = draw(shapes, 0), draw(shapes, 1)
    grads[2] = None

    @jax.jit
    def step(grads, params):
        states = features.init_tensors(lambda p: 10 * p, params)
        return features.update_tensors(lambda g, s, p: (g + s * p, s), grads, states, params)[0]

    pairs = jax.device_get(list(zip(grads, params, strict=True)))
    assert_close(step(grads, params), [None if g is None else g + 10 * p * p for g, p in pairs])


def test_a_rule_is_traced_once_for_each_shape():
    params, traced_shapes = draw([(2,), (3, 1)] * 50, 0), []

    def rule(grad, state, param):
        traced_shapes.append(grad.shape)
        return grad, state

    updates, _ = jax.eval_shape(lambda p: features.update_tensors(rule, p, [None] * 2, p), params)
    assert signature(updates) == signature(params)
    assert len(traced_shapes) == 2
