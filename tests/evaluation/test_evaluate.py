import math

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lopt
from lopt.evaluation.seeds import MultiSeedRunner
from lopt.optimizers.optax_bridge import as_optimizer
from tests.devices import first_devices
from tests.evaluation.toys import Bowl, Bowls, Descent

KEY = jr.key(0)
RUNS = {"num_steps": 10, "num_seeds": 3, "key": KEY}


def test_losses_parameters_records_and_scores_match_the_closed_form():
    def record(params, grads, state):
        return {"x": params, "slope": grads, "count": state, "note": "not an array"}

    curves = lopt.evaluate(Descent(0.1), Bowl(), **RUNS, record=record, splits=["valid", "test"])
    starts = np.sqrt(np.asarray(curves.loss)[:, 0])
    assert len(set(starts)) == 3
    x = np.outer(starts, 0.8 ** np.arange(11))
    assert_allclose(curves.loss, x[:, :-1] ** 2, rtol=1e-5)
    assert_allclose(curves.params, x[:, -1], rtol=1e-5)
    assert_allclose(curves.records["x"], x[:, :-1], rtol=1e-5)
    assert_allclose(curves.records["slope"], 2 * x[:, :-1], rtol=1e-5)
    assert_array_equal(curves.records["count"], np.tile(np.arange(10), (3, 1)))
    assert_allclose(curves.final["valid"]["loss"], x[:, -1] ** 2 + 1, rtol=1e-5)
    assert_allclose(curves.final["test"]["loss"], x[:, -1] ** 2 + 2, rtol=1e-5)
    assert_array_equal(curves.final["test"]["inference"], 1)


@pytest.mark.heavy
def test_one_key_gives_the_same_runs_to_any_optimizer_on_any_devices():
    task = lopt.tasks.Quadratics(dim=3, noise=0.5)
    ours = MultiSeedRunner(task, 5, 3, devices=jax.devices()[:1]).run(Descent(0.1), KEY)
    theirs = MultiSeedRunner(task, 5, 3, devices=first_devices(2))
    sgd = optax.sgd(0.1)
    assert_allclose(theirs.run(sgd, KEY).loss, ours.loss, rtol=1e-5)
    assert not np.allclose(theirs.run(sgd, jr.key(1)).loss, ours.loss, rtol=0.01)


def test_an_equinox_model_is_scored_with_its_final_state():
    class Counting(lopt.AbstractTask):
        """Its state is the number of training steps, which only inference reveals."""

        def init(self, key):
            return eqx.nn.MLP(1, 1, 2, 1, key=key)

        def init_state(self, model):
            return jnp.zeros(())

        def loss(self, model, batch, key):
            return model(jnp.ones(1))[0] ** 2

        def forward(self, model, state, batch, key, *, step, inference):
            return state if inference else self.loss(model, batch, key), state + 1, {}

    curves = lopt.evaluate(optax.sgd(0.1), Counting(), **RUNS, splits=["test"])
    assert_array_equal(curves.final["test"]["loss"], [10, 10, 10])
    assert curves.params.layers[0].weight.shape == (3, 2, 1)


def test_evaluate_can_be_differentiated():
    def second_loss(optimizer):
        loss = lopt.evaluate(optimizer, Bowl(), num_steps=2, num_seeds=1, key=KEY).loss
        return loss[0, 1] / loss[0, 0]

    assert_allclose(eqx.filter_jit(jax.grad(second_loss))(Descent(0.1)).rate, -4 * 0.8, rtol=1e-5)


def test_tune_finds_the_best_rate_with_one_compilation():
    traced = []

    def make(rate):
        traced.append(isinstance(rate, jax.Array))
        return optax.sgd(rate)

    grid = [0.05, 0.45, 0.7, 3.0]
    tuned = lopt.tune(make, grid, Bowl(), **RUNS)
    assert sum(traced) == 1
    assert (tuned.best, tuned.at_edge, tuned.grid) == (0.45, False, tuple(grid))
    first = np.asarray(tuned.curves.loss)[:, 0].mean()
    expected = [first * np.mean((1 - 2 * rate) ** (2 * np.arange(10))) for rate in grid[:3]]
    assert_allclose(tuned.scores, [*expected, math.inf], rtol=1e-5)
    assert_allclose(tuned.optimizer.update(jnp.ones(()), ((), ()), jnp.ones(()))[0], -0.45)


def test_the_score_decides_the_winner():
    def make(rate):
        # The larger the rate, the longer the wait before it is used.
        return optax.sgd(lambda count: jnp.where(count.astype(float) >= 10 * rate, rate, 0.0))

    settings = make, [1e-3, 0.2, 0.5, 0.8], Bowl()
    assert lopt.tune(*settings, **RUNS, measure="mean").best == 0.2
    assert lopt.tune(*settings, **RUNS, measure="final").best == 0.5


def test_refining_closes_in_on_the_optimum():
    tuned = lopt.tune(optax.sgd, np.array([0.01, 0.1, 1.0, 10.0]), Bowl(), **RUNS, refine=5)
    assert len(tuned.grid) == 14
    assert list(tuned.grid) == sorted(tuned.grid)
    assert tuned.best == tuned.grid[np.argmin(tuned.scores)] == pytest.approx(0.5, rel=0.04)


@pytest.mark.parametrize(
    ("grid", "warning"),
    [
        ([0.01, 0.1], "0.1, is at the edge"),
        ([0.9, 0.6], "0.6, is at the edge"),
    ],
)
def test_tune_warns_of_a_grid_that_misses(grid, warning):
    with pytest.warns(UserWarning, match=warning):
        lopt.tune(optax.sgd, grid, Bowl(), **RUNS)


def test_tune_names_no_winner_if_every_value_diverges():
    with pytest.raises(ValueError, match="none is the best"):
        lopt.tune(optax.sgd, [5.0, 1e9], Bowl(), **RUNS)


def test_tune_takes_makers_that_need_python_values():
    assert lopt.tune(lambda rate: Descent(float(rate)), [0.1, 0.5, 0.8], Bowl(), **RUNS).best == 0.5
    pairs = [(1, 10), (1, 2), (4, 5)]
    tuned = lopt.tune(lambda pair: Descent(pair[0] / pair[1]), pairs, Bowl(), **RUNS)
    assert (tuned.best, tuned.at_edge) == ((1, 2), False)


@pytest.mark.heavy
def test_each_seed_is_normalised_by_its_own_task():
    runner = MultiSeedRunner(Bowls(), 2, 3, lambda params, grads, state: params)
    curves = runner.run(Descent(0.1), KEY)
    assert_allclose(runner.normalise(curves.loss, KEY), np.asarray(curves.records) ** 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_steps": 0}, "`num_steps`"),
        ({"num_seeds": 0}, "`num_seeds`"),
        ({"grid": []}, "`grid` is empty"),
        ({"grid": [0.0, 1.0], "refine": 1}, "positive numbers"),
    ],
)
def test_bad_settings_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        lopt.tune(**{"make_optimizer": optax.sgd, "grid": [0.1], "task": Bowl()} | RUNS | change)


def test_an_optimizer_that_was_never_built_is_named():
    with pytest.raises(ValueError, match=r"such as `optax\.adam\(1e-3\)`, got function"):
        as_optimizer(optax.adam)


def test_a_misspelt_split_is_named():
    with pytest.raises(ValueError, match="Did you mean 'valid'"):
        lopt.evaluate(Descent(0.1), Bowl(), **RUNS, splits=["validation"])
