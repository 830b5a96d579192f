"""What the bundled recipes are said to achieve."""

import json

import jax.random as jr
import numpy as np
import pytest

from lopt.recipes.reading import bundled_recipes, read_recipe
from lopt.recipes.sections import build_plan
from tests.datasets.fashion import fashion_mnist_folder
from tests.runs.processes import Run, last_step


@pytest.mark.parametrize(
    ("kind", "converges"),
    [("PES", True), ("NRES", True), ("TruncatedES", False), ("TruncatedBackprop", False)],
)
@pytest.mark.slow
def test_on_influence_balancing_only_unbiased_estimators_converge(kind, converges):
    plan = build_plan(read_recipe("influence-balancing", [f"trainer.estimators.chain.type={kind}"]))
    state = plan.trainer.init(plan.meta, jr.key(0))
    for _ in range(plan.steps):
        state, _ = plan.trainer.step(state)
    if converges:
        assert state.meta.theta == pytest.approx(best_influence(), abs=0.02)
    else:
        assert state.meta.theta > plan.meta.theta + 1


def best_influence(length=500):
    """The first cell is linear in theta, so the best theta solves a least-squares problem."""
    matrix, signs = (np.eye(23) + np.eye(23, k=1)) / 2, np.repeat([1, -1], [10, 13])
    free, slope, rows = np.ones(23), np.zeros(23), []
    for _ in range(length):
        free, slope = matrix @ free, matrix @ slope + signs
        rows.append((1 - free[0], slope[0]))
    errors, slopes = np.array(rows).T
    return errors @ slopes / (slopes @ slopes)


@pytest.mark.slow
def test_the_quickstart_beats_tuned_adam_by_15_percent(tmp_path, full_optimisation):
    Run("quickstart", "--out", tmp_path, "--devices", 2, report=True).wait(seconds=900)
    (task,) = json.loads((tmp_path / "evaluation.json").read_text())["tasks"]
    learned, adam = task["results"]
    assert min(adam["tuning"]["rates"]) < adam["tuning"]["rate"] < max(adam["tuning"]["rates"])
    assert np.mean(learned["mean_loss"]) < 0.85 * np.mean(adam["mean_loss"])
    assert (tmp_path / "curves.png").exists() and (tmp_path / "report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", bundled_recipes())
def test_every_bundled_recipe_runs(name, tmp_path):
    if "fashion-mnist" in bundled_recipes()[name].read_text():
        fashion_mnist_folder()
    Run(name, "--out", tmp_path, "--steps", 3, "--set", "evaluation=false").wait(seconds=900)
    assert last_step(tmp_path) == 3
