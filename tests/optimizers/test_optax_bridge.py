"""Our optimizers inside optax and Flax, and optax's inside ours."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from flax import nnx

import lopt
from tests.marks import slow_except
from tests.optimizers.support import (
    LEARNED,
    array,
    assert_close,
    default,
    draw,
    every_optimizer,
    perturb_weights,
    replay,
    signature,
)

SHAPES = [(2, 3), (2, 3)]
PARAMS, GRADS, LOSSES = draw(SHAPES, 0), draw(SHAPES, 1, 6), array([9, 4, 5, 2, 1, 0.5])

# The one that needs the most from its caller stands for all in the default run.
each_when_slow = pytest.mark.parametrize("cls", slow_except([lopt.HierarchicalOptimizer], LEARNED))


def optax_loop(transformation):
    """The updates of an ordinary optax loop over the recorded run."""

    def step(carry, recorded):
        params, state = carry
        updates, state = transformation.update(recorded[0], state, params, value=recorded[1])
        return (optax.apply_updates(params, updates), state), updates

    return jax.lax.scan(step, (PARAMS, transformation.init(PARAMS)), (GRADS, LOSSES))[1]


def run(transformation):
    return jax.device_get(jax.jit(lambda: optax_loop(transformation))())


def nested(transformation):
    """All three wrappers at once. One branch of `multi_transform` is left with no leaf."""
    branches = {"ours": transformation, "idle": transformation, "sgd": optax.sgd(0.5)}
    chain = optax.chain(optax.clip(0.5), optax.multi_transform(branches, ["ours", "sgd"]))
    return optax.MultiSteps(chain, 2)


@every_optimizer
def test_to_optax_fits_in_chain_multi_transform_and_multi_steps(cls, standard_promotion):
    transformation = nested(lopt.to_optax(default(cls), num_steps=3))
    updates = jax.eval_shape(lambda: optax_loop(transformation))
    assert signature(updates) == signature(GRADS)


@each_when_slow
def test_to_optax_gives_the_same_updates_inside_optaxs_wrappers(cls, standard_promotion):
    optimizer = perturb_weights(default(cls))
    ours, sgd = run(nested(lopt.to_optax(optimizer, num_steps=3)))
    clipped = [np.clip(np.reshape(np.asarray(g), (3, 2, 2, 3)).mean(1), -0.5, 0.5) for g in GRADS]
    [expected] = replay(optimizer, PARAMS[:1], [array(clipped[0])], array(LOSSES)[1::2], 3)
    assert_close([ours[1::2], sgd[1::2]], [expected, -0.5 * clipped[1]])
    assert not ours[::2].any()


class LinenMLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(nn.tanh(nn.Dense(3)(x)))


X = draw([(32, 3)], 0)[0]
Y = array(np.roll(np.asarray(X), 1, axis=1) / 2)


@pytest.mark.heavy
def test_to_optax_trains_a_flax_linen_model(standard_promotion):
    transformation = lopt.to_optax(lopt.AdamController(rate=0.03, key=jr.key(0)))

    def step(carry, _):
        params, state = carry
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((LinenMLP().apply(p, X) - Y) ** 2))(
            params
        )
        updates, state = transformation.update(grads, state, params, value=loss)
        return (optax.apply_updates(params, updates), state), loss

    @jax.jit
    def train(key):
        params = LinenMLP().init(key, X)
        return jax.lax.scan(step, (params, transformation.init(params)), length=100)[1]

    losses = np.asarray(train(jr.key(0)))
    assert losses[-1] < 0.05 * losses[0]


@pytest.mark.heavy
@each_when_slow
def test_flax_nnx_applies_our_updates(cls, standard_promotion):
    optimizer = perturb_weights(default(cls))
    start = draw([(3, 3)], 1)
    model = nnx.Linear(3, 3, use_bias=False, kernel_init=lambda *_: start[0], rngs=nnx.Rngs(0))
    trainer = nnx.Optimizer(model, lopt.to_optax(optimizer, num_steps=3), wrt=nnx.Param)

    @nnx.jit
    def step(model, trainer):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(X) - Y) ** 2))(model)
        trainer.update(model, grads, value=loss)
        return jax.tree.leaves(grads)[0], loss

    grads, losses = zip(*(step(model, trainer) for _ in range(3)), strict=True)
    [expected] = replay(optimizer, start, [array(grads)], array(losses), 3)
    moved = np.asarray(model.kernel[...]) - np.asarray(start[0])
    assert_close(moved, np.asarray(expected).sum(0), 1e-3)


def test_from_optax_gives_the_updates_of_its_transformation(standard_promotion):
    transformation = optax.adamw(0.1, weight_decay=0.2)
    assert_close(replay(lopt.FromOptax(transformation), PARAMS, GRADS, LOSSES), run(transformation))


def test_from_optax_has_nothing_to_meta_train():
    assert jax.tree.leaves(lopt.FromOptax(optax.adam(1e-3))) == []


def test_from_optax_takes_a_whole_model_and_keeps_its_dtypes():
    model = {"weight": draw([(2,)], 0, dtype=jnp.bfloat16)[0], "activation": jnp.tanh}
    grads = eqx.filter(model, eqx.is_array)
    optimizer = lopt.FromOptax(optax.adamw(0.1, mu_dtype=jnp.float32))
    updates, _ = jax.eval_shape(lambda: optimizer.update(grads, optimizer.init(model), model))
    assert signature(updates) == signature(grads)


def test_from_optax_feeds_a_line_search():
    def loss_fn(x):
        return jnp.sum(array([1, 30]) * (x - 2) ** 2)

    optimizer = lopt.FromOptax(optax.lbfgs())

    def step(_, carry):
        x, state = carry
        loss, grad = jax.value_and_grad(loss_fn)(x)
        update, state = optimizer.update(grad, state, x, loss=loss, loss_fn=loss_fn, key=None)
        return x + update, state

    solve = jax.jit(lambda x: jax.lax.fori_loop(0, 8, step, (x, optimizer.init(x)))[0])
    np.testing.assert_allclose(solve(array([0, 0])), [2, 2], atol=1e-4)


class KeywordRecorder(lopt.AbstractOptimizer):
    """Its state is the keywords that it was last given."""

    def init(self, params, **extra):
        return extra

    def update(self, grads, state, params, **extra):
        return grads, extra


def test_to_optax_passes_on_keywords_under_our_names():
    transformation = lopt.to_optax(KeywordRecorder(), 7, predict=abs, batch="first")
    assert transformation.init(PARAMS) == {"num_steps": 7, "predict": abs, "batch": "first"}
    _, received = transformation.update(PARAMS, None, PARAMS, value=2.0, value_fn=sum, batch="next")
    assert received.pop("num_steps") == 7
    assert received == {"loss": 2.0, "loss_fn": sum, "predict": abs, "batch": "next"}


def test_a_round_trip_loses_no_keyword():
    optimizer = lopt.FromOptax(lopt.to_optax(KeywordRecorder()))
    assert optimizer.init(PARAMS, num_steps=7, key="k") == {"num_steps": 7, "key": "k"}
    given = {"loss": 2.0, "loss_fn": sum, "batch": "next"}
    assert optimizer.update(PARAMS, None, PARAMS, **given)[1].items() >= given.items()


def test_an_optimizer_of_ones_own_that_needs_the_length_says_where_to_give_it():
    class Planned(lopt.AbstractOptimizer):
        def init(self, params, *, num_steps):
            return num_steps

        def update(self, grads, state, params):
            return grads, state

    assert lopt.to_optax(Planned(), num_steps=7).init(jnp.ones(2)) == 7
    assert lopt.to_optax(Planned()).init(jnp.ones(2), num_steps=None) is None
    with pytest.raises(ValueError, match=r"Planned needs `num_steps`.*to_optax"):
        lopt.to_optax(Planned()).init(jnp.ones(2))
