"""A Flax NNX module as a task's model trains as it does in Flax's own loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import lopt

pytestmark = pytest.mark.usefixtures("standard_promotion")

X = 3 + np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
STEPS = 5


class StatefulNet(nnx.Module):
    """BatchNorm, dropout, a layer that is used twice, and an array that is no parameter."""

    def __init__(self, rngs):
        self.first = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.activation = jnp.tanh
        self.tied = self.first
        self.offset = jnp.arange(4.0)

    def __call__(self, x):
        self.last_input = nnx.Intermediate(x)
        return self.tied(self.dropout(self.activation(self.norm(self.first(x))))) + self.offset


def loss_of(model):
    return jnp.mean((model(X) - X) ** 2)


class NNXTask(lopt.AbstractTask):
    def init(self, key):
        return StatefulNet(nnx.Rngs(0))

    def loss(self, model, batch, key):
        return loss_of(model)


def flax_loop(transformation):
    """The training losses, the final model, and its loss in `eval` mode."""
    model = StatefulNet(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(loss_of)(model)
        nnx.pop(model, nnx.Intermediate)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(STEPS)]
    model.eval()
    return np.array(losses), model, nnx.jit(loss_of)(model)


def in_every_family(task):
    """Each with a setting that changes nothing."""
    task = lopt.tasks.SampledInitScale(lopt.tasks.SampledActivation(task, ["tanh"]), 1.0)
    return lopt.tasks.Rescaled(task, 1.0, per_tensor=True)


@pytest.fixture(scope="module")
def with_adamw():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return flax_loop(optax.adamw(0.05, weight_decay=1.0))


@pytest.mark.heavy
@pytest.mark.parametrize("wrap", [lambda x: x, in_every_family], ids=["alone", "in a family"])
def test_evaluate_follows_flax_step_for_step(with_adamw, wrap):
    losses, model, final = with_adamw
    optimizer = optax.adamw(0.05, weight_decay=1.0)
    curves = lopt.evaluate(
        optimizer, wrap(NNXTask()), num_steps=STEPS, num_seeds=1, key=jr.key(0), splits=["test"]
    )
    assert_allclose(curves.loss[0], losses, rtol=1e-4)
    assert_allclose(curves.final["test"]["loss"][0], final, rtol=1e-4)
    for get in (lambda m: m.norm.mean, lambda m: m.norm.var, lambda m: m.tied.kernel):
        assert_allclose(get(curves.params)[...][0], get(model)[...], rtol=1e-3, atol=1e-5)


@pytest.mark.heavy
def test_meta_training_follows_flax_step_for_step():
    unroll = lopt.InnerTraining(NNXTask(), lopt.ConstantSchedule(STEPS))
    estimator, meta = lopt.FullBackprop(unroll, num_tasks=1, trace=True), lopt.LearnableSGD(0.05)
    estimate, _ = estimator.estimate(meta, estimator.init(meta, jr.key(0)), 0, jr.key(0))
    assert_allclose(estimate.trace.losses[0, :, 0], flax_loop(optax.sgd(0.05))[0], rtol=1e-4)


def test_an_equinox_model_is_scored_without_its_dropout():
    class DropoutTask(lopt.AbstractTask):
        def init(self, key):
            return jnp.ones(()), eqx.nn.Dropout(0.5)

        def loss(self, model, batch, key):
            return jnp.sum(model[1](model[0] * jnp.ones(100), key=key) ** 2)

    curves = lopt.evaluate(
        optax.sgd(0.0), DropoutTask(), num_steps=1, num_seeds=1, key=jr.key(0), splits="test"
    )
    assert curves.loss[0, 0] > 120 and curves.final["test"]["loss"][0] == 100
