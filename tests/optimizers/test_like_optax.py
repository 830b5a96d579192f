"""Whatever `optax.adam` takes, `to_optax` of every optimizer takes, with the same structure out."""

import copy
import inspect
import pickle

import equinox as eqx
import flax.serialization
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from tests.marks import slow_except
from tests.optimizers.support import (
    LEARNED,
    array,
    assert_close,
    build,
    default,
    draw,
    every_optimizer,
    perturb_weights,
    replay,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")
with_kfac_and_optax = pytest.mark.parametrize("cls", [*LEARNED, lopt.KFAC, lopt.FromOptax])

BATCH = draw([(4, 2)], 0)[0]


def predict(params, batch, key):
    return lopt.Normal(batch @ params["w"] * params["x"], batch)


def make(cls):
    if cls is lopt.KFAC:
        return lopt.KFAC(0.1, 0.5, 0.1, burn_in=0, mode="fisher_exact")
    return (
        lopt.FromOptax(optax.adam(0.1)) if cls is lopt.FromOptax else perturb_weights(default(cls))
    )


def wrap(optimizer, num_steps=5):
    return lopt.to_optax(optimizer, num_steps, predict=predict, batch=BATCH)


def update(transformation, grads, state, params):
    return transformation.update(grads, state, params, value=1.0, batch=BATCH)


def plain(seed):
    return dict(zip("wx", draw([(2, 2), ()], seed), strict=True))


def traced_update(transformation, params, grads, like=None):
    """The program of `init` and one `update`, with the parameters as constants of any kind."""

    def run():
        state = transformation.init(params if like is None else like)
        return update(transformation, grads, state, params)

    return jax.jit(run).trace()


def shapes(tree):
    return jax.tree.map(lambda x: x.shape, tree)


@with_kfac_and_optax
def test_every_kind_of_leaf_gets_an_update_where_adam_gives_one(cls):
    others = {"numpy": np.ones(3), "count": array([1, 2], int), "int": 3, "none": None, "no": {}}
    params = {"w": np.ones((2, 2), np.float32), "x": 0.5, "scalar": np.float32(2)} | others
    ours = traced_update(wrap(make(cls)), params, params).out_info[0]
    assert shapes(ours) == shapes(traced_update(optax.adam(0.1), params, params).out_info[0])


@with_kfac_and_optax
def test_floats_shapes_and_flax_files_give_the_update_of_arrays(cls):
    transformation, params, grads = wrap(make(cls)), plain(0), plain(1)
    step, init = jax.jit(lambda *x: update(transformation, *x)), transformation.init
    first = jax.jit(init)(params)
    expected = step(grads, first, params)
    assert all(np.any(np.asarray(x)) for x in jax.tree.leaves(expected[0]))

    floats = params | {"x": float(params["x"])}
    for like in floats, jax.eval_shape(lambda: params):
        assert_close(jax.jit(lambda like=like: init(like))(), first, 0)

    restored = flax.serialization.from_bytes(first, flax.serialization.to_bytes(expected[1]))
    assert_close(restored, expected[1], 0)
    assert_close(step(grads, restored, params), step(grads, expected[1], params), 0)


def test_python_floats_are_trained_and_integers_stay():
    transformation = lopt.to_optax(lopt.LearnableMomentum(0.1))
    params, grads = (
        {"a": 1.0, "n": array(3, int)},
        {"a": -2.0, "n": np.zeros((), jax.dtypes.float0)},
    )
    updates, _ = transformation.update(grads, transformation.init(params), params)
    assert_close(optax.apply_updates(params, updates), {"a": 1.2, "n": 3})


class ScaledWeight(eqx.Module):
    weight: jax.Array
    scale: float


def test_a_float_in_a_module_is_a_setting_and_a_gradient_for_it_is_refused():
    transformation, model = (
        lopt.to_optax(lopt.LearnableMomentum()),
        ScaledWeight(array([1, 2]), 0.5),
    )
    state = transformation.init(model)
    assert len(state) == 1
    for call in transformation.update, jax.jit(transformation.update):
        with pytest.raises(ValueError, match="make it an array"):
            call(ScaledWeight(model.weight, array(1)), state, model)


@pytest.mark.parametrize("cls", [cls for cls in LEARNED if cls is not lopt.LearnableAdam])
def test_a_complex_tensor_moves_as_its_two_parts_side_by_side(cls):
    [params], [grads] = draw([(3, 4)], 0), draw([(3, 4)], 1, 3)

    def as_complex(x):
        return array(np.asarray(x)[..., :2] + 1j * np.asarray(x)[..., 2:], np.complex64)

    # Both in one model, so that they share a program and whatever is pooled over tensors.
    both = [params, as_complex(params)], [grads, as_complex(grads)]
    real, ours = jax.device_get(replay(make(cls), *both, array([3, 2, 1]), 3))
    assert ours.dtype == np.complex64 and ours.imag.any()
    assert_close(np.concatenate([ours.real, ours.imag], -1), real, 1e-4)


def test_learnable_adam_is_adam_on_complex_parameters_too():
    parts = np.random.default_rng(0).normal(size=(2, 4, 3))
    grads = [
        array(parts[0] + 1j * parts[1], np.complex64),
        array(parts[0, :, 0] * 1j, np.complex64),
    ]
    params = jax.tree.map(lambda x: x[0], grads)
    ours, theirs = (
        replay(x, params, grads) for x in (lopt.LearnableAdam(0.1), lopt.FromOptax(optax.adam(0.1)))
    )
    np.testing.assert_allclose(np.column_stack(ours), np.column_stack(theirs), atol=1e-5)


@pytest.mark.heavy
def test_the_pretrained_optimizer_fits_a_complex_matrix():
    class FitComplexMatrix(lopt.AbstractTask):
        def init(self, key):
            return 0.3 * jr.normal(key, (8, 12), jnp.complex64)

        def loss(self, model, batch, key):
            return jnp.mean(jnp.abs(model - self.init(jr.key(7))) ** 2)

    curves = lopt.evaluate(
        lopt.pretrained("v1"), FitComplexMatrix(), num_steps=300, num_seeds=1, key=jr.key(0)
    )
    loss = np.asarray(curves.loss)[0]
    assert loss[-1] < 1e-3 * loss[0]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "cls", slow_except([lopt.MLPOptimizer, lopt.KFAC], [*LEARNED, lopt.KFAC, lopt.pretrained])
)
def test_inject_hyperparams_schedules_the_size_of_the_step(cls):
    name = "rate" if "rate" in inspect.signature(cls).parameters else "step_scale"
    others = {"momentum": 0.0, "damping": 0.1, "burn_in": 0, "mode": "fisher_exact"}

    def factory(size, num_steps):
        optimizer = build(cls, **{name: size}, **(others if cls is lopt.KFAC else {}))
        if cls is lopt.CoordinateRNN:  # Its read-out starts at zero.
            optimizer = eqx.tree_at(lambda x: x.readout, optimizer, jnp.ones(optimizer.width))
        return wrap(optimizer, num_steps)

    # From zero, as a warm-up starts.
    injected = optax.inject_hyperparams(factory)(optax.linear_schedule(0.0, 0.02, 1), 5)
    params, grads = plain(0), plain(1)

    def two_steps(transformation):
        def step(state, _):
            return update(transformation, grads, state, params)[::-1]

        return jax.lax.scan(step, transformation.init(params), length=2)[1]

    ours, fixed = jax.device_get(
        jax.jit(lambda: (two_steps(injected), two_steps(factory(0.02, 5))))()
    )
    assert not ours["w"][0].any() and ours["w"][1].any()
    assert_close(ours["w"][1], fixed["w"][1], 1e-3)


def test_a_setting_given_as_an_array_is_checked_and_may_be_zero():
    assert lopt.MuonController(weight_decay=array(0)).weight_decay is None
    with pytest.raises(ValueError, match="`step_scale` must be"):
        lopt.MuonController(step_scale=array(-1))


@every_optimizer
def test_a_pickled_optimizer_is_the_same(cls):
    optimizer = make(cls)
    for twin in (
        pickle.loads(pickle.dumps(optimizer)),
        copy.copy(optimizer),
        copy.deepcopy(optimizer),
    ):
        assert eqx.tree_equal(
            *(eqx.filter(x, eqx.is_array, inverse=True) for x in (twin, optimizer))
        )
        assert_close(*(eqx.filter(x, eqx.is_array) for x in (twin, optimizer)), 0)


def test_a_pickled_transformation_gives_the_same_update():
    original, params = lopt.to_optax(lopt.FromOptax(optax.sgd(0.25))), plain(0)
    twin = pickle.loads(pickle.dumps(original))
    assert_close(twin.update(params, twin.init(params), params)[0], optax.tree.scale(-0.25, params))
