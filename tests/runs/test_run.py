"""A run from its command to its files."""

import functools
import json
import shutil
import tomllib
from unittest import mock

import jax
import jax.random as jr
import numpy as np
import pytest

import lopt
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from lopt.storage.run_files import read_metrics
from tests.runs.processes import TOY, Run, last_step, results

pytestmark = pytest.mark.usefixtures("standard_promotion")  # for optax's Adam

RECIPE = TOY / "toy.toml"


@pytest.mark.heavy
def test_a_run_is_the_plain_loop_over_its_trainer(unbroken):
    plan = build_plan(read_recipe(unbroken / "recipe.toml"), 1)
    state = plan.trainer.init(plan.meta, jr.key(plan.seed))
    rows = read_metrics(unbroken / "metrics.jsonl")
    for step, row in enumerate(rows, start=1):
        state, metrics = plan.trainer.step(state)
        expected = {"step": step} | {name: value.item() for name, value in metrics.items()}
        assert row == pytest.approx(expected, rel=2e-3)
        assert isinstance(row["episodes_ended"], int)
    assert len(rows) == 40 and rows[-1]["loss"] < rows[0]["loss"] / 2

    saved = lopt.load(unbroken / "optimizer.eqx", like=plan.meta)
    np.testing.assert_allclose(saved.force, state.meta.force, atol=1e-3)
    checkpoint = lopt.load(unbroken / "checkpoints" / "step-00000040.eqx", like=state)
    assert checkpoint.step == 40
    np.testing.assert_array_equal(checkpoint.meta.force, saved.force)


def _count_traces_and_forbid_hosts():
    mock.patch("jax.distributed.initialize", side_effect=AssertionError).start()
    combine = lopt.Trainer._lay_out

    def lay_out(*arguments):
        print("laid out")
        return combine(*arguments)

    def compiled(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            print("compiled", fun_name)

    mock.patch.object(lopt.Trainer, "_lay_out", lay_out).start()
    jax.monitoring.register_event_duration_secs_listener(compiled)


def test_a_plain_run_traces_once_and_leaves_a_whole_folder(tmp_path):
    (tmp_path / "runs" / "toy").mkdir(parents=True)
    diary = 'callbacks=[{type="%s:Diary"}]' % (TOY / "toy.py")
    flags = ["--steps", 25, "--seed", 3, "--set", diary]
    run = Run(RECIPE, *flags, cwd=tmp_path, prepare=_count_traces_and_forbid_hosts, report=True)
    lines = run.wait().splitlines()

    # Once in `init`, and on entering and leaving `step`.
    assert lines.count("laid out") == 3
    assert [x for x in lines if x.startswith("compiled")] == [
        "compiled jit(init)",
        "compiled jit(step)",
    ]
    progress = [line for line in lines if line.startswith("step ")]
    assert progress[0].startswith("step 1/25  loss ") and progress[-1].endswith("0:00:00 left")
    assert "\x1b" not in "".join(lines)

    folder = tmp_path / "runs" / "toy-2"
    names = {"recipe.toml", "run.json", "metrics.jsonl", "report.html", "optimizer.json"}
    assert names <= {path.name for path in folder.iterdir()}
    recipe = tomllib.loads((folder / "recipe.toml").read_text())
    assert (recipe["steps"], recipe["seed"]) == (25, 3)
    losses = [f"log {x['step']} {x['loss']}" for x in read_metrics(folder / "metrics.jsonl")]
    assert (folder / "diary.txt").read_text().splitlines() == ["start 0", *losses, "close"]


@pytest.mark.parametrize("resume", [[], ["--resume"]])
def test_a_folder_of_other_files_is_left_alone(tmp_path, resume):
    (tmp_path / "recipe.toml").write_text("mine")
    assert "already exists" in Run(RECIPE, "--out", tmp_path, *resume).wait(1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"recipe.toml": "mine"}


def test_a_run_is_never_overwritten(finished, unbroken):
    assert "already holds a run. Pass --resume" in Run(RECIPE, "--out", finished).wait(1)
    assert results(finished) == results(unbroken)


@pytest.mark.heavy
def test_two_runs_cannot_write_one_folder(tmp_path):
    with Run(RECIPE, "--out", tmp_path, "--steps", 10**9) as first:
        first.wait_until(lambda: last_step(tmp_path) > 0)
        first.usage().suspend()
        assert "Another run is writing" in Run(RECIPE, "--out", tmp_path, "--resume").wait(1)


def test_a_run_that_cannot_be_traced_leaves_no_folder(tmp_path):
    output = Run(RECIPE, "--out", tmp_path / "run", "--set", "meta.size=2").wait(1)
    assert "toy.toml: trainer: " in output and "toy.py, line" in output
    assert "Traceback" not in output and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_in_which_everything_diverges_stops(tmp_path):
    leak = "trainer.estimators.drift.unroll.leak=1e30"
    output = Run(RECIPE, "--out", tmp_path, "--steps", 10**6, "--set", leak).wait(1)
    assert "Everything diverged on every step from 1 to 100" in output
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["loss"], last["weight"]) == (100, None, 0)


@pytest.mark.slow
def test_init_gives_the_first_weights_even_if_no_checkpoint_was_reached(unbroken, tmp_path):
    weights = shutil.copytree(unbroken, tmp_path / "earlier")
    kill = 'callbacks=[{type="%s:Disturb", step=1, send="SIGKILL"}]' % (TOY / "toy.py")
    start = functools.partial(Run, RECIPE, "--out", tmp_path / "run", "--steps", 1)
    start("--init", weights, "--set", kill).wait(-9)
    shutil.rmtree(weights)
    start("--resume").wait()

    like = build_plan(read_recipe(RECIPE), 1).meta
    first, second = (
        lopt.load(x / "optimizer.eqx", like).force for x in (unbroken, tmp_path / "run")
    )
    # Adam's first step moves each weight by its rate.
    np.testing.assert_allclose(np.abs(second - first), 0.05, rtol=1e-3)
    other = tmp_path / "run" / "optimizer.eqx"
    assert f"did not start from {other}" in start("--resume", "--init", other).wait(1)


def test_init_refuses_weights_of_another_kind(tmp_path):
    lopt.save(tmp_path / "sgd.eqx", lopt.LearnableSGD())
    output = Run(RECIPE, "--out", tmp_path / "run", "--init", tmp_path / "sgd.eqx").wait(1)
    assert "the class is LearnableSGD in the file, and Push in the template" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_best_weights_are_kept_across_a_resume(tmp_path):
    start = functools.partial(Run, TOY / "validated.toml", "--out", tmp_path)
    start("--steps", 20).wait()
    start("--resume").wait()
    rows = read_metrics(tmp_path / "metrics.jsonl")
    scores = {row["step"]: row["validation/loss"] for row in rows if "validation/loss" in row}
    assert list(scores) == sorted([*range(3, 25, 3), 20])
    best = min(scores, key=scores.get)
    assert 3 < best <= 20, "the recipe must reach its best weights before the resume"
    notes = json.loads((tmp_path / "best.json").read_text())["notes"]
    assert notes == {"step": best, "validation/loss": scores[best]}
    assert json.loads((tmp_path / "best-step-20.json").read_text())["notes"] == notes
    validation = build_plan(read_recipe(TOY / "validated.toml"), 1).validation
    assert validation.score(lopt.load(tmp_path / "best.eqx")) == pytest.approx(scores[best], 1e-4)


@pytest.mark.heavy
def test_a_fit_saves_its_model_and_compares(tmp_path):
    (tmp_path / "fit.toml").write_text(
        'steps = 30\nmeta = { type = "optax.sgd", learning_rate = 0.2 }\n'
        'fit.task = { type = "Quadratics", dim = 2 }\n'
        "evaluation = { num_steps = 3, num_seeds = 1, baselines = [] }"
    )
    assert "Mean" in Run(tmp_path / "fit.toml", "--out", tmp_path / "run").wait()
    assert read_metrics(tmp_path / "run" / "metrics.jsonl")[-1]["loss"] < 1e-6
    task = lopt.tasks.Quadratics(dim=2).sample(
        jr.split(jr.wrap_key_data(jr.bits(jr.key(0), 2)), 3)[0]
    )
    model = lopt.load(tmp_path / "run" / "model.eqx", like=task.init(jr.key(0)))
    assert task.loss(model, None, jr.key(0)) < 1e-6
    assert (tmp_path / "run" / "evaluation.json").exists()
