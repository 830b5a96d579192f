"""The likelihoods' losses and curvature, against SciPy and automatic differentiation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import lopt
from tests.kfac.curvature.helpers import assert_close

pytestmark = pytest.mark.usefixtures("x64")

Z = np.random.default_rng(0).normal(size=(2, 2, 3))
LABELS = np.array([[2, 0], [1, 1]])
ONE_HOT = np.eye(3)[LABELS]
LOG_P = (ONE_HOT * special.log_softmax(Z, -1)).sum(-1)


@pytest.mark.parametrize(
    ("make", "log_density"),
    [
        (lambda z: lopt.Categorical(z, LABELS), LOG_P),
        (lambda z: lopt.Categorical(z, ONE_HOT, weight=0.5), LOG_P / 2),
        (lambda z: lopt.Bernoulli(z, ONE_HOT), stats.bernoulli.logpmf(ONE_HOT, special.expit(Z))),
        (lambda z: lopt.Normal(z, ONE_HOT), stats.norm.logpdf(ONE_HOT, Z, 0.5**0.5)),
        (lambda z: lopt.Normal(z, ONE_HOT, z**2), stats.norm.logpdf(ONE_HOT, Z, abs(Z))),
    ],
)
def test_the_loss_is_summed_within_examples_and_averaged_over_them(make, log_density):
    assert_close(jax.jit(lambda z: make(z).loss())(Z), -np.array(log_density.sum() / 2))


@pytest.mark.parametrize(
    "make",
    [
        lambda z: lopt.Categorical(z, LABELS, weight=np.array([0.0, 3.0])),
        lambda z: lopt.Bernoulli(z, ONE_HOT, weight=np.array([0.0, 1.0, 3.0])),
        lambda z: lopt.Normal(z, ONE_HOT, 0.3, weight=2.0),
    ],
)
def test_both_roots_square_to_the_hessian(make):
    @jax.jit
    def matrices(z):
        likelihood = make(z)
        outputs = likelihood.outputs()
        roots = [
            jax.jacfwd(root)(outputs) for root in (likelihood.fisher_root, likelihood.ggn_root)
        ]
        return jax.tree.leaves([jax.hessian(lambda z: 2 * make(z).loss())(z), roots])

    hessian, *roots = (np.reshape(x, (Z.size, Z.size)) for x in matrices(Z))
    assert_close([root @ root.T for root in roots], [hessian, hessian])


def test_a_label_that_is_no_class_is_nan_unless_it_is_masked():
    loss = jax.jit(lambda y, weight: lopt.Categorical(Z[0], y, weight=weight).loss())
    assert np.isnan(loss(np.array([2, 3]), np.ones(2)))
    assert np.isnan(loss(np.array([2, -1]), np.ones(2)))
    assert_close(loss(np.array([2, -1]), np.array([1.0, 0.0])), -np.array(LOG_P[0, 0] / 2))


@pytest.mark.parametrize(
    "make",
    [
        lambda z, y, weight: lopt.Categorical(z, y, weight=weight[:, 0]),
        lambda z, y, weight: lopt.Bernoulli(z, y, weight=weight),
        lambda z, y, weight: lopt.Normal(z, y, jnp.abs(z), weight=weight),
    ],
)
def test_outputs_and_targets_of_weight_zero_may_be_anything(make):
    @jax.jit
    def results(z, y):
        def loss(z):
            return make(z, y, np.array([[2.0], [0.0]])).loss()

        likelihood, key = make(z, y, np.array([[2.0], [0.0]])), jax.random.key(0)
        noise = jax.tree.map(jnp.ones_like, likelihood.outputs())
        roots = (
            likelihood.fisher_root(noise),
            likelihood.ggn_root(noise),
            likelihood.sample_gradient(key),
        )
        return loss(z), (jax.grad(loss)(z), roots)

    expected = results(Z[0], ONE_HOT[0])
    assert not any(np.any(x[1]) for x in jax.tree.leaves(expected[1]))
    for filler in (np.nan, np.inf, -np.inf, 0):
        z, y = (np.stack([x[0, 0], np.full(3, filler)]) for x in (Z, ONE_HOT))
        assert_close(results(z, y), expected)


@pytest.mark.parametrize("family", [lopt.Categorical, lopt.Bernoulli])
def test_saturated_logits_leave_the_curvature_differentiable(family):
    gradient = jax.jit(jax.grad(lambda z: jnp.sum(family(z).fisher_root(jnp.ones_like(z)))))
    assert np.isfinite(gradient(np.array([[-1e4, 0.0, 1e4]]))).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lopt.Categorical(Z[0], LABELS[:, :1]), r"integers of shape \(2,\)"),
        (lambda: lopt.Categorical(Z, LABELS * 1.0), "got float64"),
        (lambda: lopt.Categorical(Z[0, 0], 1), r"jax.vmap\(model\)"),
        (lambda: lopt.Categorical(Z).loss(), "needs the likelihood's `labels`"),
        (lambda: lopt.Bernoulli(Z[0, :, :1], LABELS[0]), "they are not broadcast"),
        (lambda: lopt.Normal(Z, Z[0]), "must have the shape of `mean`"),
        (lambda: lopt.Normal(LABELS, LABELS), "must be floating-point"),
        (lambda: lopt.Normal(1j * Z), "`mean` must be real"),
        (lambda: lopt.Normal(Z, 1j * Z), "`targets` must be real"),
        (lambda: lopt.Normal(Z, Z, 1j * Z), "`variance` must be real"),
        (lambda: lopt.Bernoulli(Z, weight=1j), "`weight` must be real"),
        (lambda: lopt.Categorical(Z, 1j * ONE_HOT), "`labels` must be real"),
        (lambda: lopt.Normal(Z, Z, variance=0), "`variance` must be a finite number"),
        (lambda: lopt.Normal(Z, Z, weight=np.ones(2)), "`weight` must broadcast"),
    ],
)
def test_bad_arguments_are_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()
