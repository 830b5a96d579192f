"""Real weights on complex signals, against the same model in real arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lopt
from tests.kfac.curvature.helpers import assert_close, first_step, kfac, statistics
from tests.kfac.curvature.models import Case, normal, tokens
from tests.kfac.curvature.test_discovery import check_blocks_and_signals

pytestmark = pytest.mark.usefixtures("x64", "standard_promotion")


def signal(*shape):
    return np.asarray(normal(*shape)) + 1j * np.asarray(normal(*shape, seed=1))


def parts(z, axis=0):
    return jnp.stack([z.real, z.imag], axis)


def as_complex(x):
    return x.astype(complex)


def dense_layers(cast=as_complex):
    """A bias, a scale and a shift; an imaginary bias; a weight that is also used on real rows."""

    def apply(p, x):
        hidden = jnp.tanh((x @ p[0] + cast(p[1])) / 4) * p[2] + p[3]
        return parts(hidden @ p[4] + 1j * cast(p[5]) + (hidden @ p[6]) * (hidden.real @ p[6]))

    params = [normal(4, 3), *normal(3, 3), normal(3, 2), normal(2), normal(3, 2, seed=1)]
    return Case(params, apply, signal(3, 4), "KbDDKbK")


def convolution(cast=as_complex):
    def apply(p, x):
        kernel = p[0].astype(complex)
        return parts(1j**0.3 * (lax.conv(x[None], kernel, (1,), "SAME")[0] + cast(p[1])[:, None]))

    return Case([normal(3, 2, 2), normal(3)], apply, signal(3, 2, 4), "Kb")


def recurrence():
    def apply(p, x):
        return parts(lax.scan(lambda h, x: (1j * (p[0] @ h) * p[1] + x, None), x[0], x)[0])

    return Case([normal(2, 2), normal(2)], apply, signal(3, 4, 2), "KD")


def phases(cast=as_complex):
    """Complex multiples of an embedding, a matrix, a scale, and the bias of a real product."""

    def apply(p, x):
        z = ((1 + 2j) * cast(p[0]))[x] @ (p[1] / (2 - 1j)) * (1j * cast(p[2]))
        return parts(z * (cast(z.real @ p[3]) + 1j * cast(p[4])))

    params = [normal(5, 3), normal(3, 2), normal(2), normal(2, 2), normal(2, seed=1)]
    return Case(params, apply, tokens(3, 2, size=5), "KKDKD")


@pytest.mark.parametrize("make", [dense_layers, convolution, recurrence, phases])
def test_each_leaf_gets_its_block_and_the_signals_match_its_gradients(make):
    check_blocks_and_signals(make())


@pytest.mark.parametrize("make", [dense_layers, convolution, phases])
def test_without_casts_the_signals_still_match(make):
    """From JAX 0.12.2, a real and a complex array are combined part by part, in coarser blocks."""
    check_blocks_and_signals(make(cast=lambda x: x), any_blocks=jax.__version_info__ >= (0, 12, 2))


def test_the_factors_are_those_of_the_real_and_imaginary_parts():
    def predict(p, x, key):
        return lopt.Normal(parts(x @ p[0] + as_complex(p[1]), 1))

    x = signal(5, 3)
    a = np.block([[x.real, np.ones((5, 1))], [x.imag, np.zeros((5, 1))]])
    found = statistics([normal(3, 2), normal(2)], predict, x, "fisher_exact")
    assert_close(found, (a.T @ a / 10, 4 * np.eye(2)))


def test_an_undamped_adaptive_step_solves_complex_least_squares():
    def predict(w, batch, key):
        return lopt.Normal(parts(batch[0] @ w, 1), parts(batch[1], 1))

    x, y = signal(6, 3), signal(6, 2)
    optimizer = kfac(rate="adaptive", damping=1e-24, mode="fisher_exact")
    found, state = first_step(optimizer, normal(3, 2), predict, (x, y))
    expected = np.linalg.lstsq(np.vstack([x.real, x.imag]), np.vstack([y.real, y.imag]))[0]
    assert_close((found, state.stats.rate), (expected, np.ones(1)))


def test_a_likelihood_of_the_users_own_must_have_real_outputs():
    class Amplitude(lopt.AbstractLikelihood):
        z: jax.Array

        def outputs(self):
            return self.z

        def losses(self, outputs):
            return jnp.abs(outputs) ** 2

        def fisher_root(self, noise):
            return 2**0.5 * noise

    with pytest.raises(ValueError, match=r"`outputs\(\)` must be real"):
        kfac().init(normal(3), predict=lambda w, x, key: Amplitude(x @ w), batch=signal(4, 3))
