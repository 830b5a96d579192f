"""What every learned optimizer promises."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from tests.optimizers.support import (
    LEARNED,
    all_finite,
    array,
    assert_close,
    default,
    draw,
    every_optimizer,
    perturb_weights,
    signature,
)

SHAPES = [(), (1,), (0,), (5,), (1, 5), (3, 7), (4, 2, 3, 5)]
DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]
SMALL = [(), (3, 7)]
NUM_STEPS = 8


def two_steps(optimizer, params, grads):
    def step(state, loss):
        updates, state = optimizer.update(grads, state, params, loss=loss)
        return state, updates

    # `scan` refuses a state whose shapes or dtypes change.
    state = optimizer.init(params, num_steps=2)
    state, updates = jax.lax.scan(step, state, jnp.asarray([2.0, 1.0]))
    return jax.tree.map(lambda x: x[1], updates), state


compiled_two_steps = eqx.filter_jit(two_steps)


def in_each_dtype(seed, scale=1.0):
    """The same numbers three times: quarters, times a power of two, are exact in every dtype."""
    values = [scale * np.round(4 * np.asarray(x)) / 4 for x in draw(SHAPES, seed)]
    return [[*(array(x, dtype) for x in values), None] for dtype in DTYPES]


def float_dtypes(tree):
    return {x.dtype.name for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)}


def descend(optimizer, params, curvature):
    """The mean loss of a short run on a quadratic, and the last update."""

    def step(carry, _):
        params, state = carry
        loss, grads = jax.value_and_grad(lambda p: curvature * optax.tree.vdot(p, p))(params)
        updates, state = optimizer.update(grads, state, params, loss=loss)
        params = eqx.apply_updates(params, updates)
        return (params, state), (optax.tree.vdot(params, params), updates)

    start = params, optimizer.init(params, num_steps=NUM_STEPS)
    _, (losses, updates) = jax.lax.scan(step, start, length=NUM_STEPS)
    return jnp.mean(losses), [update[-1] for update in updates]


meta_gradient = eqx.filter_jit(eqx.filter_value_and_grad(descend, has_aux=True))


def test_no_exported_optimizer_is_left_out():
    exported = {getattr(lopt, name) for name in lopt.__all__}
    classes = {x for x in exported if inspect.isclass(x) and not inspect.isabstract(x)}
    optimizers = {cls for cls in classes if issubclass(cls, lopt.AbstractOptimizer)}
    # K-FAC and its controller need a model and a batch, so their tests are in the folder `kfac`.
    optimizers -= {lopt.KFAC, lopt.KFACController}
    # The other two keep whatever state optax does, and have files of their own.
    published = {lopt.Celo, lopt.Celo2, lopt.VeLO}  # They are tested against their authors' code.
    assert optimizers - published - {lopt.FromOptax, lopt.Hyperparameters} == set(LEARNED)


@pytest.mark.heavy
@every_optimizer
def test_updates_keep_shape_and_dtype_and_the_state_is_float32(cls):
    params = in_each_dtype(0)
    updates, state = compiled_two_steps(perturb_weights(default(cls)), params, in_each_dtype(1))
    assert signature(updates) == signature(params)
    assert float_dtypes(state) <= {"float32"}


@every_optimizer
@pytest.mark.parametrize("scale", [1, 2**-14, 2**10])  # The last two have no float16 square.
def test_half_precision_only_rounds_the_update(cls, scale):
    arguments = perturb_weights(default(cls)), in_each_dtype(0), in_each_dtype(1, scale)
    single, *halves = compiled_two_steps(*arguments)[0]
    assert all_finite(single)
    # An AutoSoap rounds to the parameters' spacing, and keeps the remainder for its next steps.
    tolerance = 2e-2 if cls is lopt.AutoSoap else 1e-2
    for half, dtype in zip(halves, DTYPES[1:], strict=True):
        assert_close(half, jax.tree.map(lambda x, d=dtype: array(x, d), single), tolerance)


@every_optimizer
def test_zero_gradients_give_finite_updates_for_every_shape(cls):
    for params in in_each_dtype(0), in_each_dtype(0, 0):
        assert all_finite(
            compiled_two_steps(perturb_weights(default(cls)), params, in_each_dtype(1, 0))
        )


@every_optimizer
def test_under_x64_updates_keep_their_dtypes_and_weights_and_state_stay_float32(cls, x64):
    params = [*draw(SHAPES, 0, dtype=np.float64), *draw([(5,)], 0), None]

    def build_and_run():
        optimizer = default.__wrapped__(cls)
        return eqx.filter(optimizer, eqx.is_array), *two_steps(optimizer, params, params)

    weights, updates, state = jax.eval_shape(build_and_run)
    assert signature(updates) == signature(params)
    assert float_dtypes((weights, state)) == {"float32"}


@every_optimizer
def test_an_optimizer_takes_a_whole_equinox_model(cls):
    model = {"layer": eqx.nn.Linear(2, 2, False, key=jr.key(0)), "f": jnp.tanh, "n": array(1, int)}
    grads = eqx.filter(model, eqx.is_inexact_array)
    updates, _ = eqx.filter_eval_shape(two_steps, default(cls), model, grads)
    assert signature(updates) == signature(grads)


@every_optimizer
@pytest.mark.parametrize("scale", [0, 1], ids=["zero parameters", "other parameters"])
@pytest.mark.slow
def test_zero_gradients_give_finite_meta_gradients(cls, scale):
    for optimizer in default(cls), perturb_weights(default(cls)):
        assert all_finite(meta_gradient(optimizer, draw(SMALL, 0, scale=scale), array(0)))


@pytest.mark.slow
@every_optimizer
def test_every_meta_parameter_leaf_affects_the_update(cls):
    _, gradient = meta_gradient(perturb_weights(default(cls)), draw(SMALL, 0), array(1))
    assert all_finite(gradient)
    leaves = jax.tree.leaves_with_path(gradient)
    assert leaves
    assert [jax.tree_util.keystr(path) for path, x in leaves if not np.any(np.asarray(x))] == []


@every_optimizer
@pytest.mark.slow
def test_vmap_over_weights_and_problems_matches_separate_runs(cls):
    lanes = [
        (perturb_weights(default(cls), seed=i), draw(SMALL, i), array(1 + i)) for i in range(2)
    ]
    batch = jax.tree.map(lambda a, b: array([a, b]) if eqx.is_array(a) else a, *lanes)
    together = jax.device_get(eqx.filter_jit(eqx.filter_vmap(descend))(*batch))
    for i, lane in enumerate(lanes):
        # An update can be so small that one rounding of a parameter is 1.5e-4 of it.
        assert_close(jax.tree.map(lambda x, i=i: x[i], together), meta_gradient(*lane)[0], 3e-4)


@every_optimizer
def test_an_optimizer_survives_serialising(cls, tmp_path):
    def updates(optimizer):
        return jax.device_get(compiled_two_steps(optimizer, in_each_dtype(0), in_each_dtype(1))[0])

    trained = perturb_weights(default(cls))
    eqx.tree_serialise_leaves(tmp_path / "weights.eqx", trained)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "weights.eqx", default(cls))
    assert eqx.tree_equal(updates(loaded), updates(trained))
    assert not eqx.tree_equal(updates(default(cls)), updates(trained))


@pytest.mark.slow
@every_optimizer
def test_an_optimizer_improves_under_meta_training(cls):
    def held_out_loss(optimizer):
        problems = [draw(SMALL, seed, scale=0.1) for seed in range(1000, 1008)]
        return np.mean([meta_gradient(optimizer, params, array(1))[0][0] for params in problems])

    # Sign descent in NumPy needs no compiling, and one falling step size suits every architecture.
    weights, rest = eqx.partition(default(cls), eqx.is_inexact_array)
    for seed, size in enumerate(np.linspace(0.02, 0, 300)):
        params = draw(SMALL, seed, scale=0.1)
        _, gradient = meta_gradient(eqx.combine(weights, rest), params, array(1))
        weights = jax.tree.map(
            lambda w, g, size=size: array(np.asarray(w) - size * np.sign(np.asarray(g))),
            weights,
            gradient,
        )
    assert held_out_loss(eqx.combine(weights, rest)) < 0.5 * held_out_loss(default(cls))


@pytest.mark.slow
@every_optimizer
def test_eager_steps_match_compiled_ones_and_the_state_can_be_donated(cls):
    optimizer, params, grads = perturb_weights(default(cls)), draw(SMALL, 0), draw(SMALL, 1)
    state = optimizer.init(params, num_steps=2)
    expected = jax.tree.map(np.array, optimizer.update(grads, state, params, loss=2.0))
    step = jax.jit(lambda state: optimizer.update(grads, state, params, loss=2.0), donate_argnums=0)
    assert_close(step(state), expected, 1e-4)
    assert all_finite(eqx.filter((optimizer, params), eqx.is_array))


@pytest.mark.slow
@every_optimizer
def test_zero_gradients_give_finite_meta_gradients_for_every_shape_under_x64(cls, x64):
    params = draw(SHAPES, 0, dtype=np.float64)
    assert all_finite(meta_gradient(perturb_weights(default(cls)), params, array(0, np.float64)))
