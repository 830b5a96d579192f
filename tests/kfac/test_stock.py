"""Stock models get proper blocks, train with the manual's settings, and keep their checkpoints."""

import importlib.util
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import pytest

import lopt
from lopt.kfac import Diagonal, Kronecker
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.shards import BatchShards
from tests.kfac.curvature.models import KEY
from tests.kfac.stock import MODELS
from tests.test_docs import ROOT

pytestmark = pytest.mark.usefixtures("standard_promotion")

if importlib.util.find_spec("flax"):  # The newest JAX is tested without it.
    from tests.kfac import stock_flax

    MODELS = MODELS | stock_flax.MODELS


def strict_layers(make):
    found = []

    def find():
        params, predict, draw = make(KEY)
        found.extend(lopt.KFAC(strict=True).layers(params, predict=predict, batch=draw(KEY)))

    jax.eval_shape(find)
    return found


@pytest.mark.parametrize("name", MODELS)
def test_every_matrix_is_kronecker_factored_and_every_norm_is_diagonal(name):
    for layer in strict_layers(MODELS[name]):
        is_vector = layer.kind in ("scale", "shift")
        assert isinstance(layer.block, Diagonal if is_vector else Kronecker), layer.paths
        assert not is_vector or re.search("norm|first|second|token|positions|bias", layer.paths[0])


def test_the_gates_of_a_fused_linen_lstm_share_two_blocks():
    nn = pytest.importorskip("flax.linen")

    def make(key):
        cell, x = nn.RNN(nn.OptimizedLSTMCell(3)), jnp.ones((2, 4, 5))
        return cell.init(key, x), lambda p, x, key: lopt.Normal(cell.apply(p, x)), lambda key: x

    found = {(layer.shape, len(layer.leaves)) for layer in strict_layers(make)}
    assert found == {((1, 12, 4), 8), ((1, 12, 5), 4)}


def test_a_backward_pass_recomputes_what_the_model_checkpoints():
    def predict(w, x, key):
        return lopt.Normal(
            jax.checkpoint(lambda x: jnp.sin(jnp.outer(x @ w, jnp.ones(99))).sum(1))(x)
        )

    def residuals(w, x):
        model = TracedModel(w, predict, x, KEY, None, BatchShards())
        role = next(iter(model.roles.values()))
        return jax.tree.leaves(model.tap([role.sites[0].use]).pullback)

    kept = jax.eval_shape(residuals, jnp.ones(3), jnp.ones((4, 3)))
    assert kept and max(x.size for x in kept) < 99


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_manuals_first_settings_train_it(name):
    settings = re.search(r"kfac = (lopt\.KFAC\(.*\))", (ROOT / "docs/kfac.md").read_text())[1]
    optimizer, (model, predict, draw) = eval(settings), MODELS[name](KEY)

    @eqx.filter_jit
    def step(model, state, key):
        batch = draw(key)
        loss, grads = eqx.filter_value_and_grad(lambda m: predict(m, batch, key).loss())(model)
        updates, state = optimizer.update(
            grads, state, model, predict=predict, batch=batch, key=key
        )
        return eqx.apply_updates(model, updates), state, loss

    state, losses = optimizer.init(model, predict=predict, batch=draw(KEY)), []
    for key in jr.split(KEY, 110):
        model, state, loss = step(model, state, key)
        losses.append(float(loss))
    assert sum(losses[-10:]) / 10 < 0.65 * losses[0]
