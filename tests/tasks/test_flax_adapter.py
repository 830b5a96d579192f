"""`FlaxTask` against the training loops that Flax's own guides write."""

import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from flax import nnx

import lopt
from lopt._internal.trees import side_key
from lopt.tasks import FlaxTask
from tests.tasks.suite import data

pytestmark = pytest.mark.usefixtures("standard_promotion")

STEPS, SGD = 5, optax.sgd(0.1, momentum=0.9)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(8)(x))
        self.sow("losses", "size", jnp.mean(x**2))
        return nn.Dense(3)(nn.Dropout(0.3, deterministic=not train)(nn.relu(x)))


class LinenWithField(nn.Module):
    deterministic: bool = True

    @nn.compact
    def __call__(self, x):
        return Linen()(x, not self.deterministic)


class NNX(nnx.Module):
    def __init__(self, *, rngs):
        self.hidden = nnx.Linear(13, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.head = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def likelihood(model, batch):
    return lopt.Categorical(model(batch[0]), batch[1])


def likelihood_by_mode(model, batch, train):
    logits = model(batch[0], train=train)
    return lopt.Categorical(logits, batch[1]), {"largest": logits.max()}


def trained(task):
    """lopt's run; and the key of its model, its batches and their keys, and its test batches."""
    curves = lopt.evaluate(SGD, task, num_steps=STEPS, num_seeds=1, key=jr.key(0), splits=["test"])
    _, start_key, step_key, score_key = jr.split(jr.split(jr.key(0), 1)[0], 4)
    steps = [
        (task.batch(key, "train"), jr.split(side_key(key, "step"))[0])
        for key in jr.split(step_key, STEPS)
    ]
    tests = jax.vmap(lambda key: task.batch(jr.split(key)[0], "test"))(jr.split(score_key, 32))
    return curves, jr.split(start_key, 3)[0], steps, jax.tree.map(jnp.concatenate, tests)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "loss", "modes"),
    [
        (Linen(), likelihood_by_mode, None),
        pytest.param(LinenWithField, likelihood, "field", marks=pytest.mark.slow),
    ],
)
def test_a_linen_model_trains_and_is_scored_as_in_flax_step_for_step(model, loss, modes):
    curves, model_key, steps, test = trained(FlaxTask(model, loss, data("wine"), 16))

    def apply(variables, x, train, **options):
        if modes == "field":
            return LinenWithField(not train).apply(variables, x, **options)
        return Linen().apply(variables, x, train, **options)

    @jax.jit
    def step(params, statistics, state, batch, key):
        def objective(params):
            variables = {"params": params, "batch_stats": statistics}
            options = {"rngs": {"dropout": key}, "mutable": ["batch_stats"]}
            logits, changed = apply(variables, batch[0], True, **options)
            return cross_entropy(logits, batch[1]), changed["batch_stats"]

        (value, statistics), grads = jax.value_and_grad(objective, has_aux=True)(params)
        updates, state = SGD.update(grads, state)
        return value, optax.apply_updates(params, updates), statistics, state

    variables = jax.jit((LinenWithField() if modes else model).init)(model_key, test[0])
    carry, losses = (
        (variables["params"], variables["batch_stats"], SGD.init(variables["params"])),
        [],
    )
    for batch, key in steps:
        value, *carry = step(*carry, batch, key)
        losses.append(value)
    np.testing.assert_allclose(curves.loss[0], losses, rtol=1e-4)
    logits = apply({"params": carry[0], "batch_stats": carry[1]}, test[0], False)
    assert curves.final["test"]["loss"][0] == pytest.approx(
        float(cross_entropy(logits, test[1])), rel=1e-4
    )


@pytest.mark.heavy
def test_an_nnx_model_trains_and_is_scored_as_in_flax_step_for_step():
    def loss(model, batch):
        return cross_entropy(model(batch[0]), batch[1])

    curves, model_key, steps, test = trained(task := FlaxTask(NNX, loss, data("wine"), 16))
    assert not task.has_predict()

    @nnx.jit
    def step(model, optimizer, batch):
        value, grads = nnx.value_and_grad(loss)(model, batch)
        optimizer.update(model, grads)
        return value

    model = NNX(rngs=nnx.Rngs(model_key))
    optimizer = nnx.Optimizer(model, SGD, wrt=nnx.Param)
    losses = [step(model, optimizer, batch) for batch, _ in steps]
    np.testing.assert_allclose(curves.loss[0], losses, rtol=1e-4)
    model.eval()
    assert curves.final["test"]["loss"][0] == pytest.approx(float(loss(model, test)), rel=1e-4)


@pytest.mark.heavy
def test_episodes_start_from_an_nnx_module_s_weights_with_dropout_of_their_own():
    model, batch = NNX(rngs=nnx.Rngs(0)), data("wine").split("test")
    task = FlaxTask(model, likelihood, lambda key, split: batch)
    curves = lopt.evaluate(optax.sgd(0.0), task, num_steps=2, num_seeds=2, key=jr.key(0))
    assert len(np.unique(curves.loss)) == 4
    np.testing.assert_array_equal(curves.params.head.kernel[...][1], model.head.kernel[...])
    assert not model.norm.mean[...].any()


@pytest.mark.slow
@pytest.mark.parametrize(("model", "loss"), [(Linen(), likelihood_by_mode), (NNX, likelihood)])
def test_kfac_trains_a_wrapped_task_and_an_optimizer_is_meta_trained_on_it(model, loss):
    task = pickle.loads(pickle.dumps(FlaxTask(model, loss, data("wine"), 32)))
    family = lopt.tasks.Rescaled(task, 2.0)
    curves = lopt.evaluate(
        lopt.KFAC(0.1, 0.0, 0.1), family, num_steps=40, num_seeds=1, key=jr.key(0)
    )
    assert curves.loss[0, -5:].mean() < 0.4 * curves.loss[0, 0]
    estimator = lopt.PES(
        lopt.InnerTraining(family, lopt.ConstantSchedule(10)), num_tasks=4, window=5
    )
    trainer = lopt.Trainer(estimator, optax.adam(0.1))
    assert lopt.run(trainer, lopt.LearnableSGD(1e-3), steps=30, progress=False).meta.rate > 3e-3


def test_predict_is_given_the_state_that_forward_was():
    class Counting(lopt.AbstractTask):
        def init(self, key):
            return jnp.zeros(())

        def loss(self, model, batch, key):
            return model

        def init_state(self, model):
            return jnp.float32(10)

        def forward(self, model, state, batch, key, *, step, inference):
            return model, state + 1, {}

        def predict(self, model, batch, key, state):
            return state

    class AddsPrediction(lopt.AbstractOptimizer):
        def init(self, params, **extra):
            return None

        def update(self, grads, state, params, **extra):
            return extra["predict"](params, None, extra["key"]), state

    family = lopt.tasks.Rescaled(Counting(), 1.0)
    curves = lopt.evaluate(AddsPrediction(), family, num_steps=4, num_seeds=1, key=jr.key(0))
    assert curves.loss[0].tolist() == [0, 10, 21, 33]


def test_an_equinox_state_may_be_used_up_by_every_call_that_is_given_it():
    class Counting(lopt.AbstractTask):
        def init(self, key):
            return jnp.zeros(()), eqx.nn.StateIndex(jnp.float32(10))

        def loss(self, model, batch, key):
            return model[0]

        def init_state(self, model):
            return eqx.nn.State(model)

        def forward(self, model, state, batch, key, *, step, inference):
            count = state.get(model[1])
            return model[0], state.set(model[1], count + 1), {}

        def predict(self, model, batch, key, state):
            return state.set(model[1], -state.get(model[1])).get(model[1])

    class AsksTwice(lopt.AbstractOptimizer):
        def init(self, params, **extra):
            return None

        def update(self, grads, state, params, *, predict, loss_fn, key, **extra):
            update = predict(params, None, key) + predict(params, None, key) - loss_fn(params)
            return jax.tree.map(lambda _: update, params), state

    curves = lopt.evaluate(AsksTwice(), Counting(), num_steps=4, num_seeds=1, key=jr.key(0))
    assert curves.loss[0].tolist() == [0, -20, -22, -24]


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x) + jr.normal(self.make_rng("latent"))


@pytest.mark.parametrize(
    ("model", "loss", "message"),
    [
        (Linen(), likelihood, "told its mode by `train`.*`train=train`"),
        (Linen(), lambda model, batch, train: likelihood(model, batch), "stays in training mode"),
        (Noisy(), likelihood, "InvalidRngError.*name their streams in `streams`"),
        (NNX, lambda model, batch: model(batch[0]), r"must return a scalar .* got f32\[128,3\]"),
        (lambda rngs: {}, likelihood, "must make an NNX module, got a dict"),
        (np.ones(3), likelihood, "must be a Linen module"),
    ],
)
def test_a_model_that_would_be_scored_wrongly_is_refused_at_once(model, loss, message):
    with pytest.raises(ValueError, match=message):
        FlaxTask(model, loss, data("wine"))


def test_a_stream_that_is_named_is_there_in_inference():
    assert FlaxTask(Noisy(), likelihood, data("wine"), streams=["latent"]).has_predict()
