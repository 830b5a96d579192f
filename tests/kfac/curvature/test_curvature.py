"""One batch's statistics, against dense matrices made by automatic differentiation."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.linalg import block_diag

import lopt
from tests.kfac.curvature import models
from tests.kfac.curvature.helpers import arrays, assert_close, estimate, kfac, statistics
from tests.kfac.curvature.models import KEY, Case, linear, normal, tokens

pytestmark = pytest.mark.usefixtures("x64")


def dense_ggn(outputs, loss, params):
    """Jᵀ H J, for J the Jacobian of `outputs(params)` and H the Hessian of `loss` in them."""
    trained, static = eqx.partition(params, eqx.is_inexact_array)

    @jax.jit
    def compute(trained):
        theta, unravel = ravel_pytree(trained)
        z = outputs(eqx.combine(trained, static))
        jacobian = jax.jacfwd(lambda x: outputs(eqx.combine(unravel(x), static)).ravel())(theta)
        return jacobian.T @ jax.hessian(loss)(z).reshape(z.size, z.size) @ jacobian

    return np.asarray(compute(trained))


def places(layer, params):
    """Where each element that the layer's block sees lies among all the parameters."""
    ends = np.cumsum([x.size for x in arrays(params)])
    leaves = [jnp.asarray(x) for x in np.split(np.arange(ends[-1]), ends[:-1])]
    return np.asarray(jax.jit(layer.join)(leaves))


def deep_linear():
    model = linear(4, 3), linear(3, 5), linear(5, 2)
    return Case(model, lambda m, x: m[2](m[1](m[0](x))), normal(3, 4), "KbKbKb")


def softmax_on_one_example():
    return models.mlp()._replace(x=normal(1, 4))


@pytest.mark.parametrize(
    "make", [deep_linear, softmax_on_one_example, models.convolution, models.embedding]
)
def test_the_kronecker_product_equals_the_dense_ggn_where_it_should_be_exact(make):
    case, softmax = make(), make is softmax_on_one_example

    def predict(params, x, key):
        return (lopt.Categorical if softmax else lopt.Normal)(case.outputs(params, x))

    def loss(z):
        return -jax.nn.log_softmax(z)[0, 0] if softmax else jnp.sum(z**2) / len(z)

    ggn = dense_ggn(lambda params: case.outputs(params, case.x), loss, case.params)
    layers = kfac().layers(case.params, predict=predict, batch=case.x)
    found = statistics(case.params, predict, case.x, "fisher_exact")
    for layer, (a, g) in zip(layers, found, strict=True):
        a = [np.diag(diagonal) for diagonal in np.asarray(a)] if a.ndim == 2 else np.asarray(a)
        index = places(layer, case.params).ravel()
        assert_close(block_diag(*map(np.kron, np.asarray(g), a)), ggn[np.ix_(index, index)])


def three_heads():
    """Two layers, a scale, and a number that only a generic block can take."""
    params = linear(4, 3), normal(3), linear(3, 6), normal()
    return params, (normal(2, 4), tokens(2, size=3), np.array([0.0, 1.0]), normal(2))


def heads(params, x):
    """Three logits, one more, a mean and a variance."""
    z = jax.vmap(lambda x: params[2](params[1] * jnp.tanh(params[0](x))))(x)
    return jnp.concatenate([z[:, :5], jnp.exp(z[:, 5:] + jnp.sin(params[3]))], 1)


def predict_heads(params, batch, key):
    z = heads(params, batch[0])
    return (
        lopt.Categorical(z[:, :3], batch[1]),
        lopt.Bernoulli(z[:, 3], batch[2]),
        lopt.Normal(z[:, 4], batch[3], z[:, 5]),
    )


def dense_curvature(mode, params, batch):
    x, labels, flags, y = batch

    def discrete(z):
        chosen = jnp.sum(z[:, :3] * jax.nn.one_hot(labels, 3), 1)
        return jax.nn.logsumexp(z[:, :3], 1) - chosen + jax.nn.softplus(z[:, 3]) - flags * z[:, 3]

    def standardised(params):
        z = heads(params, x)
        return jnp.concatenate([z[:, :4], z[:, 4:5] * z[:, 5:] ** -0.5, z[:, 5:] ** -0.5], 1)

    def losses(z):
        return discrete(z) + (z[:, 5] * y - z[:, 4]) ** 2 / 2 - jnp.log(z[:, 5])

    def expected_loss(z):
        """Over targets drawn from the model as it is, which makes its Hessian the Fisher."""
        mean, variance = jax.lax.stop_gradient(z[:, 4:]).T
        squares = (mean - z[:, 4]) ** 2 + variance
        return jnp.mean(discrete(z) + (squares / z[:, 5] + jnp.log(z[:, 5])) / 2)

    if mode == "fisher_empirical":
        return dense_ggn(lambda p: losses(standardised(p)), lambda z: jnp.mean(z**2) / 2, params)
    if mode.startswith("ggn"):
        return dense_ggn(standardised, lambda z: jnp.mean(losses(z)), params)
    return dense_ggn(lambda p: heads(p, x), expected_loss, params)


def all_draws(mode, z):
    """Every outcome of the mode's random numbers, in the order of drawing, and its probability."""
    if mode == "fisher_gradients":
        # Three Gauss-Hermite nodes integrate the fourth powers of a normal exactly.
        nodes = [(-(3**0.5), 1 / 6), (0, 2 / 3), (3**0.5, 1 / 6)]
        softmax = np.exp(z[:, :3]) / np.exp(z[:, :3]).sum(1, keepdims=True)
        flags = [[(0, 1 - p), (1, p)] for p in 1 / (1 + np.exp(-z[:, 3]))]
        choices = [*(list(enumerate(p)) for p in softmax), *flags, nodes, nodes]
    else:
        choices = [[(-1, 0.5), (1, 0.5)]] * (z.size if "prop" in mode else len(z))
    table = np.array(list(itertools.product(*choices)))
    return table[..., 0], table[..., 1].prod(1)


@pytest.mark.parametrize(
    "mode",
    [
        "fisher_gradients",
        "fisher_empirical",
        "fisher_exact",
        "fisher_curvature_prop",
        "ggn_exact",
        "ggn_curvature_prop",
    ],
)
def test_every_mode_averaged_over_all_its_draws_is_exact(mode, monkeypatch):
    params, batch = three_heads()
    draws, probabilities = all_draws(mode, np.asarray(jax.jit(heads)(params, batch[0])))

    def with_draws(values):
        num_used = 0

        def take(key, shape, dtype=float):
            nonlocal num_used
            start = num_used % len(values)  # The examples' signs are asked for once per output.
            num_used += math.prod(shape)
            return values[start : start + math.prod(shape)].reshape(shape).astype(dtype)

        monkeypatch.setattr(jr, "rademacher", take)
        monkeypatch.setattr(jr, "normal", take)
        monkeypatch.setattr(jr, "bernoulli", lambda key, p: take(key, p.shape, bool))
        monkeypatch.setattr(jr, "categorical", lambda key, z: take(key, z.shape[:-1], int))
        return [passes for _, passes in estimate(params, predict_heads, batch, mode)]

    found = [np.tensordot(probabilities, x, 1) for x in jax.jit(jax.vmap(with_draws))(draws)]
    matrix = dense_curvature(mode, params, batch)
    # With one row an example, a layer's G is its bias's block of the whole matrix.
    first, scale, second, generic = slice(12, 15), slice(15, 18), slice(36, 42), 42
    diagonal = np.diag(matrix)
    expected = matrix[first, first], diagonal[scale], matrix[second, second], diagonal[generic:]
    assert_close(found, expected)


@pytest.mark.parametrize("mode", ["ggn_exact", "fisher_empirical"])
def test_duplicating_the_batch_changes_nothing(mode):
    case = models.all_sizes_equal()
    twice = jax.tree.map(lambda x: np.concatenate([x, x]), case.batch)
    found = [statistics(case.params, case.predict, batch, mode) for batch in (case.batch, twice)]
    assert_close(*found)


def test_batch_size_names_the_batch_when_it_is_not_the_leading_axis():
    def predict(p, x, key):
        return lopt.Normal(jnp.tanh(x * p[0][None, None]) @ p[1])

    params, x = [normal(2), normal(2, 3)], normal(4, 5, 2)

    def time_major(p, x, key):
        return lopt.Normal(predict(p, x, key).mean.swapaxes(0, 1))

    expected = statistics(params, predict, x, "fisher_exact")
    assert_close(statistics(params, time_major, x.swapaxes(0, 1), "fisher_exact", 4), expected)


def test_a_users_likelihood_gives_its_curvature_in_exact_and_sampled_modes():
    class Poisson(lopt.AbstractLikelihood):
        log_rate: jax.Array
        counts: jax.Array

        def outputs(self):
            return self.log_rate

        def losses(self, outputs):
            return jnp.sum(jnp.exp(outputs) - self.counts * outputs, 1)

        def fisher_root(self, noise):
            return jnp.exp(self.log_rate / 2) * noise

    def predict(w, x, key):
        return Poisson(x @ w, jnp.ones((3, 2)))

    w, x = normal(4, 2) / 4, normal(3, 4)
    expected = np.diag(np.exp(np.asarray(x) @ np.asarray(w)).mean(0))
    assert_close(statistics(w, predict, x, "ggn_exact")[0][1], expected)
    sample = jax.vmap(lambda key: estimate(w, predict, x, "fisher_gradients", key=key)[0][1])
    assert_close(np.mean(jax.jit(sample)(jr.split(KEY, 4000)), 0), expected, 0.05)
