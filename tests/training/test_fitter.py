import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import lopt
from lopt.training.fitter import Fitter


class Bowl(lopt.AbstractTask):
    """Its model's state counts the steps."""

    centre: jax.Array
    data: jax.Array

    def init(self, key):
        return {"x": jnp.ones(2), "name": "bowl"}

    def init_state(self, model):
        return jnp.zeros((), jnp.int32)

    def loss(self, model, batch, key):
        return jnp.sum((model["x"] - self.centre) ** 2) / 2

    def forward(self, model, state, batch, key, *, step, inference):
        return self.loss(model, batch, key), state + 1, {"noise": jr.uniform(key)}


class Bowls(lopt.AbstractTaskFamily):
    data: jax.Array

    def sample(self, key):
        return Bowl(jr.uniform(key, (2,)), self.data)


def test_gradient_descent_on_a_drawn_task_follows_its_closed_form(tmp_path):
    fitter = Fitter(Bowls(jnp.zeros(1000)), 4)
    state, rows = fitter.init(lopt.FromOptax(optax.sgd(0.25)), jr.key(0)), []
    for _ in range(4):
        eqx.tree_serialise_leaves(tmp_path / "state.eqx", state)
        state = eqx.tree_deserialise_leaves(tmp_path / "state.eqx", state)
        state, metrics = fitter.step(state)
        rows.append(metrics)

    [centre] = state.task
    assert max(leaf.size for leaf in jax.tree.leaves(state)) < 1000, "the data is not in the state"
    expected = [np.sum((0.75**n * (1 - centre)) ** 2) / 2 for n in range(4)]
    np.testing.assert_allclose([row["loss"] for row in rows], expected, rtol=1e-5)
    assert len({float(row["task/noise"]) for row in rows}) == 4
    model, count = fitter.model(state)
    np.testing.assert_allclose(model["x"], centre + 0.75**4 * (1 - centre), rtol=1e-6)
    assert (model["name"], count, state.step) == ("bowl", 4, 4)


def test_a_loss_that_is_not_finite_has_no_weight():
    fitter = Fitter(Bowl(jnp.zeros(2), jnp.zeros(1)), 2)
    state, first = fitter.step(fitter.init(lopt.FromOptax(optax.sgd(1e30)), jr.key(0)))
    second = fitter.step(state)[1]
    assert (first["weight"], first["diverged"]) == (1, 0)
    assert (second["weight"], second["diverged"]) == (0, 1)
