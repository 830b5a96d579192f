"""The defaults that a user's task gets, and the families that vary any task."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import lopt
from lopt import tasks
from tests.tasks.suite import KEY, drawn, forward, mlp, run_compiled


class MinimalTask(lopt.AbstractTask):
    """A user's task, with a model that holds a function, and only the two methods it must have."""

    def init(self, key):
        return eqx.nn.MLP(1, "scalar", 4, 1, key=key)

    def loss(self, model, batch, key):
        return (model(jnp.ones(1)) - 2) ** 2


def leaves(tree):
    return jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))


def test_the_optional_hooks_cost_a_task_nothing():
    task, loss = MinimalTask(), np.float32(7)
    assert task.sample(KEY) is task and task.batch(KEY, "train") is None
    assert task.normalise(jax.device_put(loss)) == loss and not task.has_predict()

    def both(task):
        model = task.init(KEY)
        return forward(task, model, None), (task.loss(model, None, KEY), None, {})

    np.testing.assert_equal(*run_compiled(both, task))
    with pytest.raises(NotImplementedError, match="MinimalTask does not define `predict`"):
        task.predict(None, None, KEY)


@pytest.mark.parametrize(("make", "per_tensor"), [(MinimalTask, False), (mlp, True)])
def test_rescaling_keeps_the_loss_and_multiplies_the_gradient(make, per_tensor):
    def measure(family):
        task = family.sample(KEY)
        model, batch = task.init(KEY), task.batch(KEY, "train")
        loss, grads = eqx.filter_value_and_grad(task.loss)(model, batch, KEY)
        predicted = task.predict(model, batch, KEY).loss() if task.has_predict() else loss
        return [loss, predicted], leaves(model), leaves(grads)

    families = make(), tasks.Rescaled(make(), per_tensor=per_tensor)
    plain, rescaled = run_compiled(lambda families: [measure(f) for f in families], families)
    assert_allclose(rescaled[0], plain[0], rtol=1e-5)
    factors = [np.mean(a / b) for a, b in zip(plain[1], rescaled[1], strict=True)]
    assert len(set(np.log(factors).round(2))) == (4 if per_tensor else 1)
    assert not np.allclose(factors, 1, atol=0.1)
    for factor, before, after in zip(factors, plain[2], rescaled[2], strict=True):
        assert_allclose(after / factor, before, rtol=1e-3, atol=1e-6)


def test_sgd_on_a_rescaled_task_needs_its_rate_divided_by_the_factor_squared():
    family, sgd = tasks.Rescaled(tasks.Quadratics(3), 100), optax.sgd(0.1 / 100**2)
    losses = np.asarray(lopt.evaluate(sgd, family, num_steps=5, num_seeds=1, key=KEY).loss)[0]
    # Without the rescaling, each step at rate 0.1 shrinks the distance by 0.8.
    assert_allclose(losses[1:] / losses[:-1], 0.8**2, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "ends"),
    [
        (tasks.Rescaled(tasks.Rosenbrock()), (-3, 3)),
        (tasks.SampledInitScale(tasks.Rosenbrock(), (0.1, 1000)), (-1, 3)),
    ],
)
def test_factors_are_log_uniform(family, ends):
    def ratio(key):
        return family.sample(key).init(KEY) / family.tasks.init(KEY)

    ratios = np.log10(run_compiled(jax.vmap(ratio), jr.split(KEY, 4000)))
    assert_allclose(ratios[:, 0], ratios[:, 1], atol=1e-5)
    assert_allclose(np.quantile(ratios, np.linspace(0, 1, 5)), np.linspace(*ends, 5), atol=0.15)


def test_each_sampled_activation_is_that_of_the_plain_task():
    names = ("relu", "tanh", "sigmoid")

    def losses(family, plain):
        _, model, batch = drawn(plain)
        swap = [eqx.tree_at(lambda m: m.activation, model, getattr(jax.nn, n)) for n in names]
        sampled = jax.vmap(lambda key: family.sample(key).loss(model, batch, KEY))
        return sampled(jr.split(KEY, 600)), [plain.loss(m, batch, KEY) for m in swap]

    sampled, exact = run_compiled(losses, tasks.SampledActivation(mlp(), names), mlp())
    shares = [np.isclose(sampled, loss, rtol=1e-6).mean() for loss in exact]
    assert_allclose(shares, 1 / 3, atol=0.06)
    assert_allclose(sum(shares), 1)


def test_families_nest_and_draw_independently():
    family = tasks.Rescaled(tasks.SampledActivation(tasks.SampledInitScale(MinimalTask())))

    def draw(key):
        task = family.sample(key)
        loss = forward(task, task.init(key), None)[0]
        return jnp.log(task.scale), task.task.index, jnp.log(task.task.task.scale), loss

    *settings, losses = run_compiled(jax.vmap(draw), jr.split(KEY, 2000))
    assert_allclose(np.corrcoef(settings), np.eye(3), atol=0.08)
    assert np.isfinite(losses).all()
