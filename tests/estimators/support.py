import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import lopt

WINDOWED = [lopt.PES, lopt.NRES, lopt.TruncatedES, lopt.TruncatedBackprop]
FULL = [lopt.FullES, lopt.FullBackprop]
EVOLVING = [lopt.PES, lopt.NRES, lopt.TruncatedES, lopt.FullES]
ALL = WINDOWED + FULL


def over(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.__name__)


def make(kind, unroll, *, window=5, sigma=0.1, stagger=True, **settings):
    """Any estimator, given those of the settings that it has."""
    if kind in WINDOWED:
        settings |= {"window": window, "stagger": stagger}
    if kind in EVOLVING:
        settings |= {"sigma": sigma}
    return kind(unroll, **settings)


def run(estimator, meta, num_calls, seed=0, **extra):
    """The estimates of consecutive calls, as NumPy arrays. Every call is given the same key."""
    state, estimates = estimator.init(meta, jr.key(seed), **extra), []
    for outer_step in range(num_calls):
        estimate, state = estimator.estimate(meta, state, outer_step, jr.key(seed))
        estimates.append(jax.tree.map(np.asarray, estimate))
    return estimates


def joined(estimates, field):
    """One field of the traces, with the calls joined along the steps."""
    return np.concatenate([getattr(estimate.trace, field) for estimate in estimates], axis=1)


class Linear(lopt.AbstractUnroll):
    """s <- a s + b . w, with the loss (s - c)^2, from s = `start` times the learned `s0`."""

    schedule: lopt.AbstractTruncationSchedule
    a: jax.Array
    start: jax.Array

    def init(self, meta, problem, length, key):
        return self.start * meta["s0"]

    def step(self, meta, problem, state, key):
        state = self.a * state + jnp.array([1.0, -0.5]) @ meta["w"]
        return state, (state - 2.0) ** 2


def linear(a=0.8, start=0.0, schedule=None):
    return Linear(schedule or lopt.ConstantSchedule(7), jnp.float32(a), jnp.float32(start))


def linear_meta():
    return {"s0": jnp.float32(-1.0), "w": jnp.array([0.3, -0.2])}


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def exact_gradient(a=0.8, start=0.0, length=7, window=None):
    """The gradient of `Linear`'s mean loss, by carrying the state's derivative along by hand.

    With `window`, that derivative is forgotten at the start of each, over one whole period.
    """
    meta, b = flat(linear_meta()).astype(float), np.array([0, 1, -0.5])
    grads = []
    for step in range(length * (window or 1)):
        if step % length == 0:
            state, derivative = start * meta[0], np.array([start, 0, 0])
        elif window and step % window == 0:
            derivative = np.zeros(3)
        state, derivative = a * state + b @ meta, a * derivative + b
        grads.append(2 * (state - 2) * derivative)
    return np.mean(grads, axis=0)
