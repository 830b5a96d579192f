"""`InnerTraining`'s scores, on a task whose every step can be worked out by hand."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import pytest

import lopt


class Halving(lopt.AbstractOptimizer):
    rate: jax.Array

    def init(self, params, **extra):
        return extra["num_steps"]

    def update(self, grads, state, params, **extra):
        return jax.tree.map(lambda grad: -self.rate * grad, grads), state

    def metrics(self, state):
        return {"num_steps": state}


class Bowl(lopt.AbstractTask):
    """(x - target)^2 from x = 4. The target is 0 in training, 1 in validation and 3 in test."""

    def init(self, key):
        return {"x": jnp.float32(4), "count": jnp.int32(5), "act": jnp.square}

    def batch(self, key, split):
        return jnp.float32({"train": 0, "valid": 1, "test": 3}[split])

    def loss(self, model, batch, key):
        return model["act"](model["x"] - batch)

    def init_state(self, model):
        return jnp.float32(0)

    def forward(self, model, state, batch, key, *, step, inference):
        aux = {"accuracy": 1 / model["x"], "calls": state, "step": step, "inference": inference}
        return self.loss(model, batch, key), state + 1, jax.tree.map(jnp.asarray, aux)

    def normalise(self, loss):
        return jnp.minimum(loss, 10)


def play(rate=0.25, **settings):
    unroll = lopt.InnerTraining(Bowl(), lopt.ConstantSchedule(3), **settings)
    meta, key = Halving(jnp.float32(rate)), jr.key(0)
    task = unroll.sample(key)
    state, scores = unroll.init(meta, task, jnp.int32(3), key), []
    for _ in range(3):
        state, score, scalars = unroll.step(meta, task, state, key)
        scores.append(float(score))
    return scores, scalars


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [10, 4, 1]),
        ({"split": "train"}, [4, 1, 0.25]),
        ({"split": "valid"}, [1, 0, 0.25]),
        ({"metric": "accuracy", "maximise": True}, [0.75, 0.5, 0]),
        ({"metric": "accuracy", "maximise": False, "split": "test"}, [0.5, 1, 2]),
        ({"metric": "calls", "maximise": False}, [0, 1, 2]),
    ],
)
def test_a_step_is_scored_by_the_split_and_metric_asked_for(settings, expected):
    assert play(**settings)[0] == expected


def test_the_task_and_the_optimizer_report_their_own_scalars():
    scalars = play()[1]
    assert (scalars["task/step"], scalars["optimizer/num_steps"]) == (2, 3)
    assert not scalars["task/inference"] and play(split="valid")[1]["task/inference"]


@pytest.mark.parametrize("settings", [{}, {"metric": "accuracy", "maximise": True}])
def test_neither_clipping_nor_a_bounded_metric_hides_a_divergence(settings):
    assert jnp.isnan(play(rate=1e30, **settings)[0][1])


def test_a_metric_that_the_task_lacks_is_refused_at_construction():
    with pytest.raises(ValueError, match=r"`metric` is 'acuracy'.*Did you mean 'accuracy'"):
        lopt.InnerTraining(Bowl(), lopt.ConstantSchedule(3), metric="acuracy", maximise=True)


class Dropping(lopt.AbstractTask):
    """Its loss shows its initial parameter, its batch and its dropout, each a random draw."""

    def init(self, key):
        return jr.normal(key)

    def batch(self, key, split):
        return jr.normal(key)

    def loss(self, model, batch, key):
        return model + batch + jr.normal(key)


@pytest.mark.heavy
def test_a_pair_shares_parameters_batches_and_dropout_which_are_independent():
    unroll = lopt.InnerTraining(Dropping(), lopt.ConstantSchedule(1))
    estimator, meta = lopt.PES(unroll, num_tasks=500, window=4, trace=True), Halving(jnp.float32(0))
    estimate, _ = estimator.estimate(meta, estimator.init(meta, jr.key(0)), 0, jr.key(1))
    losses = estimate.trace.losses
    assert eqx.tree_equal(losses[..., 0], losses[..., 1])
    assert losses.var() == pytest.approx(3, rel=0.12)


@pytest.mark.heavy
def test_evolution_can_follow_accuracy_which_has_no_gradient(standard_promotion):
    task = lopt.tasks.SoftmaxRegression(lopt.datasets.load("digits"), batch_size=64)
    unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(10), "valid", "accuracy", maximise=True)
    estimator, meta = lopt.FullES(unroll, num_tasks=8, sigma=0.3), lopt.LearnableSGD(0.1)
    estimate, _ = estimator.estimate(meta, estimator.init(meta, jr.key(0)), 0, jr.key(1))
    assert estimate.loss == pytest.approx(1 - float(estimate.metrics["task/accuracy"]), abs=1e-5)
    assert jax.tree.leaves(estimate.grad)[0] < 0, "a larger rate learns more in ten steps"
