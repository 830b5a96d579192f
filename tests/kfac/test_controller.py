"""K-FAC's controller: its invariances, its limits, and the calls that users make of it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import lopt
from tests.kfac.curvature.helpers import assert_close, flat, step
from tests.kfac.curvature.models import normal

pytestmark = pytest.mark.usefixtures("x64")


def predict(p, batch, key):
    return lopt.Normal(jnp.tanh(batch[0] @ p[0]) @ p[1], batch[1], weight=batch[2])


def run(optimizer, weight, length, num_steps):
    """The parameters after each step, and the last state."""
    params, batch = [normal(3, 4), normal(4, 2)], (normal(8, 3), normal(8, 2), weight)

    def advance(carry, _):
        carry = step(optimizer, *carry, predict, batch)
        return carry, carry[0]

    state = optimizer.init(params, predict=predict, batch=batch, num_steps=num_steps)
    (_, state), history = lax.scan(advance, (params, state), length=length)
    return history, state


@pytest.mark.heavy
def test_the_scale_of_the_loss_changes_nothing_and_steps_go_on_past_the_end():
    runs = jax.jit(jax.vmap(lambda weight: run(lopt.pretrained("kfac"), weight, 25, 20)[0]))
    # Each scale rounds in its own way, so among many some would show a choice made by rounding.
    histories = runs(jnp.geomspace(1e-2, 1e3, 32))
    assert_close(histories, [np.broadcast_to(x[0], x.shape) for x in histories], 1e-9)
    moves = np.abs(np.diff(histories[0][0], axis=0)).max((1, 2))
    assert (moves > 0).tolist() == [False] * 2 + [True] * 17 + [False] + [True] * 4


@pytest.mark.heavy
def test_a_linear_model_that_starts_at_zero_is_solved_through_optax_with_no_known_end():
    def linear(w, x, key):
        return lopt.Normal(x @ w, 30 * x @ normal(3, 2))

    x, w = normal(20, 3), jnp.zeros((3, 2))
    optimizer = lopt.to_optax(lopt.pretrained("kfac", strict=True), predict=linear, batch=x)

    def advance(carry, _):
        grads = jax.grad(lambda w: linear(w, x, None).loss())(carry[0])
        updates, state = optimizer.update(grads, carry[1], carry[0], batch=x)
        return (optax.apply_updates(carry[0], updates), state), None

    (w, _), _ = jax.jit(lambda: lax.scan(advance, (w, optimizer.init(w)), length=600))()
    assert_close(w, 30 * normal(3, 2), 1e-2)


@pytest.mark.heavy
def test_batches_of_padding_or_of_nan_leave_it_finite_and_training():
    optimizer, params = lopt.pretrained("kfac"), [normal(3, 4), normal(4, 2)]
    weights = jnp.ones(60).at[jnp.array([0, 1, 2, 3, 20])].set(0).at[10].set(jnp.nan)

    def advance(carry, weight):
        return step(optimizer, *carry, predict, (normal(8, 3), normal(8, 2), weight)), None

    batch = normal(8, 3), normal(8, 2), 1.0
    state = optimizer.init(params, predict=predict, batch=batch, num_steps=60)
    (trained, state), _ = eqx.filter_jit(lax.scan)(advance, (params, state), weights)
    assert np.isfinite(flat((trained, state))).all()
    assert predict(trained, batch, None).loss() < 0.6 * predict(params, batch, None).loss()


def test_what_it_cannot_do_is_refused():
    def no_targets(w, x, key):
        return lopt.Normal(x @ w)

    optimizer, w, extra = (
        lopt.pretrained("kfac"),
        normal(3),
        {"predict": no_targets, "batch": normal(4, 3)},
    )
    with pytest.raises(ValueError, match="the likelihoods need their targets"):
        optimizer.update(w, optimizer.init(w, **extra), w, **extra)
    with pytest.raises(TypeError, match=r"no `weight_decay`\. Add a penalty"):
        lopt.pretrained("kfac", weight_decay=0.1)
    with pytest.raises(TypeError, match="takes no `strict`"):
        lopt.pretrained(strict=True)
