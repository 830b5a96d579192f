"""PES and NRES on an episode's final loss, and the problems in a trace."""

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lopt
from tests.estimators.support import flat, joined, linear, linear_meta, make, over, run


def exact_final(length, a=0.8):
    """The final loss of `Linear` from a learned start, and its gradient, in closed form."""
    slope = np.r_[a**length, (1 - a**length) / (1 - a) * np.array([1, -0.5])]
    error = slope @ flat(linear_meta()) - 2
    return error**2, 2 * error * slope


@pytest.mark.heavy
@over([lopt.PES, lopt.NRES])
@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        (lopt.ConstantSchedule(7), {7: 1.0}),
        (lopt.LogUniformSchedule(2, 5), {n: np.log(1 + 1 / n) / np.log(3) for n in range(2, 6)}),
    ],
    ids=["constant", "drawn"],
)
def test_the_mean_estimate_is_the_gradient_of_the_final_loss(kind, schedule, shares):
    unroll = linear(start=1.0, schedule=schedule)
    estimator = kind(unroll, num_tasks=4000, window=3, sigma=0.01, meta_loss="final")
    estimates = run(estimator, linear_meta(), 42)[7:]
    loss, grad = (sum(x * exact_final(n)[i] for n, x in shares.items()) for i in range(2))
    assert_allclose(
        np.mean([flat(x.grad) for x in estimates], 0), grad, atol=0.03 * abs(grad).max()
    )
    assert_allclose([x.loss for x in estimates], loss, rtol=0.02)


def test_an_endless_episode_has_no_final_loss():
    with pytest.raises(ValueError, match="endless episode has no final loss"):
        lopt.PES(linear(schedule=lopt.EndlessSchedule()), num_tasks=1, window=1, meta_loss="final")


class Drawn(lopt.AbstractUnroll):
    """Its loss is the number that its episode drew."""

    schedule: lopt.AbstractTruncationSchedule
    data: jax.Array

    def sample(self, key):
        return {"number": jr.normal(key), "data": self.data}

    def init(self, meta, problem, length, key):
        return meta

    def step(self, meta, problem, state, key):
        return state, problem["number"] + 0 * meta


@pytest.mark.heavy
@over([lopt.NRES, lopt.TruncatedBackprop, lopt.FullES])
def test_a_trace_has_the_problem_that_each_episode_drew(kind):
    estimator = make(kind, Drawn(lopt.ConstantSchedule(3), jnp.ones(9)), num_tasks=4, trace=True)
    [estimate] = run(estimator, jnp.float32(1), 1)
    numbers, losses = estimate.trace.problem["number"], joined([estimate], "losses")[..., 0]
    assert_allclose(np.broadcast_to(numbers.reshape(4, -1), losses.shape), losses)
    assert estimate.trace.problem["data"] is None and len(np.unique(numbers)) >= 4


@over([lopt.PES, lopt.NRES])
@pytest.mark.slow
def test_with_two_problems_the_default_outer_optimizer_lowers_the_final_loss(kind):
    unroll = linear(start=1.0, schedule=lopt.ConstantSchedule(12))
    trainer = lopt.Trainer(kind(unroll, num_tasks=2, window=3, meta_loss="final"))
    losses = lopt.run(
        trainer, linear_meta() | {"w": jnp.array([-0.5, 0.5])}, steps=600, progress=False
    ).metrics["loss"]
    assert losses[-50:].mean() < losses[4:12].mean() / 10
