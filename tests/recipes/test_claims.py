"""What the bundled recipes are said to achieve."""

import json
import shutil
import subprocess
import sys

import jax.random as jr
import numpy as np
import pytest
import tomli_w

from lopt.recipes.reading import bundled_recipes, read_recipe
from lopt.recipes.sections import build_plan
from lopt.storage.run_files import read_metrics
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


@pytest.fixture
def learn(tmp_path_factory, full_optimisation):
    """Runs a bundled recipe with some `--set`s, and returns its first array and its metrics."""

    def learn(name, *settings):
        folder, flags = tmp_path_factory.mktemp("run"), [f"--set={text}" for text in settings]
        Run(name, "--out", folder, *flags, cwd=bundled_recipes()[name].parent).wait()
        rows = read_metrics(folder / "metrics.jsonl")
        metrics = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        return np.load(folder / "optimizer.eqx"), metrics

    return learn


@pytest.mark.slow
def test_influence_balancing_without_end_settles_at_minus_a_sixth(learn):
    assert learn("influence-balancing-endless")[0] == pytest.approx(-1 / 6, abs=1e-4)


def toy_objective(theta):
    """The PES paper's sum of losses, in float64 and with the gradient worked out by hand."""
    x, y, total, (first, last) = 1.0, 1.0, 0.0, np.exp(np.asarray(theta, float))
    for step in range(100):
        rate, ridge = first + (last - first) * step / 100, np.exp(-5 * x**2)
        along_x = x / np.sqrt(x**2 + 5) - 10 * x * np.sin(y) ** 2 * ridge
        x, y = x - rate * along_x, y - rate * (np.sin(2 * y) * ridge + np.sign(y - 100) / 4)
        total += np.sqrt(x**2 + 5) - np.sqrt(5) + np.sin(y) ** 2 * np.exp(-5 * x**2)
        total += abs(y - 100) / 4
    return total


@pytest.mark.slow
def test_on_the_pes_toy_pes_nears_the_minimum_and_truncated_es_goes_astray(learn):
    theta, metrics = learn("pes-toy")
    assert toy_objective([-4, -4]) == pytest.approx(2487.8, abs=0.1)
    assert metrics["loss"][:10].mean() == pytest.approx(2487.8, rel=0.01)
    assert toy_objective(theta) == pytest.approx(555.8, rel=0.05)
    assert theta[0] == pytest.approx(2.78, abs=0.3)
    assert toy_objective(learn("pes-toy", "trainer.estimators.toy.type=TruncatedES")[0]) > 2000


@pytest.mark.slow
def test_nres_recovers_the_constants_of_the_lorenz_system(learn):
    _, metrics = learn("lorenz")
    assert metrics["a"][0] > 20 and metrics["r"][0] > 38
    assert (metrics["a"][-1], metrics["r"][-1]) == pytest.approx((10, 28), rel=0.003)


def smoothed_lorenz_loss(length, sigma):
    """A grid of the two constants, and the exact loss there, blurred in their logarithms."""
    offsets = 0.004 * np.arange(-75, 76)
    a, r = np.meshgrid(10 * np.exp(offsets), 28 * np.exp(offsets), indexing="ij")
    x, y, z, loss = (np.full_like(a, start) for start in (1.2, 1.3, 1.6, 0))
    for _ in range(length):
        slopes = a * (y - x), x * (r - z) - y, x * y - 8 / 3 * z
        x, y, z = (old + 0.005 * slope for old, slope in zip((x, y, z), slopes, strict=True))
        loss += (z - z[75, 75]) ** 2
    blur = np.exp(-(np.subtract.outer(offsets, offsets) ** 2) / (2 * sigma**2))
    blur /= blur.sum(axis=1, keepdims=True)
    return a, r, blur @ loss @ blur.T


@pytest.mark.slow
def test_with_the_paper_s_settings_nres_finds_the_minimum_of_the_smoothed_lorenz_loss(learn):
    _, metrics = learn(
        "lorenz",
        "steps=2000",
        "trainer.estimators.lorenz.unroll.schedule.length=2000",
        "trainer.estimators.lorenz.sigma=0.04",
        "trainer.outer_optimizer.learning_rate=1e-5",
    )
    a, r, loss = smoothed_lorenz_loss(2000, 0.04)
    gaps = np.hypot(a - metrics["a"][-500:].mean(), r - metrics["r"][-500:].mean())
    assert loss.flat[gaps.argmin()] < 1.04 * loss.min() < 0.95 * loss[75, 75]


@pytest.mark.slow
def test_the_quickstart_beats_tuned_adamw_by_15_percent(tmp_path, full_optimisation):
    Run("quickstart", "--out", tmp_path, "--devices", 2, report=True).wait(seconds=900)
    (task,) = json.loads((tmp_path / "evaluation.json").read_text())["tasks"]
    learned, adam = task["results"]
    assert min(adam["tuning"]["rates"]) < adam["tuning"]["rate"] < max(adam["tuning"]["rates"])
    assert np.mean(learned["mean_loss"]) < 0.85 * np.mean(adam["mean_loss"])
    assert (tmp_path / "curves.png").exists() and (tmp_path / "report.html").exists()


def with_one_member(name, folder):
    """A recipe whose mixture has only its first member, since each takes long to compile."""
    table = read_recipe(name).table
    mixture = table["trainer"]["estimators"]["tasks"]
    members = "yardsticks" if "yardsticks" in mixture else "estimators"
    mixture[members] = dict([next(iter(mixture[members].items()))])
    if "per_step" in mixture:
        mixture["per_step"] = 1
    shutil.copytree(bundled_recipes()[name].parent, folder, dirs_exist_ok=True)  # For its code.
    (file := folder / f"{name}.toml").write_text(tomli_w.dumps(table), "utf-8")
    return file


def trace_each_task_of_v3():
    """Its estimator has a mask that fits only its own optimizer, so the tasks are traced apart."""
    program = (
        "import jax, lopt, step_size_objective as own, equinox as eqx\n"
        "for name, task in own.TASKS.items():\n"
        "    arguments = lopt.LearnableSGD(), task.make(), task.num_steps, 1, jax.random.key(0)\n"
        "    eqx.filter_eval_shape(own.validation_loss, *arguments)\n"
        "    print(name)"
    )
    folder = bundled_recipes()["pretrain-v3"].parent
    names = subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True)
    estimator = read_recipe("pretrain-v3").table["trainer"]["estimators"]["tasks"]
    assert names.splitlines() == list(estimator["yardsticks"])


@pytest.mark.slow
@pytest.mark.parametrize("name", bundled_recipes())
def test_every_bundled_recipe_runs(name, tmp_path):
    if "fashion-mnist" in bundled_recipes()[name].read_text():
        fashion_mnist_folder()
    recipe, folder = name, tmp_path / "run"
    if name.startswith("pretrain"):
        recipe = with_one_member(name, tmp_path)
    # Every member is still built and traced, with an optimizer that is quick to trace.
    if name == "pretrain-v3":
        trace_each_task_of_v3()
    elif name.startswith("pretrain"):
        Run(name, "--set", 'meta={ type = "LearnableSGD" }', command="check").wait()
    Run(recipe, "--out", folder, "--steps", 3, "--set", "evaluation=false").wait()
    assert last_step(folder) == 3
