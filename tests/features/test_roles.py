"""What a rule is told of each tensor, and what it can keep for each parameter."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from flax import linen
from numpy.testing import assert_allclose

import lopt
from lopt import features
from lopt._internal.trees import leaf_paths
from lopt.parallel import backend
from lopt.tasks.networks import CNN, TiedTransformer, Transformer


def described(make, **options):
    """For each matrix, its roles' first letters, its fan-in and its fan-out."""
    roles = features.tensor_roles(eqx.filter_jit(make)(), **options)

    def is_role(node):
        return isinstance(node, features.TensorRole)

    pairs = zip(leaf_paths(roles, is_role), jax.tree.leaves(roles, is_role), strict=True)
    return {
        path: ("".join(np.array(list("eiho"))[list(role[:4])]), role.fan_in, role.fan_out)
        for path, role in pairs
        if any(role[:4])
    }


@pytest.mark.heavy
def test_equinoxs_layers_say_their_fans_and_their_order_says_the_rest():
    key = jr.key(0)
    mlp = described(lambda: eqx.nn.MLP(8, 8, 8, 2, key=key))
    assert list(mlp.values()) == [("i", 8, 8), ("h", 8, 8), ("o", 8, 8)]
    assert described(lambda: eqx.nn.Linear(3, 2, key=key)) == {"weight": ("io", 3, 2)}
    options = {"stride": 2, "batch_norm": False, "activation": "relu", "key": key}
    cnn = described(lambda: CNN((1, 8, 8), (4, 6), 10, **options))
    assert list(cnn.values()) == [("i", 9, 4), ("h", 36, 6), ("o", 24, 10)]


@pytest.mark.heavy
def test_a_transformer_has_an_output_layer_only_if_it_is_not_tied():
    options = {"width": 8, "depth": 1, "heads": 2, "key": jr.key(0)}
    found = described(lambda: Transformer(11, 5, activation="relu", **options))
    assert (found["embedding.weight"], found["head.weight"]) == (("e", 1, 8), ("o", 8, 11))
    assert found["blocks[0].up.weight"] == ("h", 8, 32)
    tied = described(lambda: TiedTransformer(11, 5, **options))
    assert {letters for letters, *_ in tied.values()} == {"e", "h"}


def test_flaxs_layers_are_taken_in_the_order_of_their_numbers(standard_promotion):
    class Deep(linen.Module):
        @linen.compact
        def __call__(self, x):
            for _ in range(12):
                x = linen.Dense(4)(x)
            return x

    found = described(lambda: Deep().init(jr.key(0), jnp.ones(3))["params"])
    assert found["['Dense_0']['kernel']"] == ("i", 3, 4)
    assert [path for path, x in found.items() if x[0] == "o"] == ["['Dense_11']['kernel']"]


def test_a_role_can_be_given():
    def make():
        return {"decoder": jnp.zeros((4, 4)), "encoder": jnp.zeros((4, 4))}

    found = described(make, roles={"*decoder*": "output"})
    assert [letters for letters, *_ in found.values()] == ["o", "i"]
    with pytest.raises(ValueError, match=r"names 'head', which is no tensor.*decoder"):
        described(make, roles={"head": "output"})


@pytest.mark.heavy
def test_tensors_of_one_stack_each_get_their_own_role():
    model = eqx.filter(eqx.nn.MLP(4, 4, 4, 2, key=jr.key(0)), eqx.is_array)

    def rule(grad, state, param, role):
        return jnp.full_like(grad, jnp.where(role.is_hidden, 1 / role.fan_in, role.fan_out)), state

    states = features.init_tensors(jnp.zeros_like, model)
    updates, _ = features.update_tensors(rule, model, states, model, features.tensor_roles(model))
    assert [x.mean() for x in jax.tree.leaves(updates)] == [4, 4, 0.25, 4, 4, 4]


@pytest.mark.heavy
@pytest.mark.parametrize("tile_size", [1000, 8])
def test_per_parameter_carries_a_hidden_state(tile_size, monkeypatch):
    monkeypatch.setattr(backend, "tile_size", lambda *_: tile_size)
    mlp = eqx.nn.MLP(1 + 2 + 1, 3, 5, 1, key=jr.key(0))
    grad, hidden = jr.normal(jr.key(1), (7, 3)), jr.normal(jr.key(2), (2, 7, 3))
    update, next_hidden = features.per_parameter(
        mlp,
        lambda grad: [grad],
        [grad],
        unnormalised=[hidden],
        context=jnp.ones(1),
        head=lambda outputs: (outputs[0], jnp.tanh(outputs[1:])),
        epsilon=0.0,
    )
    inputs = jnp.stack([grad / jnp.sqrt(jnp.mean(grad**2)), *hidden, jnp.ones((7, 3))], -1)
    expected = jnp.moveaxis(jax.vmap(jax.vmap(mlp))(inputs), -1, 0)
    assert_allclose(update, expected[0], atol=1e-5)
    assert_allclose(next_hidden, jnp.tanh(expected[1:]), atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lopt.LearnableAdam(),
        lambda: lopt.HierarchicalOptimizer(2, 1, lstm_width=2, key=jr.key(0)),
        pytest.param(lambda: lopt.pretrained("v2"), marks=pytest.mark.slow),
    ],
)
def test_a_tensors_state_is_what_it_would_have_alone(make):
    @eqx.filter_jit
    def state_after_a_step(params, optimizer):
        state = optimizer.init(params, num_steps=9)
        return optimizer.state_by_path(optimizer.update(params, state, params, loss=1.0)[1], params)

    params = {name: jr.normal(jr.key(i), (3, 2)) for i, name in enumerate("abc")}
    together = state_after_a_step(params | {"0": jnp.ones(4)}, make())["['b']"]
    alone = state_after_a_step({"b": params["b"]}, make())["['b']"]
    for ours, theirs in zip(*map(jax.tree.leaves, (together, alone)), strict=True):
        assert_allclose(ours, theirs, atol=1e-4)
