"""The periods lengthen, and no cycle in the data hides a batch from the curvature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lopt
from lopt.kfac import periods
from tests.kfac.curvature.helpers import assert_close, dense, kfac, train
from tests.kfac.curvature.models import normal, tokens

STEPS = jnp.arange(2000)


def test_by_default_the_periods_lengthen_from_1_to_8_and_from_5_to_20():
    estimates = np.flatnonzero(periods.is_estimate_due(STEPS, None))
    assert estimates[:11].tolist() == list(range(11))
    assert np.diff(estimates[estimates > 80]).mean() == pytest.approx(8, abs=0.05)
    assert np.diff(estimates).max() <= 13
    inversions = np.flatnonzero(periods.is_inversion_due(STEPS, None)).tolist()
    assert inversions == [*range(0, 40, 5), *range(40, 120, 10), *range(120, 2000, 20)]


@pytest.mark.heavy
def test_batches_that_come_in_a_cycle_all_reach_the_curvature():
    def predict(w, x, key):
        return lopt.Normal(x @ w, x[:, :2])

    # Each of eight batches shows one input of its own.
    batches = np.tile(np.eye(8, dtype=np.float32), (60, 1))[:, None]
    state = train(kfac(rate=0.0), jnp.ones((8, 2)), predict, batches)[1]
    assert np.diagonal(dense(state.average.statistics[0][0])[0]).min() > 0.01


@pytest.mark.heavy
@pytest.mark.usefixtures("x64")
def test_a_mean_over_varying_numbers_of_tokens_is_recognised_between_estimates():
    def predict(w, batch, key):
        return lopt.Categorical(batch[0] @ w, batch[1], weight=batch[2])

    def run(is_mean):
        def step(carry, batch):
            divisor = batch[2].sum() / 4 if is_mean else 1
            grads = jax.grad(lambda w: predict(w, batch, None).loss() / divisor)(carry[0])
            updates, state = optimizer.update(
                grads, carry[1], carry[0], predict=predict, batch=batch
            )
            return (carry[0] + updates, state), None

        state = optimizer.init(w, predict=predict, batch=[x[0] for x in batches])
        return jax.lax.scan(step, (w, state), batches)[0][0]

    optimizer, w = kfac(), normal(3, 5)
    batches = normal(60, 4, 9, 3), tokens(60, 4, 9, size=5), (normal(60, 4, 9) > 0).astype(float)
    assert_close(run(True), run(False), 1e-8)
