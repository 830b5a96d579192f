"""What the full-episode estimators make of a curve, and the memory that backprop needs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import lopt
from tests.estimators.support import EVOLVING, FULL, make, over, run


class Scripted(lopt.AbstractUnroll):
    """Step t has the loss `offsets[t] + slopes[t] * meta`."""

    schedule: lopt.AbstractTruncationSchedule
    offsets: jax.Array
    slopes: jax.Array

    def init(self, meta, problem, length, key):
        return jnp.int32(0)

    def step(self, meta, problem, step, key):
        return step + 1, self.offsets[step] + self.slopes[step] * meta


def scripted(kind, offsets, schedule=None, **settings):
    schedule = schedule or lopt.ConstantSchedule(4)
    unroll = Scripted(schedule, jnp.array(offsets, float), jnp.array([1.0, 2, 4, 8]))
    estimator = make(kind, unroll, num_tasks=8, sigma=0.01, trace=True, **settings)
    (estimate,) = run(estimator, jnp.float32(0), 1)
    noise = estimate.trace.losses[:, 0, 0] - offsets[0]
    return estimate, estimate.grad / (np.mean(noise**2) / 0.01**2 if kind in EVOLVING else 1)


def late(curve):
    return jnp.mean(curve[2:])


def penultimate(curve, length):
    return curve[length - 2]


@pytest.mark.parametrize(
    ("settings", "loss", "grad"),
    [
        ({}, 4, 15 / 4),
        ({"meta_loss": "final"}, 5, 8),
        ({"meta_loss": "min"}, 3, 4),
        ({"meta_loss": "final", "relative": True}, 5 / 2, (8 * 2 - 5 * 1) / 2**2),
        ({"meta_loss": late}, 4, 6),
    ],
    ids=["mean", "final", "min after the first", "relative", "own"],
)
@over(FULL)
def test_each_meta_loss_reduces_the_curve_as_it_is_defined(kind, settings, loss, grad):
    estimate, slope = scripted(kind, [2, 6, 3, 5], **settings)
    assert estimate.loss == pytest.approx(loss, rel=1e-3)
    assert slope == pytest.approx(grad, rel=1e-3)


@over(FULL)
def test_the_minimum_outlives_a_divergence(kind):
    estimate, slope = scripted(kind, [2, 6, np.nan, 1], meta_loss="min")
    assert estimate.loss == pytest.approx(6) and slope == pytest.approx(2, rel=1e-3)
    assert estimate.weight == estimate.metrics["diverged"] == 8


def test_a_short_episode_ignores_what_would_come_after_its_end():
    schedule = lopt.CurriculumSchedule(3, 4, outer_steps=10)
    estimate, slope = scripted(
        lopt.FullBackprop, [2, 6, 3, np.nan], schedule, meta_loss=penultimate
    )
    assert (estimate.loss, slope, estimate.metrics["diverged"]) == (6, 2, 0)


class Deep(lopt.AbstractUnroll):
    """A state of 4 kB, and a step that makes eight arrays of that size."""

    schedule: lopt.AbstractTruncationSchedule

    def init(self, meta, problem, length, key):
        return jnp.linspace(0, 1, 1024)

    def step(self, meta, problem, state, key):
        for _ in range(8):
            state = jnp.sin(meta * state)
        return state, jnp.mean(state)


def carries_per_step(kind, **settings):
    """How much the compiled program's temporary memory grows from 20 steps to 200."""

    def temporary_bytes(length):
        unroll = Deep(lopt.ConstantSchedule(length))
        estimator, meta = make(kind, unroll, window=length, num_tasks=1, **settings), jnp.float32(1)
        state = eqx.filter_eval_shape(estimator.init, meta, jr.key(0))
        call = jax.jit(lambda meta, state, key: estimator.estimate(meta, state, 0, key))
        return call.lower(meta, state, jr.key(0)).compile().memory_analysis().temp_size_in_bytes

    return (temporary_bytes(200) - temporary_bytes(20)) / 180 / 4096


@pytest.mark.slow
@over([lopt.TruncatedBackprop, lopt.FullBackprop])
def test_rematerialised_backprop_keeps_one_carry_a_step(kind):
    assert 0.9 < carries_per_step(kind) < 1.2
    assert carries_per_step(kind, remat=False) > 8


@pytest.mark.slow
@over(EVOLVING)
def test_evolution_keeps_no_carry_for_past_steps(kind):
    assert carries_per_step(kind) < 0.02


def test_a_wrapper_of_the_users_is_applied_and_changes_no_result():
    wrapped = []

    def wrapper(step):
        wrapped.append(step)
        return jax.checkpoint(step, policy=jax.checkpoint_policies.dots_saveable)

    assert scripted(lopt.FullBackprop, [2, 6, 3, 5], remat=wrapper)[1] == pytest.approx(15 / 4)
    assert wrapped
