"""Held-out figures, speed-up and users' baselines, on a task whose answers are known."""

import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lopt
from lopt.evaluation.results import Comparison
from lopt.evaluation.speed_up import speed_up
from tests.evaluation.toys import Bowl, Descent


class Overfits(lopt.AbstractTask):
    """(x - target)² from x = 1. The target is 0 in training, 0.5 in validation and 0.6 in test."""

    splits: tuple[str, ...] = ("train", "valid", "test")

    def init(self, key):
        return jnp.ones(())

    def batch(self, key, split):
        self.splits.index(split)
        return jnp.float32({"train": 0.0, "valid": 0.5, "test": 0.6}[split])

    def loss(self, model, batch, key):
        return (model - batch) ** 2


def sgd(rate, num_steps):
    return optax.sgd(rate)


# Ten steps at the second rate end at (1 - 0.06)¹⁰ = 0.54, and at the third at 0.
RATES = [0.003, 0.03, 0.5, 0.9]
SGD = lopt.Baseline("plain", sgd, RATES)


def compare(task, baseline=SGD, **settings):
    settings = {"num_steps": 10, "num_seeds": 2, "progress": False} | settings
    return lopt.compare({"mine": Descent(0.02)}, task, baselines=[baseline], **settings)


@pytest.mark.parametrize("measure", ["mean", "final", "valid"])
def test_a_baselines_held_out_figures_are_from_its_winner_on_validation(measure):
    row = compare(Overfits(), measure=measure).rows()[-1]
    assert row["held_out_setting"] == {"setting": 0.03}
    assert_allclose([row["valid_loss"], row["test_loss"]], (0.94**10 - np.r_[0.5, 0.6]) ** 2, 1e-3)
    assert row["tuned_rate"] == (0.03 if measure == "valid" else 0.5)


def test_with_no_validation_split_a_baseline_has_no_held_out_figure():
    comparison = compare(Overfits(("train", "test")))
    assert ["test_loss" in row for row in comparison.rows()] == [True, True, False, False]
    assert "no validation split" in comparison.tasks[0].warnings[0]


def test_tune_goes_by_validation_loss():
    runs = {"num_steps": 10, "num_seeds": 1, "key": jr.key(0)}
    tuned = lopt.tune(optax.sgd, RATES, Overfits(), measure="valid", **runs)
    assert tuned.best == 0.03
    assert_allclose(tuned.scores, ((1 - 2 * np.array(RATES)) ** 10 - 0.5) ** 2, rtol=1e-3)


@pytest.mark.parametrize("task", [Overfits(("train", "test")), lopt.tasks.Quadratics(2)])
def test_a_measure_that_a_task_cannot_supply_is_refused_with_the_choices(task):
    with pytest.raises(ValueError, match=r"'valid', but the task .* choose from: final, mean"):
        compare(task, measure="valid")
    with pytest.raises(ValueError, match="choose from: final, mean"):
        lopt.tune(optax.sgd, RATES, task, num_steps=1, key=jr.key(0), measure="valid")


@pytest.mark.heavy
def test_adamw_finds_the_weight_decay_that_held_out_loss_needs(tmp_path):
    class Matrix(Overfits):
        """Training pulls every entry from 0 to 1, but held-out data has them at 0.1."""

        def init(self, key):
            return jnp.zeros((2, 2))

        def loss(self, model, batch, key):
            return jnp.mean((model - jnp.where(batch == 0, 1.0, 0.1)) ** 2)

    # At this rate Adam goes all the way, and a decay of 10 holds the entries at 1 / 10.
    comparison = compare(Matrix(), "adamw", num_steps=100, rates=[0.05])
    row = comparison.rows()[-1]
    assert (row["tuned_setting"]["weight_decay"], row["held_out_setting"]["weight_decay"]) == (
        0,
        10,
    )
    assert row["test_loss"] < 1e-4 and row["final_loss"] < 1e-4
    comparison.save(tmp_path / "saved")
    assert Comparison.load(tmp_path / "saved/evaluation.json").rows() == comparison.rows()


@pytest.mark.heavy
def test_every_combination_of_a_users_grid_is_tried_with_few_compilations():
    traced = []

    def make(setting, num_steps):
        traced.append(setting["halve"])
        return optax.sgd(setting["a"] * setting["b"] / (1 + setting["halve"]))

    # Only 0.25 · 4 / 2 lands on the minimum at once, and no search along one axis leads there.
    grid = {"a": np.array([0.21, 0.25, 0.1]), "b": [2.3, 4.0, 9.0], "halve": [False, True]}
    comparison = compare(Bowl(splits=("train",)), lopt.Baseline("own", make, grid))
    assert comparison.rows()[-1]["tuned_setting"] == {"a": 0.25, "b": 4.0, "halve": "True"}
    assert len(traced) <= 4 and "own, for training loss: a 0.25" in comparison._repr_html_()


@pytest.mark.heavy
def test_a_grid_of_anything_is_shown_and_saved(tmp_path):
    own = lopt.Baseline("own", lambda make, num_steps: make(0.5), [optax.sgd, optax.adam])
    comparison = compare(Bowl(), own)
    assert comparison.rows()[-1]["tuned_setting"] == {"setting": "sgd"}
    assert "own" in str(comparison) and comparison.save(tmp_path / "saved").exists()


@pytest.mark.heavy
@pytest.mark.parametrize("splits", [("train",), ("train", "valid")])
def test_speed_up_is_the_ratio_of_the_steps(splits):
    class Decays(Overfits):
        def batch(self, key, split):
            return 0 * Overfits.batch(self, key, split)

    # Twice as many steps at 0.99 a step go exactly as far as those at 0.99².
    slow = lopt.Baseline("slow", sgd, [0.001, 0.005])
    fast = {"twice": Descent((1 - 0.99**2) / 2), "broken": Descent(1e30)}
    tasks = {"a": Decays(splits), "b": Decays(splits)}
    options = {"num_steps": 40, "num_seeds": 2, "speed_up": True, "progress": False}
    comparison = lopt.compare(fast, tasks, baselines=[slow], **options)
    assert_allclose([row["speed_up"] for row in comparison.rows()[:6:2]], [2, 0.1, 1], rtol=0.02)
    assert "Speed-up" in str(comparison) and "of broken has a geometric mean of 0.10" in str(
        comparison
    )
    assert "Speed-up" in comparison._repr_html_()


@given(st.floats(0.02, 50), st.floats(0.05, 2))
def test_speed_up_is_exact_for_a_power_law_and_is_clipped(ratio, power):
    baseline = {steps: np.full(2, float(steps) ** -power) for steps in (50, 100, 200)}
    found, error = speed_up(np.full(2, (100 * ratio) ** -power), 100, baseline)
    assert (found, error) == (pytest.approx(np.clip(ratio, 0.1, 10)), 0)


def test_a_baseline_that_overfits_when_run_longer_is_taken_at_its_best():
    baseline = {50: np.array([4.0]), 100: np.array([1.0]), 200: np.array([3.0])}
    found = [speed_up(np.array([loss]), 100, baseline)[0] for loss in (2.0, 1.0, 0.9)]
    assert_allclose(found, [0.5**0.5, 1, 10])


def test_record_gives_the_update_and_the_state_of_a_parameter_by_its_path():
    class Pair(lopt.AbstractTask):
        def init(self, key):
            return {"a": jnp.ones(2), "b": jnp.full(2, 3.0), "c": jnp.ones(())}

        def loss(self, model, batch, key):
            return sum(jnp.sum(x**2) for x in model.values())

    for optimizer in lopt.LearnableMomentum(0.1, 0.5), lopt.FromOptax(optax.sgd(0.1, 0.5)):

        def record(params, grads, state, updates, optimizer=optimizer):
            return params["b"], updates["b"], optimizer.state_by_path(state, params)["['b']"]

        runs = {"num_steps": 4, "num_seeds": 1, "key": jr.key(0)}
        path, updates, state = lopt.evaluate(optimizer, Pair(), **runs, record=record).records
        assert_allclose(np.diff(path, axis=1), updates[:, :-1], rtol=1e-5)
        velocity = state["[0].trace"] if isinstance(state, dict) else state
        assert_allclose(-0.1 * velocity[:, 1:], updates[:, :-1], rtol=1e-5)
