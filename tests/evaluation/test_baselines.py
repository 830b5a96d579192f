import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax import lax
from numpy.testing import assert_allclose

import lopt
from lopt.evaluation.baselines import BASELINES
from lopt.evaluation.comparison import Evaluation
from lopt.optimizers.optax_bridge import as_optimizer
from lopt.tasks.task import find_l2
from tests.evaluation.toys import Bowl
from tests.optimizers.soap import plain_soap


def updates_of(name, grads, num_steps):
    """The updates, at rate 0.1, for a gradient that never changes and parameters of zero."""

    @jax.jit
    def run(rate):
        optimizer = as_optimizer(BASELINES[name].make(num_steps, rate))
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


class Ridge(Line):
    """The same with a penalty whose curvature, 1e5, dwarfs that of the data."""

    l2: float = 1e5

    def loss(self, model, batch, key):
        return Line.loss(self, model, batch, key) + self.l2 / 2 * jnp.sum(model**2)


class Wrapped(lopt.AbstractTask):
    """A user's own wrapper, which knows nothing of `l2`."""

    task: lopt.AbstractTask

    def init(self, key):
        return self.task.init(key)

    def predict(self, model, batch, key):
        return self.task.predict(model, batch, key)

    def loss(self, model, batch, key):
        return self.task.loss(model, batch, key)


def test_a_penalty_is_found_through_every_wrapper():
    def found(family):
        return find_l2(family.sample(jr.key(0)))

    assert found(Bowl()) is None and found(lopt.tasks.Rescaled(Bowl())) is None
    assert found(lopt.tasks.SampledInitScale(Wrapped(Ridge()))) == 1e5
    # The penalty on θ = 3 θ' is (9 η / 2)‖θ'‖².
    assert_allclose(found(lopt.tasks.Rescaled(Wrapped(Ridge()), 3.0)), 9e5, rtol=1e-5)
    # The model has eight arrays and an activation, whose factor is drawn but not used.
    data = lopt.datasets.from_arrays(np.zeros((20, 4), np.float32))
    task = lopt.tasks.Rescaled(lopt.tasks.Autoencoder(data, l2=0.5), per_tensor=True).sample(
        jr.key(0)
    )
    assert len(task.scale) == 9
    assert_allclose(task.l2, 0.5 * np.prod(np.asarray(task.scale, float)[:8]) ** 0.25, rtol=1e-4)


def test_kfac_is_told_of_the_penalty_of_a_task_in_a_family():
    family, optimizer = lopt.tasks.Rescaled(Ridge(), (0.5, 2.0)), BASELINES["kfac"].make(1, 1e-4)
    curves = lopt.evaluate(
        optimizer, family, num_steps=1, num_seeds=2, key=jr.key(0), record=lambda p, *_: p
    )
    # Newton's step on the penalty alone is -θ. Factored damping makes it a little shorter.
    before = np.asarray(curves.records)[:, 0]
    assert_allclose((np.asarray(curves.params) - before) / 1e-4, -before, rtol=0.25)


def test_muon_takes_flax_kernels_and_stacked_layers_along_their_own_axes():
    rng = np.random.default_rng(0)
    window, layers, biases = (
        rng.normal(size=shape).astype(np.float32) for shape in [(3, 3, 2, 5), (6, 4, 5), (6, 5)]
    )
    grads = {
        "conv": {"kernel": window},
        "stack": {"kernel": layers, "bias": biases},
        "apart": [window.reshape(18, 5), layers[4]],
    }
    updates = jax.tree.map(lambda x: x[0], updates_of("muon", jax.device_put(grads), 1))
    assert_allclose(updates["conv"]["kernel"].reshape(18, 5), updates["apart"][0], atol=1e-6)
    assert_allclose(updates["stack"]["kernel"][4], updates["apart"][1], atol=1e-6)
    # Adam's first step is the same for every entry, but for its sign.
    steps = updates["stack"]["bias"] * np.sign(biases)
    assert_allclose(steps, steps[0, 0], rtol=1e-3)


def test_soap_whitens_a_matrix_and_has_adamws_schedule():
    grads = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
    rates = -updates_of("adamw", jnp.asarray(3.0), 40)
    directions = np.stack([*plain_soap.soap(np.tile(np.float64(grads), (2, 1, 1)))])
    updates = updates_of("soap", jnp.asarray(grads), 40)
    assert_allclose(updates[:2], -rates[:2, None, None] * directions, atol=1e-4)
