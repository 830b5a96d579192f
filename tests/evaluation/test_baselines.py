import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_allclose

import lopt
from lopt.evaluation.baselines import BASELINES
from lopt.evaluation.comparison import Evaluation
from lopt.optimizers.optax_bridge import as_optimizer
from lopt.tasks.networks import Transformer
from tests.evaluation.toys import Bowl
from tests.optimizers.soap import plain_soap


def updates_of(name, grads, num_steps, start=0.0, **changes):
    """The updates, at rate 0.1 and unclipped, for a gradient and parameters that never change."""

    @jax.jit
    def run(rate):
        setting = BASELINES[name].setting(rate) | {"clip": np.inf} | changes
        optimizer = as_optimizer(BASELINES[name].make(setting, num_steps))
        params = jax.tree.map(lambda grad: jnp.full_like(grad, start), grads)

        def step(state, _):
            return optimizer.update(grads, state, params)[::-1]

        return lax.scan(step, optimizer.init(params), length=num_steps)[1]

    return jax.tree.map(np.asarray, run(0.1))


def test_sgd_has_momentum_and_clips():
    expected = -0.1 * np.cumsum(0.9 ** np.arange(5)) * np.arange(5, 0, -1) / 5
    assert_allclose(updates_of("sgd", jnp.asarray(3.0), 5), 3 * expected, rtol=1e-5)
    assert_allclose(updates_of("sgd", jnp.asarray(3.0), 5, clip=1.0), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_adam_warms_up_then_decays_linearly_and_wastes_no_step(name):
    rates = -updates_of(name, jnp.asarray(3.0), 100)
    assert_allclose(rates[:5], [0.02, 0.04, 0.06, 0.08, 0.1], rtol=1e-4)
    assert_allclose(rates[4:], np.linspace(0.1, 0, 97)[:-1], rtol=1e-4)
    late = -updates_of(name, jnp.asarray(3.0), 100, decay_share=0.25)
    assert_allclose(late[4:], np.minimum(0.1, 4 * rates[4:]), rtol=1e-4)


@pytest.mark.parametrize("name", ["sgd", "adamw", "muon", "soap"])
def test_weight_decay_shrinks_matrices_and_not_biases(name):
    zeros = {"bias": jnp.zeros(3), "kernel": jnp.zeros((2, 3))}
    updates = updates_of(name, zeros, 1, start=2.0, weight_decay=0.5)
    assert_allclose(updates["kernel"], -0.1 * 0.5 * 2, rtol=1e-5)
    assert not updates["bias"].any()


@pytest.mark.heavy
def test_muon_leaves_embeddings_and_the_head_to_adam():
    model = Transformer(11, 5, width=8, depth=1, heads=2, activation="relu", key=jr.key(0))
    updates = updates_of("muon", eqx.filter(model, eqx.is_array), 1)
    # Adam's first step is the same for every entry, but for its sign.
    for layer in updates.embedding, updates.positions, updates.head:
        assert_allclose(np.abs(layer.weight), np.abs(layer.weight).max(), rtol=1e-2)
    assert np.abs(updates.blocks[0].down.weight).std() > 0.005


@pytest.mark.slow
def test_schedule_free_ends_at_its_average_and_prodigy_is_optaxs():
    def by_hand(optimizer):
        x = lopt.evaluate(optax.identity(), Bowl(), **runs, record=lambda p, *_: p).records[0, 0]
        state = optimizer.init(x)
        for _ in range(20):
            update, state = optimizer.update(2 * x, state, x)
            x += update
        return x, state

    def as_baseline(name, rate):
        setting = BASELINES[name].setting(rate) | {"clip": np.inf}
        return lopt.evaluate(BASELINES[name].make(setting, 20), Bowl(), **runs).params[0]

    runs = {"num_steps": 20, "num_seeds": 1, "key": jr.key(0)}
    with jax.numpy_dtype_promotion("standard"):
        last, state = by_hand(optax.contrib.schedule_free_adamw(0.1, warmup_steps=1))
        average = optax.contrib.schedule_free_eval_params(state, last)
        prodigy = optax.contrib.prodigy(optax.linear_schedule(30, 0, 20), safeguard_warmup=True)
        assert_allclose(as_baseline("prodigy", 30.0), by_hand(prodigy)[0], rtol=1e-3)
    assert_allclose(as_baseline("schedule-free", 0.1), average, rtol=1e-4)
    assert abs(average - last) > 0.01


def test_prodigy_takes_a_complex_parameter_as_two_real_ones():
    optimizer = BASELINES["prodigy"].make(BASELINES["prodigy"].setting(1.0) | {"clip": np.inf}, 20)

    @jax.jit
    def end(start):
        def step(carry, _):
            update, state = optimizer.update(carry[0], *carry[::-1])
            return (carry[0] + update, state), None

        return jax.lax.scan(step, (start, optimizer.init(start)), length=20)[0][0]

    with jax.numpy_dtype_promotion("standard"):
        found, expected = end(jnp.array([1 + 2j])), end(jnp.array([1.0, 2.0]))
    np.testing.assert_allclose([found.real[0], found.imag[0]], expected, 1e-5)


def test_muon_orthogonalises_matrices_and_kernels_but_not_biases():
    rng = np.random.default_rng(0)
    left, right = np.linalg.qr(rng.normal(size=(3, 3)))[0], np.linalg.qr(rng.normal(size=(8, 3)))[0]
    matrix = (left @ np.diag([10.0, 1.0, 0.3]) @ right.T).astype(np.float32)
    bias = np.array([5.0, -0.01, 1.0], np.float32).reshape(3, 1, 1)
    grads = {"matrix": matrix, "kernel": matrix.reshape(3, 2, 2, 2), "bias": bias, "none": None}
    grads["head"] = np.ones((8, 2), np.float32)
    updates = updates_of("muon", jax.device_put(grads), 1)
    # Five Newton-Schulz steps take every singular value to within about a third of 1.
    singular = -left.T @ updates["matrix"][0] @ right / (0.1 * 0.2 * np.sqrt(8))
    assert_allclose(singular, np.eye(3), atol=0.35)
    assert_allclose(updates["kernel"].reshape(1, 3, 8), updates["matrix"], atol=1e-6)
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


@pytest.mark.heavy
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

    @property
    def l2(self):
        return self.task.l2


def test_a_penalty_is_found_through_every_wrapper():
    def found(family):
        return family.sample(jr.key(0)).l2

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


@pytest.mark.heavy
def test_kfac_is_told_of_the_penalty_of_a_task_in_a_family():
    kfac = BASELINES["kfac"]
    family, optimizer = lopt.tasks.Rescaled(Ridge(), (0.5, 2.0)), kfac.make(kfac.setting(1e-4), 1)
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
        "head": layers[0],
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
