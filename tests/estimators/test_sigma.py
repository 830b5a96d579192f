"""σ by leaf and by schedule: the noise has that size, and the estimate stays unbiased."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from lopt.estimators.bound_unroll import BoundUnroll, trainable_mask
from tests.estimators.support import EVOLVING, exact_gradient, linear, linear_meta, make, run
from tests.estimators.test_exact import NUM_TASKS, assert_agrees, measure
from tests.marks import slow_except


class Idle(lopt.AbstractUnroll):
    schedule: lopt.AbstractTruncationSchedule = lopt.ConstantSchedule(2)

    def init(self, meta, problem, length, key):
        return None

    def step(self, meta, problem, state, key):
        return state, jnp.zeros(())


def sigmas(sigma, meta, step=0, trainable=None):
    bound = BoundUnroll(Idle(), meta, trainable_mask(meta, trainable), jnp.int32(step))
    return np.broadcast_to(bound.sigma(sigma), bound.weights.shape).tolist()


def test_a_leaf_takes_the_longest_name_that_it_lies_under():
    one = np.ones(1, np.float32)
    meta = {"a": {"b": one, "bc": one, "d": [one, one]}, "e": 1j * one, "frozen": one}
    trainable = {"a": True, "e": True, "frozen": False}
    sigma = {"a": 1.0, "a.b": 2.0, "a.d.1": optax.linear_schedule(1.0, 5.0, 4), "*": 4.0}
    assert sigmas(sigma, meta, 2, trainable) == [2, 1, 1, 3, 4, 4]
    with pytest.raises(ValueError, match=r"names 'a\.bb', but `meta` has no such part. Did you"):
        sigmas({"a.bb": 1.0, "*": 1.0}, meta)
    with pytest.raises(ValueError, match="no value for 'e'"):
        sigmas({"a": 1.0}, meta)


def test_sigma_may_be_shaped_like_a_module_that_can_be_called():
    meta = eqx.nn.MLP(1, 1, 1, 1, key=jr.key(0))
    sigma = jax.tree.map(lambda x: float(x.ndim), eqx.filter(meta, eqx.is_array))
    assert sigmas(sigma, meta) == [2, 1, 2, 1]


@pytest.mark.parametrize("sigma", [{"w": 0.0}, {"w": {"v": "big"}}, jnp.float32(-1)])
def test_a_size_that_is_not_positive_is_refused(sigma):
    with pytest.raises(ValueError, match=r"`sigma[.\w]*` must be a finite number"):
        lopt.PES(linear(), num_tasks=1, window=1, sigma=sigma)


def test_a_schedule_that_reaches_zero_says_so():
    estimator = lopt.FullES(Idle(), num_tasks=1, sigma=optax.linear_schedule(0.1, 0.0, 1))
    with pytest.raises(Exception, match="The schedule of `sigma` has reached"):
        run(estimator, linear_meta(), 2)


def swinging(step):
    """Changes threefold from one window to the next, in the middle of most episodes."""
    return jnp.where(step % 2 == 0, 0.05, 0.15)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", slow_except([lopt.PES], EVOLVING))
def test_estimates_stay_unbiased_with_a_schedule_for_one_leaf_and_a_number_for_another(kind):
    window = 7 if kind is lopt.TruncatedES else 3
    settings = {"window": window, "stagger": window == 3, "sigma": {"w": swinging, "s0": 0.2}}
    estimator = make(kind, linear(start=1.0), num_tasks=4 * NUM_TASKS, **settings)
    assert_agrees(*measure(estimator, skip=3, num_calls=14), exact_gradient(start=1.0))


def test_values_of_an_array_share_one_trace():
    traces = []

    @eqx.filter_jit
    def spread(estimator, state):
        traces.append(None)
        return estimator.estimate(linear_meta(), state, 0, jr.key(0))[0].metrics["loss_difference"]

    small, large = (lopt.FullES(linear(), num_tasks=2, sigma=jnp.float32(x)) for x in (0.1, 0.3))
    state = small.init(linear_meta(), jr.key(0))
    assert spread(large, state) == pytest.approx(3 * float(spread(small, state)), rel=1e-3)
    assert len(traces) == 1
