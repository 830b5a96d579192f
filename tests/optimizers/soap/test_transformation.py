"""`lopt.soap`, against plain NumPy and against what it reduces to."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lopt
from lopt.optimizers.soap import eigenbases
from tests.optimizers.soap import plain_soap
from tests.optimizers.support import array, assert_close, draw, replay

STEPS = 32


def correlated(shape, steps=STEPS):
    """Gradients whose rows and columns are both correlated."""
    left, noise, right = (
        np.float64(x) for x in draw([(shape[0],) * 2, (steps, *shape), (shape[1],) * 2], 3)
    )
    return left @ noise @ right


@pytest.mark.parametrize(
    ("settings", "plain"),
    [
        ({}, {}),
        ({"b1": 0.5, "b2": 0.9, "refresh_every": 3}, {"b1": 0.5, "b2": 0.9, "period": 3}),
        ({"max_side": 6}, {"max_side": 6}),
    ],
)
def test_it_follows_the_plain_algorithm(settings, plain):
    grads = [correlated((5, 7)), correlated((9, 4))]
    ours = replay(
        lopt.FromOptax(lopt.soap(0.1, **settings)),
        draw([(5, 7), (9, 4)], 0),
        list(map(array, grads)),
    )
    assert_close(ours, [-0.1 * np.stack([*plain_soap.soap(x, **plain)]) for x in grads], 1e-3)


def test_with_nothing_rotated_it_is_adamw():
    shapes, rate = [(5, 7), (4,), ()], optax.linear_schedule(0.1, 0.01, STEPS)
    shared = {"b2": 0.9, "eps": 0.1, "weight_decay": 0.3, "mask": [True, False, True]}
    ours, theirs = (
        replay(lopt.FromOptax(x), draw(shapes, 0), draw(shapes, 1, STEPS))
        for x in (lopt.soap(rate, max_side=0, **shared), optax.adamw(rate, **shared))
    )
    assert_close(ours, theirs)


def test_the_bases_find_the_eigenvectors_of_a_kronecker_covariance():
    generator = np.random.default_rng(0)
    left, right = (np.linalg.qr(generator.normal(size=(n, n))).Q for n in (4, 3))
    deviations = np.outer([27, 9, 3, 1], [16, 4, 1])
    grads = left @ (deviations * generator.normal(size=(1500, 4, 3))) @ right.T

    def step(moments, inputs):
        rotated = eigenbases.rotate(moments, inputs[0])
        moments = eigenbases.update_second_moments(moments, rotated, array(0.998), array(0.002))
        return eigenbases.refresh_if_due(moments, inputs[1], 10), None

    start = eigenbases.init_moments((4, 3), (True, True))
    sides = jax.lax.scan(step, start, (array(grads), jnp.arange(1500)))[0].sides
    for side, truth in zip(sides, (left, right), strict=True):
        np.testing.assert_allclose(
            abs(truth.T @ np.asarray(side.basis)), np.eye(len(truth)), atol=0.05
        )
    values = np.asarray(sides[1].eigenvalues()[1])
    np.testing.assert_allclose(values / values[0], [1, 1 / 16, 1 / 256], rtol=0.3)


@pytest.mark.parametrize(
    "settings", [{"b1": 1.0}, {"b2": -0.1}, {"refresh_every": 0}, {"max_side": -1}, {"axes": "rc"}]
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=f"`{next(iter(settings))}` must"):
        lopt.soap(0.1, **settings)


def test_its_settings_can_be_injected():
    optimizer, params = optax.inject_hyperparams(lopt.soap)(1e-3), draw([(3, 4)], 0)
    _, state = jax.eval_shape(lambda p: optimizer.update(p, optimizer.init(p), p), params)
    assert set(state.hyperparams) == {"learning_rate", "b1", "b2", "eps", "weight_decay"}
