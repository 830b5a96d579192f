"""Short ways to build K-FAC, run it, read its statistics and compare the results."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import lopt
from lopt.kfac.curvature.blocks import Symmetric
from lopt.kfac.curvature.estimation import empty_curvature, estimate_curvature
from lopt.kfac.curvature.layers import plan_layers
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.shards import BatchShards
from tests.kfac.curvature.models import KEY


def kfac(**settings):
    """K-FAC with fixed settings and no burn-in, unless `settings` say otherwise."""
    return lopt.KFAC(**({"rate": 0.1, "momentum": 0.5, "damping": 0.1, "burn_in": 0} | settings))


def total_loss(params, predict, batch, key=KEY, l2=0.0):
    likelihoods = predict(params, batch, key)
    likelihoods = likelihoods if isinstance(likelihoods, tuple) else (likelihoods,)
    penalty = sum(jnp.sum(x**2) for x in arrays(params)) if l2 else 0
    return sum(likelihood.loss() for likelihood in likelihoods) + l2 / 2 * penalty


def step(optimizer, params, state, predict, batch, key=KEY, **extra):
    """Applies one update from the gradient on `batch`. Returns the parameters and the state."""
    grads = eqx.filter_grad(total_loss)(params, predict, batch, key, optimizer.l2)
    updates, state = optimizer.update(
        grads, state, params, predict=predict, batch=batch, key=key, **extra
    )
    return eqx.apply_updates(params, updates), state


@eqx.filter_jit
def first_step(optimizer, params, predict, batch, key=KEY, **extra):
    state = optimizer.init(params, predict=predict, batch=batch, **extra)
    return step(optimizer, params, state, predict, batch, key, **extra)


def estimate(params, predict, batch, mode, batch_size=None, key=KEY):
    """One batch's (A, G) for each Kronecker block, and (None, diagonal) for the others."""
    model = TracedModel(params, predict, batch, key, batch_size, BatchShards())
    layers = plan_layers(model, {}, 100, False)
    nothing = empty_curvature(layers, model.dtype)[0].statistics
    pairs = estimate_curvature(model, layers, mode, key, nothing)
    return [tuple(map(dense, pair)) for pair in pairs]


statistics = eqx.filter_jit(estimate)


def dense(factor):
    return factor.dense() if isinstance(factor, Symmetric) else factor


@eqx.filter_jit
def train(optimizer, params, predict, batches):
    """Scans over `batches`. Returns the last parameters and state, and every step's `stats`."""
    trained, static = eqx.partition(params, eqx.is_inexact_array)

    def body(carry, batch):
        params, state = step(optimizer, eqx.combine(carry[0], static), carry[1], predict, batch)
        return (eqx.filter(params, eqx.is_inexact_array), state), state.stats

    state = optimizer.init(params, predict=predict, batch=jax.tree.map(lambda x: x[0], batches))
    (trained, state), stats = lax.scan(body, (trained, state), batches)
    return eqx.combine(trained, static), state, stats


def arrays(tree):
    return jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))


def flat(tree):
    return np.concatenate([np.asarray(x, float).ravel() for x in arrays(tree)])


def assert_close(actual, expected, tolerance=1e-10):
    np.testing.assert_allclose(flat(actual), flat(expected), tolerance, tolerance, equal_nan=False)
