import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import lopt
from tests.estimators.support import ALL, EVOLVING, WINDOWED, make, over, run


class Fragile(lopt.AbstractUnroll):
    """The loss is 1 + meta, but `poison` at the third step of a doomed problem or a large meta."""

    schedule: lopt.AbstractTruncationSchedule
    doomed: jax.Array
    limit: jax.Array
    poison: jax.Array

    def sample(self, key):
        return jr.uniform(key) < self.doomed

    def init(self, meta, problem, length, key):
        return jnp.int32(0)

    def step(self, meta, problem, step, key):
        broken = (step == 2) & (problem | (meta > self.limit))
        return step + 1, (1 + meta) * jnp.where(broken, self.poison, 1)


def fragile(kind, doomed=0.0, limit=9.0, poison=np.nan, **settings):
    length = 100 if kind in WINDOWED else 5
    unroll = Fragile(lopt.ConstantSchedule(length), *map(jnp.float32, [doomed, limit, poison]))
    return run(make(kind, unroll, num_tasks=64, stagger=False, trace=True, **settings), zero(), 2)


def zero():
    return jnp.float32(0)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@over(ALL)
def test_a_diverged_problem_is_left_out_and_restarts(kind, poison):
    first, second = fragile(kind, doomed=0.3, poison=poison)
    lost = ~np.isfinite(first.trace.losses).all((1, 2))
    assert 5 < lost.sum() < 40
    assert first.metrics["diverged"] == lost.sum() and first.weight == 64 - lost.sum()
    assert first.loss == pytest.approx(1)
    noise = first.trace.losses[~lost, 0, 0] - 1
    expected = np.mean(noise**2) / 0.1**2 if kind in EVOLVING else 1
    assert first.grad == pytest.approx(expected, rel=1e-4)
    np.testing.assert_array_equal(second.trace.steps[:, 0] == 0, lost | (kind not in WINDOWED))
    assert np.isfinite(second.grad)


@over(ALL)
def test_when_everything_diverges_the_estimate_has_no_weight(kind):
    first, _ = fragile(kind, doomed=1.0)
    assert first.weight == 0 and first.grad == 0 and np.isnan(first.loss)


@pytest.mark.heavy
@over(EVOLVING)
def test_divergence_loss_is_scored_from_then_on_by_that_particle_alone(kind):
    first, second = fragile(kind, limit=0.0, divergence_loss=10.0)
    size = np.abs(first.trace.losses[:, 0, 0] - 1)
    above, below = (2 * (1 + size) + 3 * 10) / 5, 1 - size
    assert first.weight == first.metrics["diverged"] == 64
    assert first.loss == pytest.approx(np.mean((above + below) / 2), rel=1e-5)
    assert first.grad == pytest.approx(np.mean(size * (above - below)) / (2 * 0.1**2), rel=1e-4)
    assert np.all(second.trace.steps[:, 0] == 0)


class Kinked(lopt.AbstractUnroll):
    """A finite loss, whose gradient is not finite for half of the problems."""

    schedule: lopt.AbstractTruncationSchedule

    def init(self, meta, problem, length, key):
        return jr.bernoulli(key).astype(float)

    def step(self, meta, problem, state, key):
        return state, jnp.sqrt(meta + state)


@pytest.mark.heavy
@over([lopt.TruncatedBackprop, lopt.FullBackprop])
def test_a_problem_whose_gradient_is_not_finite_is_left_out(kind):
    estimator = make(kind, Kinked(lopt.ConstantSchedule(5)), num_tasks=32, stagger=False)
    (estimate,) = run(estimator, zero(), 1)
    assert 0 < estimate.weight == 32 - estimate.metrics["diverged"] < 32
    assert estimate.grad == pytest.approx(0.5)
