import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import lopt
from lopt.optimizers.optax_bridge import as_optimizer
from lopt.runs.baselines import BASELINES, Problem
from lopt.runs.comparison import Evaluation
from lopt.runs.suite import l2_penalty
from tests.comparison.toys import Bowl


def updates_of(name, grads, num_steps):
    """The updates, at rate 0.1, for a gradient that never changes and parameters of zero."""

    @jax.jit
    def run(rate):
        optimizer = as_optimizer(BASELINES[name].make(Problem(num_steps), rate))
        params = jax.tree.map(jnp.zeros_like, grads)

        def step(state, _):
            return optimizer.update(grads, state, params)[::-1]

        return lax.scan(step, optimizer.init(params), length=num_steps)[1]

    return jax.tree.map(np.asarray, run(0.1))


def test_sgd_has_momentum():
    expected = -0.1 * 3 * np.cumsum(0.9 ** np.arange(5))
    assert_allclose(updates_of("sgd", jnp.asarray(3.0), 5), expected, rtol=1e-5)


def test_adam_has_a_constant_rate():
    assert_allclose(updates_of("adam", jnp.asarray(3.0), 5), -0.1, rtol=1e-4)


def test_adamw_warms_up_then_decays_and_wastes_no_step():
    rates = -updates_of("adamw", jnp.asarray(3.0), 100)
    assert_allclose(rates[:5], [0.02, 0.04, 0.06, 0.08, 0.1], rtol=1e-4)
    assert_allclose(rates[4:], 0.1 * np.cos(np.linspace(0, np.pi / 2, 97)[:-1]) ** 2, atol=1e-5)
    assert rates[-1] > 0


def test_muon_orthogonalises_matrices_and_kernels_but_not_biases():
    rng = np.random.default_rng(0)
    left, right = np.linalg.qr(rng.normal(size=(3, 3)))[0], np.linalg.qr(rng.normal(size=(8, 3)))[0]
    matrix = (left @ np.diag([10.0, 1.0, 0.3]) @ right.T).astype(np.float32)
    bias = np.array([5.0, -0.01, 1.0], np.float32).reshape(3, 1, 1)
    grads = {"matrix": matrix, "kernel": matrix.reshape(3, 2, 2, 2), "bias": bias, "none": None}
    updates = updates_of("muon", jax.device_put(grads), 1)
    # Five Newton-Schulz steps take every singular value to within about a third of 1.
    singular = -left.T @ updates["matrix"][0] @ right / (0.1 * 0.2 * np.sqrt(8))
    assert_allclose(singular, np.eye(3), atol=0.35)
    assert_allclose(updates["kernel"].reshape(1, 3, 8), updates["matrix"], rtol=1e-5)
    assert_allclose(updates["bias"][0] / updates["bias"].flat[0], np.sign(bias), rtol=1e-3)


class Line(lopt.AbstractTask):
    """Least squares, with one input 30 times the size of the other."""

    def init(self, key):
        return jr.normal(key, (2, 1))

    def batch(self, key, split):
        return jr.normal(key, (16, 2)) * jnp.array([[30.0, 1.0]])

    def predict(self, model, batch, key):
        return lopt.Normal(batch @ model, jnp.zeros((16, 1)))

    def loss(self, model, batch, key):
        return self.predict(model, batch, key).loss() - self.predict(0 * model, batch, key).loss()


def test_kfac_is_a_baseline_where_there_is_a_predict():
    evaluation = Evaluation([Line(), Bowl()], 200, 1, ["kfac"], rates=[1e-5, 0.03], refine=0)
    line, bowl = evaluation.compare({}).tasks
    (kfac,) = line.results
    assert (kfac.name, kfac.tuning.rate) == ("K-FAC", 0.03)
    assert kfac.final_loss[0] < 1e-4 * kfac.curves[0][0]
    assert (bowl.results, bowl.warnings) == ([], ["K-FAC is left out: this task has no `predict`."])


def test_kfac_is_told_of_a_penalty():
    data = lopt.datasets.from_arrays(np.zeros((20, 4), np.float32), np.arange(20) % 2)
    assert l2_penalty(lopt.tasks.Autoencoder(data, l2=0.25)) == 0.25
    assert l2_penalty(Bowl()) == 0
    assert BASELINES["kfac"].make(Problem(10, 0.25), 0.1).l2 == pytest.approx(0.25)
