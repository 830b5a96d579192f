"""The step's rules, on a linear regression whose curvature is known."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lopt
from lopt.kfac import AbstractBlock, LearnableSchedule
from lopt.kfac.step_size import minimise_quadratic
from tests.kfac.curvature.helpers import assert_close, first_step, kfac, step, train
from tests.kfac.curvature.models import normal

pytestmark = pytest.mark.usefixtures("x64")


def predict(w, batch, key):
    return lopt.Normal(batch[0] @ w.T, batch[1], variance=1.0)


def weight_and_batches(steps, outs=2):
    return np.asarray(normal(outs, 3)), (normal(steps, 5, 3), normal(steps, 5, outs))


def kfac_in_numpy(config, w, batches):
    """K-FAC in NumPy for `predict`, whose G is the identity."""
    a, weight, delta = 0, 0, 0
    for call, (x, y) in enumerate(zip(*map(np.asarray, batches), strict=True)):
        t = call - config.burn_in
        if t < 0 or t % config.curvature_period == 0:
            weight = (1 if t < 0 else config.curvature_ema) * weight + 1
            a = a + (x.T @ x / len(x) - a) / weight
        if t < 0:
            continue
        if t % config.inverse_period == 0:
            root, pi = np.sqrt(config.damping(t) + config.l2), np.sqrt(np.trace(a) / 3)
            inverse = np.linalg.inv(a + pi * root * np.eye(3)) / (1 + root / pi)
        gradient = (x @ w.T - y).T @ x / len(x) + config.l2 * w
        d = gradient @ inverse
        d *= min(1, np.sqrt(config.norm_constraint / (config.rate(t) ** 2 * np.sum(d * gradient))))
        delta = config.momentum(t) * delta - config.rate(t) * d
        w = w + delta
    return w


def scheduled():
    return lopt.KFAC(
        lambda t: 0.5 * 0.7 ** (t / 1),
        lambda t: t / 12,
        lambda t: 0.1 + t / 20,
        l2=0.02,
        norm_constraint=0.05,
        mode="fisher_exact",
        curvature_ema=0.6,
        curvature_period=2,
        inverse_period=3,
        burn_in=3,
    )


@pytest.mark.heavy
def test_a_run_with_burn_in_periods_schedules_l2_and_a_norm_constraint_matches_numpy():
    optimizer, (w, batches) = scheduled(), weight_and_batches(12)
    with jax.numpy_dtype_promotion("standard"):
        found, _, stats = train(optimizer, w, predict, batches)
    assert_close(found, kfac_in_numpy(optimizer, w, batches), 1e-6)  # Those schedules give float32.
    assert stats.step.tolist() == [0, 0, 0, *range(1, 10)]
    assert_close(stats.momentum[3:], np.arange(9) / 12, 1e-6)


@pytest.mark.heavy
def test_values_given_at_each_call_stand_for_schedules_and_trace_once():
    schedules, (w, batches), traces = scheduled(), weight_and_batches(12), []
    optimizer = dataclasses.replace(schedules, rate=None, momentum=None, damping=None)

    def counted(*arguments):
        traces.append(None)
        return predict(*arguments)

    found, state = w, optimizer.init(w, predict=predict, batch=(batches[0][0], batches[1][0]))
    for t, batch in enumerate(zip(*batches, strict=True), -3):
        values = {n: getattr(schedules, n)(max(t, 0)) for n in ("rate", "momentum", "damping")}
        grads = jax.grad(lambda w, b=batch: predict(w, b, None).loss() + 0.01 * jnp.sum(w**2))(
            found
        )
        updates, state = optimizer.update(
            grads, state, jnp.asarray(found), predict=counted, batch=batch, **values
        )
        assert np.any(updates) == (t >= 0)
        found = found + updates
    assert_close(found, kfac_in_numpy(schedules, w, batches))
    assert len(traces) == 1


@pytest.mark.heavy
def test_an_adaptive_rate_with_the_exact_inverse_is_newtons_method():
    w, ((x,), (y,)) = weight_and_batches(1, outs=1)
    optimizer = kfac(rate="adaptive", momentum="adaptive", damping=0, l2=0.3, mode="ggn_exact")
    found, state = first_step(optimizer, w, predict, (x, y))
    assert_close(found, np.linalg.solve(x.T @ x / 5 + 0.3 * np.eye(3), x.T @ y / 5))
    assert_close((state.stats.rate, state.stats.momentum), np.array([1.0, 0.0]))


@given(st.integers(0, 1000), st.sampled_from([None, -0.3]), st.sampled_from([None, 0.9]))
def test_the_quadratic_model_is_flat_along_whatever_adapts(seed, first, second):
    rng = np.random.default_rng(seed)
    root, slope = rng.normal(size=(2, 5)), rng.normal(size=2)
    fixed = [None if x is None else jnp.asarray(x) for x in (first, second)]
    x = np.asarray(jax.jit(minimise_quadratic)(root @ root.T, slope, *fixed))
    residual = slope + root @ root.T @ x
    for i, value in enumerate((first, second)):
        assert abs(residual[i] if value is None else x[i] - value) < 1e-9


def test_a_last_step_along_the_direction_gets_no_momentum():
    x = jax.jit(minimise_quadratic)(np.array([[2.0, 6], [6, 18]]), np.array([1.0, 3]), None, None)
    assert_close(x, np.array([-0.5, 0]))


@pytest.mark.heavy
def test_a_model_that_is_right_lowers_the_damping_to_its_limit():
    optimizer = kfac(damping=1.0, adapt_damping=True, min_damping=0.3, l2=0.1, burn_in=2)
    w, batches = weight_and_batches(17)
    _, state, stats = train(optimizer, w, predict, batches)
    assert_close(stats.damping, np.repeat([1, 0.9**5, 0.9**10, 0.3], [6, 5, 5, 1]))
    assert_close(stats.rho[6:], np.ones(11))
    assert set(optimizer.metrics(state)) == {"rate", "momentum", "damping", "rho"}


def test_the_damping_follows_the_loss_that_it_is_told_to_watch():
    optimizer = kfac(damping=1.0, adapt_damping=True, max_damping=2.0)
    w, batches = weight_and_batches(10)

    @jax.jit
    def run(factor):
        def body(carry, batch):
            def loss_fn(w):
                return factor * predict(w, batch, None).loss()

            extra = {"loss_fn": loss_fn, "loss": loss_fn(carry[0])}
            return step(optimizer, *carry, predict, batch, **extra), None

        state = optimizer.init(w, predict=predict, batch=(batches[0][0], batches[1][0]))
        return jax.lax.scan(body, (w, state), batches)[0][1].stats

    for factor, damping in [(0.8, 0.9**10), (0.7, 1), (0.3, 1), (0.2, 2), (np.nan, 2)]:
        stats = run(factor)
        assert_close((stats.rho, stats.damping), np.array([np.nan_to_num(factor), damping]))


@pytest.mark.heavy
def test_a_negative_loss_adapts_as_a_positive_one_does():
    def sharp(w, batch, key):
        return lopt.Normal(batch[0] @ w.T, batch[1], variance=1e-3)

    w, (x, _) = weight_and_batches(5)
    y = np.asarray(x) @ (w + 0.01).T
    assert sharp(w, (x[0], y[0]), None).loss() < 0
    optimizer = kfac(rate="adaptive", momentum="adaptive", adapt_damping=True)
    found, state, _ = train(optimizer, w, sharp, (x, y))
    assert_close((state.stats.rho, state.stats.damping), np.array([1, 0.1 * 0.9**5]), 1e-6)
    assert np.abs(found - w - 0.01).max() < 5e-3


def test_a_users_block_preconditions_the_gradient():
    class InputsOnly(AbstractBlock):
        reads = "rows"

        def input_statistics(self, inputs):
            return inputs.mT @ inputs / inputs.shape[1]

        def pass_statistics(self, signal):
            return None

        def invert(self, inputs, passes, damping):
            return jnp.linalg.inv(inputs + damping * jnp.eye(3)[None])

        def precondition(self, inverse, gradient):
            return gradient @ inverse

    w, ((x,), (y,)) = weight_and_batches(1)
    found, _ = first_step(kfac(rate=1.0, damping=1e-14, blocks=InputsOnly()), w, predict, (x, y))
    assert_close(found, np.linalg.lstsq(x, y)[0].T)


def test_a_learnable_schedule_is_geometric_between_its_knots():
    schedule = LearnableSchedule(0.1, num_steps=9, num_knots=3)
    assert_close(schedule(4), np.array(0.1))
    schedule = eqx.tree_at(lambda s: s.log_values, schedule, jnp.log(jnp.array([1.0, 16, 4])))
    assert_close(schedule(np.array([0, 1, 4, 6, 8, 20])), np.array([1.0, 2, 16, 8, 4, 4]))


@pytest.mark.heavy
def test_an_optax_schedule_gives_the_same_run_through_to_optax():
    optimizer, (w, batches) = kfac(rate=optax.linear_schedule(0.3, 0.1, 4)), weight_and_batches(4)
    bridge = lopt.to_optax(optimizer, predict=predict, batch=(batches[0][0], batches[1][0]))
    chain = optax.chain(optax.identity(), bridge)

    def body(carry, batch):
        value, grads = jax.value_and_grad(lambda w: predict(w, batch, None).loss())(carry[0])
        updates, state = chain.update(grads, carry[1], carry[0], value=value, batch=batch)
        return (optax.apply_updates(carry[0], updates), state), None

    (found, _), _ = jax.jit(lambda w: jax.lax.scan(body, (w, chain.init(w)), batches))(w)
    expected, _, stats = train(optimizer, w, predict, batches)
    assert_close(found, expected)
    assert_close(stats.rate, np.array([0.3, 0.25, 0.2, 0.15]), 1e-6)
