"""Each task's loss against its formula, written out in NumPy."""

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, signal, special

from lopt import tasks
from lopt.datasets import from_arrays
from lopt.tasks.supervised import accuracy
from tests.tasks.suite import KEY, data, drawn, forward, mlp, run_compiled


def run(task):
    """A model with random weights, a batch, and the loss and metrics that the task gives them."""
    rng = np.random.default_rng(0)

    def fill(leaf):
        is_array = isinstance(leaf, jax.ShapeDtypeStruct)
        return rng.normal(0, 0.4, leaf.shape).astype(leaf.dtype) if is_array else leaf

    def run(task, model):
        batch = task.batch(KEY, "train")
        loss, _, metrics = forward(task, model, batch)
        return batch, loss, metrics

    model = jax.tree.map(fill, eqx.filter_eval_shape(task.init, KEY))
    return model, *run_compiled(run, task, model)


def dense(layer, x):
    return x @ layer.weight.T + (0 if layer.bias is None else layer.bias)


def layer_norm(layer, x):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return layer.weight * x + layer.bias


def check_classifier(logits, y, loss, metrics):
    chosen = np.take_along_axis(special.log_softmax(logits, -1), y[..., None], -1)
    assert_allclose(loss, -chosen.mean(), rtol=1e-5)
    assert_allclose(metrics["accuracy"], np.mean(logits.argmax(-1) == y), rtol=1e-6)


def test_a_plain_quadratic_is_the_squared_distance_to_a_normal_target():
    def run(family):
        task, model, batch = drawn(family)
        return task.target, model, task.loss(model, batch, KEY)

    target, model, loss = run_compiled(run, tasks.Quadratics(2000))
    assert_allclose(loss, np.sum((model - target) ** 2), rtol=1e-5)
    assert_allclose(np.cov(target, model), np.eye(2), atol=0.1)


def test_quadratics_have_the_condition_and_the_noise_that_were_drawn():
    def measure(key):
        task = tasks.Quadratics(3, condition=(10, 1000), noise=0.5).sample(key)
        hessian = jax.hessian(task.loss)(task.target, None, key)
        batch = task.batch(jr.fold_in(key, 1), "train")
        assert task.batch(key, "test") is None
        return hessian, batch, task.loss(task.target + batch, batch, key)

    hessians, noise, minima = run_compiled(jax.vmap(measure), jr.split(KEY, 1000))
    low, middle, high = np.linalg.eigvalsh(hessians / 2).T
    assert_allclose(high, 1, rtol=1e-4)
    assert_allclose(middle, np.sqrt(low), rtol=1e-3)
    assert_allclose(np.quantile(-np.log10(low), [0, 0.25, 0.5, 1]), [1, 1.5, 2, 3], atol=0.1)
    assert np.abs(hessians[:, 0, 1]).mean() > 0.1
    assert_allclose(noise.std(), 0.5, rtol=0.05)
    assert not minima.any()


def test_rosenbrock_is_scipys():
    model, _, loss, _ = run(tasks.Rosenbrock(5))
    assert_allclose(loss, optimize.rosen(model), rtol=1e-5)


def test_logistic_regression_is_the_sigmoid_of_one_score():
    model, (x, y), loss, metrics = run(tasks.LogisticRegression(data("two-moons")))
    p = special.expit(dense(model, x))
    check_classifier(np.log(np.hstack([1 - p, p])), y, loss, metrics)


def test_softmax_regression_is_one_dense_layer():
    model, (x, y), loss, metrics = run(tasks.SoftmaxRegression(data("wine")))
    check_classifier(dense(model, x), y, loss, metrics)


def test_the_image_mlp_has_relu_layers_and_clips_at_one_and_a_half_log_classes():
    task = tasks.ImageMLP(data("digits"), hidden=(7, 5), batch_size=20)
    model, (x, y), loss, metrics = run(task)
    assert [layer.weight.shape for layer in model.layers] == [(7, 16), (5, 7), (10, 5)]
    first, second, last = model.layers
    logits = dense(last, dense(second, dense(first, x.reshape(20, 16)).clip(0)).clip(0))
    check_classifier(logits, y, loss, metrics)
    clipped = run_compiled(jax.vmap(mlp().normalise), np.array([3.4, 3.5], np.float32))
    assert_allclose(clipped, [3.4, 1.5 * np.log(10)], rtol=1e-6)


def test_ties_and_nans_are_never_accurate():
    logits = np.array([[1, 0], [0, 0], [np.nan, 0], [1, np.nan]], np.float32)
    assert run_compiled(accuracy, logits, np.zeros(4, np.int32)) == 0.25


def convolve(layer, images):
    """Stride 2 and padding 1, with no bias."""
    padded = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])
    maps = [signal.correlate(padded, kernel[None], "valid", "direct") for kernel in layer.weight]
    return np.concatenate(maps, 1)[..., ::2, ::2]


@pytest.mark.parametrize("shape", [(2, 5, 7), (5, 7)])
def test_the_conv_net_matches_scipys_strided_correlation(shape):
    images = from_arrays(np.random.default_rng(0).normal(size=(30, *shape)), np.arange(30) % 3)
    model, (x, y), loss, metrics = run(tasks.ConvNet(images, (3, 4), 8))
    x = x.reshape(8, -1, 5, 7)
    for layer in model.convolutions:
        x = (convolve(layer, x) + layer.bias).clip(0)
    check_classifier(dense(model.head, x.reshape(8, -1)), y, loss, metrics)


def test_batch_norm_trains_on_the_batchs_statistics_and_scores_on_those_it_has_seen():
    def run(family):
        task, model, batch = drawn(family)
        loss, state, metrics = forward(task, model, batch)
        fresh = task.batch(KEY, "test")
        scored, after, scores = forward(task, model, fresh, state, inference=True)
        untrained = forward(task, model, fresh, inference=True)[0]
        results = [(batch, loss, metrics), (fresh, scored, scores)]
        return model, results, untrained, jax.tree.leaves(state), jax.tree.leaves(after)

    task = tasks.ConvNet(data("digits"), (3,), 16, batch_norm=True)
    model, results, untrained, state, after = run_compiled(run, task)
    training_maps = convolve(model.convolutions[0], results[0][0][0])
    mean, variance = (f(training_maps, (0, 2, 3), keepdims=True) for f in (np.mean, np.var))
    for (x, y), loss, metrics in results:
        x = (convolve(model.convolutions[0], x) - mean) / np.sqrt(variance + 1e-5)
        check_classifier(dense(model.head, x.clip(0).reshape(16, -1)), y, loss, metrics)
    np.testing.assert_equal(after, state)
    assert np.isfinite(untrained)


def test_regression_sums_its_squared_errors_within_an_example():
    model, (x, y), loss, _ = run(tasks.RegressionMLP(data("plane"), hidden=()))
    assert_allclose(loss, np.mean(np.sum((dense(model.layers[0], x) - y) ** 2, 1)), rtol=1e-5)


@pytest.mark.parametrize("likelihood", ["bernoulli", "normal"])
def test_the_autoencoder_has_a_linear_code(likelihood):
    task = tasks.Autoencoder(data("digits"), (6,), 8, code_size=2, likelihood=likelihood, l2=0.1)
    model, (x, _), loss, metrics = run(task)
    x, (a, b, c, d) = x.reshape(8, 16), model.layers
    out = dense(d, np.tanh(dense(c, dense(b, np.tanh(dense(a, x))))))
    out = special.expit(out) if likelihood == "bernoulli" else out
    expected = error = np.sum((out - x) ** 2) / 8
    if likelihood == "bernoulli":
        expected = -np.sum(x * np.log(out) + (1 - x) * np.log(1 - out)) / 8
    penalty = 0.05 * sum(np.sum(leaf**2) for leaf in jax.tree.leaves(model.layers))
    assert b.weight.shape == (2, 6)
    assert_allclose([loss, metrics["squared_error"]], [expected + penalty, error], rtol=1e-5)


def test_the_transformer_attends_only_to_the_past():
    task = tasks.CharTransformer(
        data("text"), width=8, depth=2, heads=2, length=5, batch_size=3, activation="relu"
    )
    model, (tokens, y), loss, metrics = run(task)
    np.testing.assert_array_equal(tokens[:, 1:], y[:, :-1])
    x = model.embedding.weight[tokens] + model.positions.weight
    for block in model.blocks:
        layers = block.attention.query_proj, block.attention.key_proj, block.attention.value_proj
        normed = layer_norm(block.attention_norm, x)
        q, k, v = (dense(layer, normed).reshape(3, 5, 2, 4) for layer in layers)
        scores = np.where(np.tri(5), np.einsum("bihd,bjhd->bhij", q, k) / np.sqrt(4), -np.inf)
        mixed = np.einsum("bhij,bjhd->bihd", special.softmax(scores, -1), v)
        x = x + dense(block.attention.output_proj, mixed.reshape(3, 5, 8))
        x = x + dense(block.down, dense(block.up, layer_norm(block.dense_norm, x)).clip(0))
    check_classifier(dense(model.head, layer_norm(model.norm, x)), y, loss, metrics)


def test_the_gru_matches_its_gate_equations():
    task = tasks.CharGRU(data("text"), width=4, depth=2, length=5, batch_size=3)
    model, (tokens, y), loss, metrics = run(task)
    x = model.embedding.weight[tokens]
    for cell in model.cells:
        hidden = np.zeros((3, 4))
        for time in range(5):
            new = np.split(x[:, time] @ cell.weight_ih.T + cell.bias, 3, -1)
            old = np.split(hidden @ cell.weight_hh.T, 3, -1)
            reset, keep = special.expit(new[0] + old[0]), special.expit(new[1] + old[1])
            proposal = np.tanh(new[2] + reset * (old[2] + cell.bias_n))
            x[:, time] = hidden = keep * hidden + (1 - keep) * proposal
    check_classifier(dense(model.head, x), y, loss, metrics)


@pytest.mark.parametrize("make", [tasks.CharTransformer, tasks.CharGRU])
def test_language_models_read_english_by_default(make):
    assert eqx.tree_equal(make().data, data("python-docs"))


@pytest.mark.parametrize("make", [tasks.SoftmaxRegression, tasks.Autoencoder])
def test_a_batch_comes_from_the_split_that_was_asked_for(make):
    rows = from_arrays(np.arange(10) / 10, np.arange(10) % 2)
    batches = run_compiled(lambda t: [t.batch(KEY, s)[0] for s in ("valid", "test")], make(rows))
    assert_allclose(np.ravel([np.unique(batch) for batch in batches]), np.asarray(rows.x)[8:])
