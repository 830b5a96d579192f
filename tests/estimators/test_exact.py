"""Every estimator against the gradient of a system whose objective is quadratic in `meta`."""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import lopt
from tests.estimators.support import (
    FULL,
    WINDOWED,
    exact_gradient,
    flat,
    linear,
    linear_meta,
    make,
    over,
    run,
)
from tests.marks import slow_except

NUM_TASKS = 512
TRUNCATED = [lopt.TruncatedES, lopt.TruncatedBackprop]
every_window = pytest.mark.parametrize("window", slow_except([3], [1, 3, 7, 16]))
both_starts = pytest.mark.parametrize(
    "start", slow_except([1.0], [0.0, 1.0]), ids=["fixed start", "learned start"]
)


def measure(estimator, skip=0, num_calls=7, num_runs=24):
    """The mean estimate and its standard error, over independent runs."""
    runs = [run(estimator, linear_meta(), skip + num_calls, seed) for seed in range(num_runs)]
    means = [np.mean([flat(estimate.grad) for estimate in calls[skip:]], 0) for calls in runs]
    return np.mean(means, 0), np.std(means, 0, ddof=1) / np.sqrt(num_runs) + 1e-5


def assert_agrees(mean, error, exact):
    assert np.all(np.abs(mean - exact) < 4 * error), (mean, error, exact)
    assert np.all(error < 0.04 * np.linalg.norm(exact)), "too noisy to tell anything"


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_the_oracle_is_the_gradient_of_a_plain_loop(start):
    def objective(meta):
        unroll, losses = linear(start=start), []
        state = unroll.init(meta, None, 7, None)
        for _ in range(7):
            state, loss = unroll.step(meta, None, state, None)
            losses.append(loss)
        return sum(losses) / 7

    expected = flat(jax.jit(jax.grad(objective))(linear_meta()))
    np.testing.assert_allclose(exact_gradient(start=start), expected, rtol=1e-4)


@both_starts
@every_window
@over([lopt.PES, lopt.NRES])
def test_persistent_estimators_are_unbiased(kind, window, start):
    estimator = make(kind, linear(start=start), window=window, num_tasks=NUM_TASKS)
    # The first episodes are cut short to stagger them, so they are left out.
    assert_agrees(*measure(estimator, skip=-(-7 // window)), exact_gradient(start=start))


@both_starts
@over(FULL)
def test_full_estimators_are_unbiased(kind, start):
    estimator = make(kind, linear(start=start), num_tasks=NUM_TASKS)
    assert_agrees(*measure(estimator, num_calls=2), exact_gradient(start=start))


@pytest.mark.heavy
@both_starts
@every_window
@over(TRUNCATED)
def test_truncated_estimators_have_exactly_the_bias_of_their_window(kind, window, start):
    unroll = linear(start=start)
    mean, error = measure(make(kind, unroll, window=window, num_tasks=NUM_TASKS, stagger=False))
    assert_agrees(mean, error, exact_gradient(start=start, window=window))
    # Unstaggered windows of 7 are whole episodes.
    biased = np.any(np.abs(mean - exact_gradient(start=start)) > 4 * error)
    assert biased == (window != 7)


@over([lopt.PES, lopt.NRES, *FULL])
@pytest.mark.slow
def test_random_lengths_weigh_steps_in_windows_and_episodes_in_full(kind):
    unroll = linear(schedule=lopt.LogUniformSchedule(1, 7))
    lengths = np.arange(1, 8)
    chances = np.log((lengths + 1) / lengths)
    grads = np.stack([exact_gradient(length=length) for length in lengths])
    per_step, per_episode = (np.average(grads, 0, w) for w in (chances * lengths, chances))
    mean, error = measure(make(kind, unroll, window=16, num_tasks=NUM_TASKS), skip=2)
    followed, other = (per_step, per_episode) if kind in WINDOWED else (per_episode, per_step)
    assert_agrees(mean, error, followed)
    assert np.any(np.abs(mean - other) > 4 * error)


def variance(estimator, pick, num_calls, num_runs=300):
    runs = (run(estimator, linear_meta(), num_calls, seed) for seed in range(num_runs))
    return np.var([pick([flat(estimate.grad) for estimate in calls]) for calls in runs], 0).sum()


@pytest.mark.slow
def test_nres_has_one_variance_per_episode_at_any_window():
    def per_episode(window):
        estimator = make(lopt.NRES, linear(), window=window, num_tasks=32, stagger=False)
        return variance(estimator, lambda grads: np.mean(grads, 0), 7 // window)

    # For a linear response g . e, one pair's estimate has the variance (size + 1) |g|^2.
    expected = 4 * np.sum(exact_gradient() ** 2) / 32
    assert per_episode(1) == pytest.approx(expected, rel=0.2)
    assert per_episode(7) == pytest.approx(expected, rel=0.2)


@pytest.mark.slow
def test_the_variance_of_pes_grows_with_the_noise_that_it_has_summed():
    def last_call(kind):
        estimator = make(kind, linear(a=0.0), window=1, num_tasks=32, stagger=False)
        return variance(estimator, lambda grads: grads[-1], 7)

    # Each of six earlier draws adds size |g|^2 to the (size + 1) |g|^2 of the last.
    assert last_call(lopt.PES) / last_call(lopt.NRES) == pytest.approx((4 + 6 * 3) / 4, rel=0.25)


@pytest.mark.slow
def test_gradient_variance_matches_the_closed_form():
    estimator, exact = make(lopt.FullES, linear(), num_tasks=16), exact_gradient()
    found = lopt.gradient_variance(estimator, linear_meta(), key=jr.key(0), num_calls=100)
    assert found.variance == pytest.approx(4 * exact @ exact / 16, rel=0.15)
    assert found.signal_to_noise == pytest.approx(16 / 4, rel=0.2)
    assert 0 < np.linalg.norm(flat(found.mean) - exact) < 4 * found.standard_error
    assert found.diverged == 0
    broken = linear_meta() | {"w": jnp.array([jnp.nan, 0.0])}
    with pytest.raises(ValueError, match="calls of a run diverged"):
        lopt.gradient_variance(estimator, broken, key=jr.key(0))
