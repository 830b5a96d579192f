"""Whole models: the built-in tasks, Flax, dropout with BatchNorm, and a user's gradient."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax import lax

import lopt
from lopt import tasks
from lopt.kfac import Diagonal, Kronecker
from tests.kfac.curvature.helpers import flat, kfac, total_loss, train
from tests.kfac.curvature.models import KEY, drawn

X = np.random.default_rng(0).random((40, 1, 6, 6), np.float32)


def images():
    return lopt.datasets.from_arrays(X, np.arange(40) % 2)


TASKS = {
    "Autoencoder": lambda: tasks.Autoencoder(images()),
    "CharGRU": lambda: tasks.CharGRU(depth=2),
    "CharTransformer": lambda: tasks.CharTransformer(depth=2),
    "ConvNet": lambda: tasks.ConvNet(images()),
    "ConvNet with BatchNorm": lambda: tasks.ConvNet(images(), batch_norm=True),
    "GPT": lambda: tasks.GPT(lopt.datasets.load("python-docs"), width=16, length=16),
    "ImageMLP": lambda: tasks.ImageMLP(images()),
    "LogisticRegression": lambda: tasks.LogisticRegression(images()),
    "RegressionMLP": lambda: tasks.RegressionMLP(lopt.datasets.from_arrays(X, X[:, 0, 0])),
    "Rescaled": lambda: tasks.Rescaled(tasks.ConvNet(images()), per_tensor=True),
    "SampledActivation": lambda: tasks.SampledActivation(tasks.ImageMLP(images())),
    "SampledInitScale": lambda: tasks.SampledInitScale(tasks.ImageMLP(images())),
    "SoftmaxRegression": lambda: tasks.SoftmaxRegression(images()),
}


def test_only_the_tasks_without_a_network_of_their_own_are_left_out():
    assert set(tasks.__all__) - set(TASKS) == {"FlaxTask", "MuP", "Quadratics", "Rosenbrock"}


@pytest.mark.parametrize("name", TASKS)
def test_every_matrix_and_kernel_of_a_built_in_task_is_kronecker_factored(name):
    layers, shapes = [], []

    def find_layers(tasks):
        task = tasks.sample(KEY)
        model = eqx.nn.delete_init_state(task.init(KEY))
        extra = {"predict": task.predict, "batch": task.batch(KEY, "train")}
        layers.extend(kfac(strict=True).layers(model, **extra))
        shapes.extend(x.shape for x in jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array)))

    eqx.filter_eval_shape(find_layers, TASKS[name]())
    assert sorted(leaf for layer in layers for leaf in layer.leaves) == list(range(len(shapes)))
    for layer in layers:
        is_matrix = len(shapes[layer.leaves[0]]) > 1
        assert isinstance(layer.block, Kronecker if is_matrix else Diagonal), layer.paths


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_every_built_in_task_trains(name):
    optimizer = lopt.KFAC(0.03, 0.9, 1e-2, norm_constraint=1e-3, burn_in=0)
    family = TASKS[name]()
    if name == "Rescaled":
        family = tasks.Rescaled(family.tasks, (0.3, 3.0), per_tensor=True)
    loss = lopt.evaluate(optimizer, family, num_steps=60, num_seeds=1, key=KEY).loss[0]
    assert loss[-5:].mean() < 0.99 * loss[0]


@pytest.mark.slow
def test_a_flax_linen_model_gets_its_blocks_and_trains(standard_promotion):
    nn = pytest.importorskip("flax.linen")

    class Network(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.LayerNorm()(nn.Conv(4, (3,))(nn.Embed(5, 4)(tokens)))
            return nn.Dense(5)(x + nn.MultiHeadDotProductAttention(2)(x))

    def predict(params, tokens, key):
        return lopt.Categorical(Network().apply(params, tokens), (tokens + 1) % 5)

    batches = np.random.default_rng(0).integers(5, size=(40, 8, 6), dtype=np.int32)
    params = drawn(lambda key: Network().init(key, batches[0]))
    optimizer = kfac(strict=True, norm_constraint=0.1)
    layers = optimizer.layers(params, predict=predict, batch=batches[0])
    kinds = sorted((layer.kind, len(layer.leaves)) for layer in layers)
    singles = [("embedding", 1), ("scale", 1), ("shift", 1)]
    assert kinds == [("convolution", 2), *[("dense", 2)] * 5, *singles]
    trained = train(optimizer, params, predict, batches)[0]
    assert jax.jit(total_loss, static_argnums=1)(trained, predict, batches[0]) < 0.5


class DropoutBatchNormNet(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    last: eqx.nn.Linear

    def __init__(self, key):
        self.first = eqx.nn.Linear(4, 16, use_bias=False, key=key)
        self.norm = eqx.nn.BatchNorm(16, "batch", mode="batch", momentum=0.5)
        self.dropout = eqx.nn.Dropout(0.2)
        self.last = eqx.nn.Linear(16, 2, key=key)

    def __call__(self, x, state, key):
        x, state = self.norm(self.first(x), state)
        return self.last(self.dropout(jax.nn.relu(x), key=key)), state


@pytest.mark.slow
def test_a_model_with_dropout_and_batch_norm_trains(standard_promotion):
    def forward(model, batch, key):
        x, y, state = batch
        apply = jax.vmap(model, (0, None, 0), (0, None), axis_name="batch")
        logits, state = apply(x, state, jr.split(key, len(x)))
        return lopt.Categorical(logits, y), state

    def predict(model, batch, key):
        return forward(model, batch, key)[0]

    # The batch is as long as the running statistics, which must not be taken for part of it.
    x = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32) + 3
    y = (x[:, 0] > x[:, 1]).astype(np.int32)
    optimizer = kfac(strict=True, rate="adaptive", adapt_damping=True)

    @jax.jit
    def run():
        model, statistics = eqx.nn.make_with_state(DropoutBatchNormNet)(KEY)
        params, static = eqx.partition(model, eqx.is_inexact_array)

        def body(carry, key):
            model, batch = eqx.combine(carry[0], static), (x, y, carry[1])

            def loss_fn(model):
                likelihood, statistics = forward(model, batch, key)
                return likelihood.loss(), statistics

            (loss, statistics), grads = eqx.filter_value_and_grad(loss_fn, has_aux=True)(model)
            updates, state = optimizer.update(
                grads, carry[2], model, predict=predict, batch=batch, key=key
            )
            return (eqx.apply_updates(carry[0], updates), statistics, state), (loss, state.stats)

        state = optimizer.init(model, predict=predict, batch=(x, y, statistics))
        (_, after, _), history = lax.scan(body, (params, statistics, state), jr.split(KEY, 30))
        return statistics, after, *history

    before, after, loss, stats = run()
    assert loss[-5:].mean() < loss[0] / 4
    assert not np.allclose(flat(before), flat(after))
    # With any other dropout mask than the gradient's, the quadratic model would be far out.
    assert 0.5 < stats.rho[4:].min() <= stats.rho.max() < 2.5


@pytest.mark.slow
def test_variational_monte_carlo_finds_the_ground_state_of_the_harmonic_oscillator():
    def log_psi(p, x):
        return jnp.tanh(x * p["w"] + p["b"]) @ p["v"] - jnp.exp(p["log_width"]) * x**2

    def predict(p, walkers, key):
        return lopt.Normal(jax.vmap(log_psi, (None, 0))(p, walkers), variance=0.25)

    def local_energy(p, x):
        slope, curvature = jax.value_and_grad(jax.grad(log_psi, 1), 1)(p, x)
        return (x**2 - curvature - slope**2) / 2

    def body(carry, key):
        p, state, walkers = carry

        def metropolis(x, key):
            move, accept = jr.split(key)
            new = x + jr.normal(move, x.shape)
            gain = 2 * (predict(p, new, None).mean - predict(p, x, None).mean)
            return jnp.where(jnp.log(jr.uniform(accept, x.shape)) < gain, new, x), None

        walkers = lax.scan(metropolis, walkers, jr.split(key, 10))[0]
        energy = jax.vmap(local_energy, (None, 0))(p, walkers)
        # This is the gradient of the energy, and of no likelihood.
        advantage = 2 * (energy - energy.mean())
        grads = jax.grad(lambda p: jnp.mean(advantage * predict(p, walkers, None).mean))(p)
        updates, state = optimizer.update(grads, state, p, predict=predict, batch=walkers)
        return (eqx.apply_updates(p, updates), state, walkers), (energy.mean(), energy.std())

    draws = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32) / 2
    p = dict(zip("wbv", draws, strict=True)) | {"log_width": np.full((), 0.5, np.float32)}
    optimizer = kfac(rate=0.1, damping=1e-2, norm_constraint=1e-2, mode="fisher_exact")
    walkers = np.zeros(256, np.float32)
    state = optimizer.init(p, predict=predict, batch=walkers)
    run = jax.jit(lambda carry: lax.scan(body, carry, jr.split(KEY, 200))[1])
    energy, spread = run((p, state, walkers))
    assert energy[:3].mean() > 0.6
    assert abs(energy[-20:].mean() - 0.5) < 1e-3
    assert spread[-20:].mean() < 1e-2  # Only an eigenstate has the same energy everywhere.
