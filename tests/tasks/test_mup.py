"""μP's own test: activations, and their changes, keep their size as a network widens."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from lopt.tasks import GPT, CharGRU, CharTransformer, ConvNet, ImageMLP, MuP

pytestmark = pytest.mark.usefixtures("standard_promotion")


def mlp(width):
    return ImageMLP(lopt.datasets.load("digits"), hidden=(width, width), batch_size=32)


def convnet(width):
    return ConvNet(lopt.datasets.load("digits"), channels=(width,), batch_size=8)


def text():
    return lopt.datasets.load("python-docs")


def transformer(width):
    return CharTransformer(text(), width=width, depth=1, length=8, batch_size=8)


def gpt(width):
    return GPT(text(), width=width, depth=1, heads=2, length=8, batch_size=8)


def gru(width):
    return CharGRU(text(), width=width, length=4, batch_size=8)


def activations(model, x):
    """Of one example: those that must keep their size, and those that start ever smaller."""
    if hasattr(model, "layers"):
        first = model.layers[0](x.ravel())
        return [first, model.layers[1](jax.nn.relu(first))], [model(x)]
    if hasattr(model, "convolutions"):
        first = model.convolutions[0](x.reshape(1, 8, 8))
        return [first], [model(x)[0]]
    embedded = jax.vmap(model.embedding)(x)
    if hasattr(model, "cells"):
        return [embedded, model.cells[0](embedded[1], embedded[0])], [model(x)]
    block = model.blocks[0]
    normed, attention = jax.vmap(block.attention_norm)(embedded), block.attention
    queries, keys = (
        jax.vmap(layer)(normed)[:, : attention.qk_size]
        for layer in (attention.query_proj, attention.key_proj)
    )
    logits = queries @ keys.T / attention.qk_size**0.5
    return [embedded, block(embedded, model.activation)], [logits, model(x)]


def sizes(task, optimizer):
    """The RMS of the first activations, and of every activation's change over three steps."""
    unwrap = getattr(task, "unwrap", lambda model: model)
    x = task.batch(jr.key(1), "train")[0]

    @eqx.filter_jit
    def measure(key):
        params, rest = eqx.partition(task.init(key), eqx.is_inexact_array)

        def look(params):
            return jax.vmap(lambda x: activations(unwrap(eqx.combine(params, rest)), x))(x)

        def step(carry, key):
            batch = task.batch(key, "train")
            grads = jax.grad(lambda p: task.loss(eqx.combine(p, rest), batch, key))(carry[0])
            updates, state = optimizer.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        trained = jax.lax.scan(step, (params, optimizer.init(params)), jr.split(key, 3))[0][0]
        before, after = look(params), look(trained)
        found = before[0], jax.tree.map(jnp.subtract, after, before)
        return jnp.stack([jnp.sqrt(jnp.mean(leaf**2)) for leaf in jax.tree.leaves(found)])

    return np.mean([measure(jr.key(seed)) for seed in range(3)], axis=0)


OPTIMIZERS = {
    "adam": lambda: optax.adam(0.01),
    "sgd": lambda: optax.sgd(0.1),
}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (mlp, "adam"),
        (mlp, "sgd"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (convnet, "adam"),
                (gru, "adam"),
                (transformer, "adam"),
                (gpt, "adam"),
            ]
        ),
    ],
)
def test_activations_and_their_changes_keep_their_size_from_width_32_to_1024(make, name):
    narrow, wide = (sizes(MuP(make(width)), OPTIMIZERS[name]()) for width in (32, 1024))
    # Parts that come from the random start shrink with the width, and nothing may grow.
    assert (wide / narrow < 1.6).all() and (wide / narrow > 0.3).all(), wide / narrow


@pytest.mark.heavy
def test_the_standard_parametrisation_fails_that_test():
    narrow, wide = (sizes(mlp(width), OPTIMIZERS["adam"]()) for width in (32, 1024))
    assert (wide / narrow).max() > 5


@pytest.mark.slow
def test_backpropagation_through_training_is_exact_although_the_gradient_is_scaled(x64):
    task = MuP(ImageMLP(lopt.datasets.load("digits"), (8, 8), 4, activation="tanh"))
    for split in None, "valid":
        estimator = lopt.FullBackprop(
            lopt.InnerTraining(task, lopt.ConstantSchedule(3), split), num_tasks=1
        )

        def estimate(log_rate, estimator=estimator):
            meta = Rate(jnp.float64(log_rate))
            return estimator.estimate(meta, estimator.init(meta, jr.key(0)), 0, jr.key(0))[0]

        slope = (estimate(-1 + 1e-5).loss - estimate(-1 - 1e-5).loss) / 2e-5
        np.testing.assert_allclose(estimate(-1).grad.log_rate, slope, rtol=1e-5)


class Rate(lopt.AbstractOptimizer):
    log_rate: jax.Array

    def init(self, params):
        return None

    def update(self, grads, state, params):
        return jax.tree.map(lambda grad: -jnp.exp(self.log_rate) * grad, grads), state


class ByHand(lopt.AbstractTask):
    """Bare matrices, whose names and order say nothing of where they are used."""

    attends: bool = False

    def init(self, key):
        shapes = {"a": (2, 64), "m": (64, 64), "q": (64, 64), "z": (5, 64)}
        return {name: jr.normal(key, shape) for name, shape in shapes.items()}

    def batch(self, key, split):
        return jr.normal(key, (3, 5))

    def loss(self, model, batch, key):
        hidden = jnp.tanh(batch @ model["z"])
        queries, hidden = hidden @ model["q"], hidden @ model["m"]
        mixed = (
            jax.nn.softmax(queries @ hidden.T / 8) @ hidden if self.attends else queries + hidden
        )
        return jnp.mean((mixed @ model["a"].T) ** 2)


def test_the_layers_are_read_from_the_computation():
    task = MuP(ByHand(True), queries={"['q']": 64})
    found = {name: np.sqrt(np.mean(x**2)) for name, x in task.unwrap(task.init(jr.key(0))).items()}
    assert found == pytest.approx({"z": 5**-0.5, "m": 1 / 8, "q": 1 / 16, "a": 32**0.5 / 64}, 1e-5)


def test_flaxs_attention_is_divided_by_the_size_of_a_head():
    linen = pytest.importorskip("flax.linen")

    class Attends(linen.Module):
        @linen.compact
        def __call__(self, x):
            hidden = linen.MultiHeadDotProductAttention(1)(linen.Dense(64)(x.reshape(-1, 8, 8)))
            return linen.Dense(1)(hidden)

    data = lopt.datasets.load("digits")
    task = MuP(lopt.tasks.FlaxTask(Attends(), lambda model, batch: model(batch[0]).mean(), data))
    # The queries' kernel and bias get √(16 / 64), on top of the model's own 1 / √64.
    assert sorted(scaling.gain for scaling in task.scalings)[:3] == [0.5, 0.5, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ByHand(True), r"cannot read this model's attention.*\['a'\], \['m'\]"),
        (lambda: lopt.tasks.Rosenbrock(), "cannot read the parameter .* It reads the weights of"),
        (lambda: lopt.tasks.SoftmaxRegression(lopt.datasets.load("digits")), "no hidden layer"),
        (lambda: lopt.tasks.Rescaled(ByHand()), "Put a family outside"),
    ],
)
def test_a_model_that_cannot_be_read_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        MuP(make())
