"""The manual's generalised PES gets all that the built-in estimators have from their base."""

import functools
import runpy

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import lopt
from tests.devices import first_devices
from tests.estimators.support import Linear, exact_gradient, flat, linear, linear_meta, run
from tests.test_docs import ROOT


@pytest.fixture(scope="module")
def generalised_pes():
    cls = runpy.run_path(str(ROOT / "docs/examples/generalised_pes.py"))["GeneralisedPES"]
    return functools.partial(cls, window=2, reuse=3)


@pytest.mark.slow
def test_generalised_pes_is_unbiased_on_one_device_and_on_two(generalised_pes):
    estimator, means = generalised_pes(linear(start=1.0), num_tasks=8000), []
    for count in 1, 2:
        mesh = jax.sharding.Mesh(np.array(first_devices(count)), "devices")
        trainer = lopt.Trainer(estimator, optax.set_to_zero(), mesh)
        state, grads = trainer.init(linear_meta(), jr.key(0)), []
        for _ in range(4 + 21):  # Past the first episodes, then a whole period of 2 * 3 * 7 steps.
            state, _, gradient = trainer.step_with_gradient(state)
            grads.append(flat(gradient))
        means.append(np.mean(grads[4:], axis=0))
    rows = jax.tree.leaves(state.estimator_states[0].problems)[0]
    assert [len(shard.data) for shard in rows.addressable_shards] == [4000, 4000]
    assert_allclose(means[1], means[0], rtol=1e-4)
    # Truncation at this window would lose more than half of the gradient.
    exact = exact_gradient(start=1.0)
    assert np.linalg.norm(means[0] - exact) < 0.03 * np.linalg.norm(exact)


class Fragile(Linear):
    """About a fifth of its steps diverge."""

    def step(self, meta, problem, state, key):
        state, loss = Linear.step(self, meta, problem, state, key)
        return state, jnp.where(jr.bernoulli(key, 0.2), jnp.nan, loss)


def test_divergence_is_isolated_and_frozen_leaves_get_no_gradient(generalised_pes):
    unroll = Fragile(lopt.ConstantSchedule(7), jnp.float32(0.8), jnp.float32(1))
    estimator = generalised_pes(unroll, num_tasks=64)
    for estimate in run(estimator, linear_meta(), 5, trainable={"s0": False, "w": True}):
        assert 0 < estimate.metrics["diverged"] == 64 - estimate.weight < 64
        assert estimate.grad["s0"] is None and np.isfinite(estimate.grad["w"]).all()
