"""Outliers and small batches must not ruin a run, and a change that lasts must be followed."""

import functools

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax import lax

import lopt
from tests.kfac.curvature.helpers import assert_close, kfac, step, train
from tests.marks import slow_except

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(128, 5)).astype(np.float32)
SCORES = (X @ RANDOM.normal(size=(5, 3)) + RANDOM.gumbel(size=(128, 3))).astype(np.float32)
START = {
    "w": 0.1 * RANDOM.normal(size=(5, 3)).astype(np.float32),
    "b": np.zeros((1, 3), np.float32),
}
ADAPTIVE = {"rate": "adaptive", "momentum": "adaptive", "damping": 1.0, "adapt_damping": True}
OPTIMIZERS = {
    "adaptive": lambda: lopt.KFAC(**ADAPTIVE),
    "fixed": lambda: lopt.KFAC(0.03, 0.9, 0.03),
    "pretrained": lambda: lopt.pretrained("kfac"),
}


def classify(p, batch, key):
    return lopt.Categorical(batch[0] @ p["w"] + p["b"], jnp.argmax(batch[1], 1))


def regress(p, batch, key):
    return lopt.Normal(batch[0] @ p["w"] + p["b"], batch[1])


def final_loss(optimizer, predict, draw, num_steps):
    def advance(carry, t):
        key = jr.fold_in(jr.key(0), t)
        return step(optimizer, *carry, predict, draw(t, key), key), None

    state = optimizer.init(START, predict=predict, batch=(X, SCORES), num_steps=num_steps)
    (params, _), _ = lax.scan(advance, (START, state), jnp.arange(num_steps))
    return predict(params, (X, SCORES), None).loss()


@pytest.mark.heavy
@pytest.mark.parametrize("predict", slow_except([classify], [classify, regress]))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_outlier_of_any_size_at_any_step_costs_under_a_tenth(name, predict):
    optimizer = OPTIMIZERS[name]()

    @jax.jit
    def run(when, of_inputs, of_targets):
        def draw(t, key):
            return X * jnp.where(t == when, of_inputs, 1), SCORES * jnp.where(
                t == when, of_targets, 1
            )

        return final_loss(optimizer, predict, draw, 100)

    clean = run(0, 1.0, 1.0)
    for when in 0, 3, 10, 30:  # The first batch, either optimizer's first step, and a later one.
        for size in 10.0, 255.0, 1e3, 1e6:
            assert max(run(when, size, 1.0), run(when, 1.0, size)) < 1.1 * clean, (when, size)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 32])
def test_adaptive_settings_converge_on_small_batches(size):
    def draw(t, key):
        rows = jr.randint(key, (size,), 0, len(X))
        return jnp.asarray(X)[rows], jnp.asarray(SCORES)[rows]

    run = functools.partial(final_loss, lopt.KFAC(**ADAPTIVE), classify)
    best = jax.jit(lambda: run(lambda t, key: (X, SCORES), 60))()
    assert jax.jit(lambda: run(draw, 600))() < 1.25 * best


@pytest.mark.heavy
def test_a_step_that_the_loss_contradicts_is_shortened_until_it_falls(x64):
    def predict(w, x, key):
        return lopt.Bernoulli(w * x, jnp.array([0.0, 1.0]))

    # Far out on the sigmoid, Newton's step overshoots the minimum at zero by a long way.
    w, batches, settings = jnp.asarray(6.0), jnp.ones((1, 2)), {"rate": "adaptive", "damping": 1e-9}
    newton = 6 - np.sinh(6)
    assert_close(
        train(kfac(**settings, safeguards=False), w, predict, batches)[0], np.array(newton), 1e-5
    )
    assert_close(
        train(kfac(**settings), w, predict, batches)[0], np.array(6 - np.sinh(6) / 27), 1e-5
    )


@pytest.mark.heavy
def test_a_gradient_with_terms_that_the_likelihood_lacks_is_not_contradicted():
    optimizer, far = kfac(rate="adaptive", momentum="adaptive"), 5.0

    def gradient(p):
        return jax.grad(lambda p: regress(p, (X, SCORES), None).loss() - far * p["b"].sum())(p)

    def advance(carry, _):
        updates, state = optimizer.update(
            gradient(carry[0]), carry[1], carry[0], predict=regress, batch=(X, SCORES)
        )
        return (jax.tree.map(jnp.add, carry[0], updates), state), None

    state = optimizer.init(START, predict=regress, batch=(X, SCORES))
    (params, state), _ = jax.jit(lambda: lax.scan(advance, (START, state), length=20))()
    assert state.stats.skipped == 0
    assert max(np.abs(x).max() for x in gradient(params).values()) < 1e-3


@pytest.mark.heavy
def test_a_change_of_scale_that_lasts_is_followed():
    x = np.stack([X] * 10 + [100 * X] * 30)
    optimizer = kfac(rate=0.0, curvature_ema=0.5)
    _, state, _ = train(optimizer, START, regress, (x, np.stack([SCORES] * 40)))
    found = state.average.statistics[0][0].dense()[0, :5, :5]
    assert_close(found / 1e4, X.T @ X / len(X), 1e-4)
