"""The trees that people keep their parameters in: masked, mixed with integers, or Flax NNX's."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from lopt.kfac import Diagonal, Generic, Kronecker, LearnableSchedule, Tokens
from tests.kfac.curvature.helpers import assert_close, first_step, kfac
from tests.kfac.curvature.models import KEY, normal, tokens

pytestmark = pytest.mark.usefixtures("x64")


def predict(p, batch, key):
    hidden = batch[0]
    for w in p["body"]:
        hidden = jnp.tanh(hidden @ w)
    return lopt.Normal(hidden @ p["head"], batch[1])


def params_and_batch():
    params = {"body": [np.asarray(normal(3, 3))], "head": np.asarray(normal(3, 2))}
    return params, (np.asarray(normal(8, 3)), np.asarray(normal(8, 2)))


def gradient(params, batch):
    return jax.jit(jax.grad(lambda p: predict(p, batch, None).loss(), allow_int=True))(params)


def newton():
    return kfac(rate=1.0, damping=1e-24, mode="fisher_exact")


def best_head(params, batch):
    return np.linalg.lstsq(np.tanh(batch[0] @ params["body"][0]), batch[1])[0]


def on_the_head(transformation, other, body="other"):
    return optax.multi_transform(
        {"kfac": transformation, "other": other}, {"body": body, "head": "kfac"}
    )


def test_all_params_gives_predict_the_current_values_of_what_optax_hides():
    params, batch = params_and_batch()
    bridge = lopt.to_optax(newton(), predict=predict, batch=batch, all_params=params)
    optimizer = on_the_head(bridge, optax.sgd(0.1))
    state = optimizer.init(params)
    params["body"] = [2 * params["body"][0]]
    grads = gradient(params, batch)
    updates, _ = optimizer.update(grads, state, params, batch=batch, all_params=params)
    assert_close(params["head"] + updates["head"], best_head(params, batch))
    assert_close(updates["body"], -0.1 * grads["body"][0])


def test_predict_may_put_the_hidden_leaves_back_itself():
    params, batch = params_and_batch()

    def whole(p, batch, key):
        return predict(p | {"body": params["body"]}, batch, key)

    optimizer = on_the_head(
        lopt.to_optax(newton(), predict=whole, batch=batch), optax.set_to_zero()
    )
    grads = gradient(params, batch)
    updates, _ = optimizer.update(grads, optimizer.init(params), params, batch=batch)
    assert_close(params["head"] + updates["head"], best_head(params, batch))


@pytest.mark.parametrize("body", [["other"], "other"], ids=["a leaf", "a list that is looped over"])
def test_hidden_leaves_that_predict_needs_raise_an_error_that_names_all_params(body):
    params, batch = params_and_batch()
    bridge = lopt.to_optax(newton(), predict=predict, batch=batch)
    with pytest.raises(ValueError, match="`all_params=params`"):
        on_the_head(bridge, optax.set_to_zero(), body).init(params)


def test_all_params_fills_what_equinox_has_filtered_out():
    params, batch = params_and_batch()
    part, grads = (tree | {"body": None} for tree in (params, gradient(params, batch)))
    extra = {"predict": predict, "batch": batch, "all_params": params}
    updates, _ = newton().update(grads, newton().init(part, **extra), part, **extra)
    assert updates["body"] is None
    assert_close(params["head"] + updates["head"], best_head(params, batch))


@pytest.mark.heavy
@pytest.mark.parametrize("of_integers", [None, np.int32, np.float32])
def test_integers_and_none_come_out_as_from_adam(of_integers, standard_promotion):
    params, batch = params_and_batch()
    mixed = params | {"count": np.arange(2, dtype=np.int32), "bias": None}
    grads = gradient(mixed, batch)
    if of_integers:
        grads["count"] = np.zeros(2, of_integers)
    optimizer = lopt.to_optax(kfac(mode="fisher_exact"), predict=predict, batch=batch)
    updates, _ = optimizer.update(grads, optimizer.init(mixed), mixed, batch=batch)
    assert jax.tree.structure(updates) == jax.tree.structure(mixed)
    after = optax.apply_updates(mixed, updates)
    assert after.pop("count").tolist() == [0, 1]
    assert_close(after, first_step(kfac(mode="fisher_exact"), params, predict, batch)[0])


@pytest.mark.parametrize("grad", [0.5, np.ones(())])
def test_a_python_float_with_a_gradient_is_not_left_untrained(grad):
    params, batch = params_and_batch()
    mixed, extra = params | {"gain": 2.0}, {"predict": predict, "batch": batch}
    with pytest.raises(ValueError, match=r"`\['gain'\]` has a gradient, but it is a Python float"):
        kfac().update(params | {"gain": grad}, kfac().init(mixed, **extra), mixed, **extra)


@pytest.mark.heavy
def test_the_optimizer_its_state_and_the_likelihoods_survive_pickling():
    params, batch = params_and_batch()
    blocks = {"dense": Kronecker(8), "scale": Diagonal(), "other": Generic()}
    optimizer = kfac(rate=LearnableSchedule(0.1, 5), blocks=blocks)
    extra = {"predict": predict, "batch": batch}
    z = normal(2, 3)
    objects = (
        optimizer,
        optimizer.init(params, **extra),
        Tokens(tokens(1, 2, size=3), 3, z.dtype),
        (lopt.Categorical(z), lopt.Bernoulli(z, z), lopt.Normal(z, z, z**2)),
    )
    assert eqx.tree_equal(pickle.loads(pickle.dumps(objects)), objects)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["rbg", "unsafe_rbg", "legacy"])
def test_every_kind_of_key_samples_the_fisher(key):
    def predict(w, x, key):
        return lopt.Normal(x @ w), lopt.Bernoulli(x @ w), lopt.Categorical(x @ w)

    key = jr.PRNGKey(0) if key == "legacy" else jr.key(0, impl=key)
    w, extra = np.zeros((1, 2)), {"predict": predict, "batch": np.ones((4000, 1)), "key": key}
    for mode in ("fisher_gradients", "fisher_curvature_prop", "fisher_exact"):
        optimizer = kfac(mode=mode)
        _, state = optimizer.update(w, optimizer.init(w, **extra), w, **extra)
        expected = 2.25 * np.eye(2) + np.array([[1, -1], [-1, 1]]) / 4
        assert_close(state.average.statistics[0][1].dense(), expected, 0.1)


@pytest.mark.slow
def test_a_flax_nnx_model_steps_as_the_same_plain_function_does(standard_promotion):
    nnx = pytest.importorskip("flax.nnx")

    class Network(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(5, 4, rngs=rngs, param_dtype=float)
            self.norm = nnx.LayerNorm(4, rngs=rngs, param_dtype=float)
            self.linear = nnx.Linear(4, 4, use_bias=False, rngs=rngs, param_dtype=float)
            self.batch_norm = nnx.BatchNorm(4, rngs=rngs, param_dtype=float)
            self.dropout = nnx.Dropout(0.3, rngs=rngs)
            self.head = nnx.Linear(4, 5, rngs=rngs, param_dtype=float)

        def __call__(self, x):
            hidden = self.batch_norm(self.linear(self.norm(self.embed(x))))
            return self.head(self.dropout(jnp.tanh(hidden)))

    model, x = Network(nnx.Rngs(0)), tokens(4, 6, size=5)
    model = jax.tree.map(lambda x: x.astype(float) if eqx.is_inexact_array(x) else x, model)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    mask = nnx.clone(model).dropout(jnp.ones((4, 6, 4)))

    def predict(params, x, key):
        return lopt.Categorical(nnx.merge(graph, params, rest, copy=True)(x), (x + 1) % 5)

    def plain(p, x, key):
        def norm(h, axes, scale, bias, epsilon):
            centred = h - h.mean(axes, keepdims=True)
            return centred / jnp.sqrt(h.var(axes, keepdims=True) + epsilon) * scale + bias

        h = norm(p["embed"]["embedding"][x], -1, **p["norm"], epsilon=1e-6)
        h = norm(h @ p["linear"]["kernel"], (0, 1), **p["batch_norm"], epsilon=1e-5)
        # The mask is repeated when K-FAC traces at twice the batch size.
        h = jnp.tanh(h) * jnp.resize(mask, h.shape)
        return lopt.Categorical(h @ p["head"]["kernel"] + p["head"]["bias"], (x + 1) % 5)

    # Flax multiplies that scale by the inverse deviation first, which has no batch axis.
    blocks = {"*batch_norm*scale*": "generic"}
    optimizer = kfac(rate="adaptive", mode="fisher_exact", strict=True, blocks=blocks)
    expected = first_step(optimizer, nnx.to_pure_dict(params), plain, x)[0]
    assert_close(first_step(optimizer, params, predict, x)[0], expected, 1e-8)

    # The module itself holds BatchNorm's statistics, of which `nnx.grad` takes no gradient.
    extra = {"predict": lambda model, x, key: lopt.Categorical(model(x)), "batch": x, "key": KEY}
    state = kfac().init(model, **extra)
    with pytest.raises(ValueError, match="to keep running statistics out"):
        kfac().update(params, state, model, **extra)
    assert eqx.tree_equal(nnx.split(model, nnx.Param, ...)[2], rest)
