"""Where K-FAC's curvature is exact in theory, it is in float32 too, or it is refused."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import lopt
from lopt.kfac import estimate, ggn_product

pytestmark = pytest.mark.usefixtures("standard_promotion")
NOISE = np.random.default_rng(0).normal(size=(400, 3))
YEARS = np.round(2000 + 8 * NOISE[:, 0])
LINE = {"w": jnp.zeros((3, 1)), "b": jnp.zeros(1)}


def line(p, x, key):
    return lopt.Normal(x @ p["w"] + p["b"], variance=1.0)


def posterior(x, **options):
    return estimate(LINE, predict=line, batches=np.split(x, 4), **options).scale(len(x))


@pytest.mark.parametrize("correct_eigenvalues", [False, True])
@pytest.mark.parametrize(
    "x",
    [
        NOISE * [1e5, 1, 1] + [3e5, 0, 0],
        NOISE * [1e11, 1e-3, 1],
        np.c_[YEARS, NOISE[:, 1:]],
        NOISE + 1013,
        np.c_[1e4 * NOISE[:, 0], 1.2e4 * NOISE[:, 0] + NOISE[:, 1], NOISE[:, 2]],
    ],
    ids=["prices", "extremes", "years", "pressures", "collinear"],
)
def test_a_linear_regression_gets_its_bayesian_error_bars(x, correct_eigenvalues):
    x = x.astype(np.float32)
    found = posterior(x, correct_eigenvalues=correct_eigenvalues)
    rows = np.c_[x, np.ones(len(x))].astype(float)
    root = np.linalg.qr(np.r_[rows, 0.1 * np.eye(4)], "r")  # of the precision, with a prior of 0.01
    assert found.log_det(0.01) == pytest.approx(2 * np.log(np.abs(np.diag(root))).sum(), abs=0.01)
    for row in rows[:5]:
        solved = found.solve({"w": jnp.asarray(row[:3, None]), "b": jnp.ones(1)}, 0.01)
        variance = row @ np.r_[solved["w"][:, 0], solved["b"]]
        assert variance == pytest.approx(np.sum(np.linalg.solve(root.T, row) ** 2), rel=0.01)


def test_what_float32_cannot_hold_is_refused():
    found = posterior(np.c_[1.7e9 + 200 * NOISE[:, :2], NOISE[:, 2]].astype(np.float32))
    with pytest.raises(ValueError, match="float32 cannot hold"):
        found.solve(LINE, 0.01)
    with pytest.raises(Exception, match="float32 cannot hold"):
        jax.block_until_ready(jax.jit(lambda damping: found.log_det(damping))(0.01))
    assert np.isfinite(found.log_det(1e12))


@pytest.mark.heavy
def test_a_row_of_labels_counts_by_its_sum():
    x, (w, v) = NOISE[:12].astype(np.float32), jr.normal(jr.key(0), (2, 3, 4))
    labels = jax.nn.one_hot(np.arange(12) % 4, 4) * np.repeat([0, 1, 2.5], 4)[:, None]

    def predict(w, batch, key):
        return lopt.Categorical(batch[0] @ w, batch[1])

    hessian = jax.hessian(lambda w: predict(w, (x, labels), None).loss())(w).reshape(12, 12)
    product = ggn_product(w, v, predict=predict, batch=(x, labels))
    np.testing.assert_allclose(product.ravel(), hessian @ v.ravel(), atol=1e-5)
    found = estimate(w, predict=predict, batches=[(x, labels)], correct_eigenvalues=True)
    assert found.trace() * found.num_examples == pytest.approx(12 * np.trace(hessian), rel=1e-4)


def test_the_empirical_fisher_counts_a_weight_once():
    x, y = NOISE[:8].astype(np.float32), np.ones((8, 1), np.float32)

    def trace(weight):
        def predict(p, x, key):
            return lopt.Normal(x @ p["w"], y, weight=weight)

        return estimate(LINE, predict=predict, batches=[x], mode="fisher_empirical").trace()

    np.testing.assert_allclose(trace(3.0), 3 * trace(1.0), rtol=1e-5)


@pytest.mark.heavy
def test_a_generic_block_is_the_exact_diagonal():
    x, theta = NOISE[:30].astype(np.float32), jnp.array([0.5, 1.0, 1.5])

    def outputs(theta, x):
        return jnp.sin(x * jnp.cumsum(theta))

    def predict(theta, x, key):
        return lopt.Normal(outputs(theta, x), variance=1.0)

    found = estimate(theta, predict=predict, batches=[x[:20], x[20:]]).multiply(jnp.ones(3))
    expected = np.square(jax.jacobian(outputs)(theta, x)).sum((0, 1)) / 30
    np.testing.assert_allclose(found, expected, 1e-5)


@pytest.mark.heavy
def test_a_model_in_training_mode_is_refused_unless_that_is_meant():
    x = NOISE[:8].astype(np.float32)

    def with_dropout(model, x, key):
        return lopt.Normal(model[1](x, key=key) @ model[0])

    def with_batch_statistics(model, x, key):
        return lopt.Normal(jax.nn.standardize(x @ model[0], 0))

    model = jnp.ones((3, 2)), eqx.nn.Dropout(0.5)
    for predict, cause in (with_dropout, "dropout"), (with_batch_statistics, "BatchNorm"):
        with pytest.raises(ValueError, match=f"{cause}.*inference mode"):
            estimate(model, predict=predict, batches=[x])
    assert estimate(model, predict=with_dropout, batches=[x], training=True).trace() > 0
    clean = estimate(eqx.nn.inference_mode(model), predict=with_dropout, batches=[x])
    assert clean.trace() == pytest.approx(2 * 2 * np.square(x).sum() / 8, rel=1e-5)
