"""The two MLP optimizers, against google/learned_optimization's numbers and a plain form."""

import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import lopt
from lopt.parallel import backend
from tests.optimizers.plain import PlainMLPOptimizer
from tests.optimizers.support import array, assert_close, draw, perturb_weights, replay

REFERENCES = {
    lopt.MLPOptimizer: "mlp_optimizer.json",
    lopt.AdafactorMLPOptimizer: "adafactor_mlp_optimizer.json",
}
each_mlp_optimizer = pytest.mark.parametrize("cls", REFERENCES)


def by_leaf(steps):
    return [array(leaf) for leaf in zip(*steps, strict=True)]


@each_mlp_optimizer
def test_updates_match_those_of_google_learned_optimization(cls):
    reference = json.loads((Path(__file__).parents[1] / "reference" / REFERENCES[cls]).read_text())
    optimizer = eqx.tree_at(
        lambda o: [x for layer in o.mlp.layers for x in (layer.weight, layer.bias)],
        cls(**reference["settings"], key=jr.key(0)),
        [array(layer[name]) for layer in reference["layers"] for name in ("weight", "bias")],
    )
    params = [array(param) for param in reference["params"]]
    updates = replay(optimizer, params, by_leaf(reference["grads"]))
    expected = by_leaf(reference["params_after"])
    for param, update, after in zip(params, updates, expected, strict=True):
        reached = np.asarray(param) + np.cumsum(np.asarray(update), axis=0)
        np.testing.assert_allclose(reached, after, rtol=0, atol=1e-6)


def compare_with_plain(cls, shapes, *, gradients, scale=1.0):
    optimizer = perturb_weights(cls(width=6, step_scale=0.1, exp_scale=0.3, key=jr.key(0)))
    params, grads = draw(shapes, 0), draw(shapes, 1, 3, scale=scale)
    directions = draw(shapes, 2, 3)

    def results(wrap):
        def score(arguments):
            updates = replay.__wrapped__(wrap(arguments[0]), *arguments[1:])
            return sum(jnp.vdot(u, d) for u, d in zip(updates, directions, strict=True)), updates

        function = eqx.filter_grad(score, has_aux=True) if gradients else lambda x: score(x)[1]
        return eqx.filter_jit(function)((optimizer, params, grads))

    assert_close(results(lambda o: o), results(PlainMLPOptimizer), 2e-4)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(backend, "tile_size", lambda width: 12)


@pytest.mark.heavy
@each_mlp_optimizer
def test_tiles_match_the_plain_form(cls, small_tiles):
    # An overlapping last tile; a cut on the last axis; no slice that fits; a stack of two.
    shapes = [(29,), (2, 17), (5, 3, 5), (7, 4), (7, 4)]
    compare_with_plain(cls, shapes, gradients=False)


@pytest.mark.slow
@each_mlp_optimizer
def test_gradients_through_stacked_tiles_match_the_plain_form(cls, small_tiles):
    compare_with_plain(cls, [(13, 4), (13, 4)], gradients=True)


@pytest.mark.heavy
@each_mlp_optimizer
def test_gradients_without_tiles_match_the_plain_form(cls):
    compare_with_plain(cls, [(3, 4)], gradients=True)


@pytest.mark.slow
@each_mlp_optimizer
@pytest.mark.parametrize("tile", [1, 12, 1000])
@pytest.mark.parametrize("scale", [1e-5, 1.0, 1e3])
def test_every_shape_and_scale_matches_the_plain_form(cls, tile, scale, monkeypatch):
    monkeypatch.setattr(backend, "tile_size", lambda width: tile)
    shapes = [(), (29,), (29,), (1, 17), (17, 1), (5, 5), (4, 2, 3, 5)]
    compare_with_plain(cls, shapes, gradients=False, scale=scale)


def test_gradients_as_small_as_the_epsilons_match_the_plain_form():
    compare_with_plain(lopt.AdafactorMLPOptimizer, [(5,), (3, 4)], gradients=False, scale=3e-4)


@each_mlp_optimizer
def test_a_large_tensor_never_holds_all_its_features(cls):
    optimizer = cls(key=jr.key(0))
    tensor = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    state = jax.eval_shape(optimizer.init, tensor)
    program = jax.jit(lambda *arguments: optimizer.update(*arguments)).lower(tensor, state, tensor)
    floats_per_parameter = program.compile().memory_analysis().temp_size_in_bytes / (4 * 1024**2)
    assert floats_per_parameter < 19
