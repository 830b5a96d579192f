"""A sweep's runs are those of `run_recipe`, compiled once, and none is lost or made twice."""

import json
import math
import shutil
import statistics

import numpy as np
import pytest

import lopt
from lopt._internal.checks import RunWarning
from lopt.runs import sweep
from tests.fixtures.stored import FIXTURES
from tests.runs.processes import TOY, Run, results

SIGMA, RATE = "trainer.estimators.drift.sigma", "trainer.outer_optimizer.learning_rate"
LEAK = "trainer.estimators.drift.unroll.leak"


def sweep_toy(folder, grid, **options):
    options = {"steps": 10, "devices": 1, "progress": False} | options
    return lopt.sweep_recipe(TOY / "toy.toml", grid, folder=folder, **options)


@pytest.fixture
def compilations(monkeypatch):
    """The plans for which a sweep compiled a trainer."""
    plans, compile = [], sweep.CompiledTrainer

    def counted(plan, swept):
        compiled = compile(plan, swept)
        plans.append(plan)
        return compiled

    monkeypatch.setattr(sweep, "CompiledTrainer", counted)
    return plans


@pytest.fixture
def recipe_with_code(tmp_path):
    """The toy recipe, with lines added to the start of its unroll's step."""

    def make(lines):
        folder = shutil.copytree(TOY, tmp_path / "toy")
        old = "        state = self.leak * state + meta.force\n"
        added = "".join(f"        {line}\n" for line in lines)
        (folder / "toy.py").write_text((TOY / "toy.py").read_text().replace(old, added + old))
        return folder / "toy.toml"

    return make


@pytest.mark.heavy
def test_numbers_and_seeds_share_one_program_and_give_what_runs_apart_give(tmp_path, compilations):
    grid = {SIGMA: [0.1, 0.3], RATE: np.array([0.01, 0.05]), LEAK: [0.5, 0.25]}
    swept = sweep_toy(tmp_path, grid, seeds=2)
    rows = swept.rows()
    assert len(compilations) == 1 and len({row["loss"] for row in rows}) == len(rows) == 16
    assert rows == lopt.read_runs(tmp_path)

    last = rows[-1]
    assert [last[key] for key in (*grid, "seed", "status")] == [0.3, 0.05, 0.25, 1, "finished"]
    alone = lopt.run_recipe(f"{last['folder']}/recipe.toml", devices=1, progress=False)
    assert last["recent_loss"] == pytest.approx(alone.metrics["loss"][-1], rel=1e-5)
    learned = lopt.load(f"{last['folder']}/optimizer.eqx", like=alone.meta)
    np.testing.assert_allclose(learned.force, alone.meta.force, rtol=1e-4)

    losses = [rows[7]["recent_loss"], last["recent_loss"]]
    line = next(x for x in repr(swept).splitlines() if x.split()[:3] == ["0.3", "0.05", "0.25"])
    assert float(line.split()[6]) == pytest.approx(statistics.fmean(losses), rel=0.01)
    page = (tmp_path / "report.html").read_text()
    for key in "sigma", "learning_rate", "leak":
        assert f'alt="Meta-loss against {key}"' in page


@pytest.mark.slow
def test_the_floats_of_meta_a_task_and_a_chain_are_swept_and_counts_compiled(
    tmp_path, write, compilations
):
    recipe = write('type = "LearnableSGD"\nrate = 0.1', 'type = "MLPOptimizer"\nwidth = 2')
    chain = [{"type": "optax.clip", "max_delta": 1.0}, {"type": "optax.sgd", "learning_rate": 0.1}]
    overrides = {"trainer.outer_optimizer": chain, "evaluation.num_seeds": 2}
    grid = {
        "meta.width": [2, 3],
        "meta.step_scale": [0.01, 0.1],
        "trainer.outer_optimizer.0.max_delta": [1.0, 0.001],
        "trainer.estimators.bowl.unroll.tasks.noise": [0.1, 0.5],
    }
    options = {"devices": 2, "progress": False}
    swept = lopt.sweep_recipe(recipe, grid, folder=tmp_path / "s", overrides=overrides, **options)
    assert len(compilations) == 2
    last = swept.rows()[-1]
    lopt.run_recipe(f"{last['folder']}/recipe.toml", folder=tmp_path / "alone", **options)
    (alone,) = lopt.read_runs(tmp_path / "alone")
    for name in "loss", "grad_norm", "evaluation/bowl/mean_loss", "evaluation/bowl/AdamW/mean_loss":
        assert last[name] == pytest.approx(alone[name], rel=1e-3)
    assert lopt.load(f"{last['folder']}/optimizer.eqx").step_scale == 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "state = state + 1 if self.leak > 0.4 else state",
        "state = state + 1 if isinstance(self.leak, float) else state",
    ],
)
def test_a_number_that_must_be_a_float_is_compiled_for_each_value(
    tmp_path, recipe_with_code, compilations, line
):
    recipe, options = recipe_with_code([line]), {"steps": 3, "devices": 1, "progress": False}
    with pytest.warns(RunWarning, match="each value is compiled"):
        rows = lopt.sweep_recipe(recipe, {LEAK: [0.25, 0.5]}, folder=tmp_path / "s", **options)
    alone = lopt.run_recipe(recipe, **options)
    assert len(compilations) == 2 and rows.rows()[1]["loss"] == alone.metrics["loss"][-1]


@pytest.mark.slow
def test_points_that_fail_or_diverge_are_recorded_and_only_failures_are_tried_again(
    tmp_path, compilations
):
    grid = {LEAK: [1e30, 0.5], SIGMA: [-1.0, 0.1]}
    swept = sweep_toy(tmp_path, grid, steps=120)
    statuses = [row["status"] for row in swept.rows()]
    assert statuses == ["failed", "diverged", "failed", "finished"]
    assert "sigma" in swept.rows()[0]["message"] and "0 of 1" in repr(swept)
    assert "diverged" in (tmp_path / "report.html").read_text()

    def times():
        files = (tmp_path / "outcomes" / f"{row['run']}.json" for row in swept.rows())
        return [json.loads(file.read_text())["time"] for file in files]

    before = times()
    sweep_toy(tmp_path, grid, steps=120, resume=True)
    assert [old != new for old, new in zip(before, times(), strict=True)] == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"trainer.estimators.drift.sigmaa": [0.1, 0.2]}, "Did you mean 'sigma'"),
        ({"trainer.estimators.drfit.sigma": [0.1]}, "drfit"),
        ({"stepz": [1, 2]}, "stepz"),
        ({SIGMA: []}, "must have a list of values"),
        ({SIGMA: 0.1}, "must have a list of values"),
        ({"seed": [0, 1]}, "seeds"),
        ({SIGMA: range(1, 200), LEAK: range(200)}, "the limit is 10,000"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(tmp_path, grid, message):
    with pytest.raises(ValueError, match=message):
        sweep_toy(tmp_path / "sweep", grid)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_a_sweep_gains_values_seeds_and_steps_and_ends_as_an_unbroken_one_does(tmp_path):
    grid, first = {SIGMA: [0.1, 0.2, 0.3]}, {SIGMA: [0.2, 0.1]}
    whole = sweep_toy(tmp_path / "whole", grid, seeds=2).rows()
    sweep_toy(folder := tmp_path / "parts", first, steps=4)
    with pytest.raises(ValueError, match="already holds a sweep"):
        sweep_toy(folder, grid)
    with pytest.raises(ValueError, match=r"cannot resume, since .*window"):
        sweep_toy(folder, grid, overrides={"trainer.estimators.drift.window": 2}, resume=True)
    with pytest.raises(ValueError, match="its grid was"):
        sweep_toy(folder, {LEAK: [0.1]}, resume=True)
    sweep_toy(folder, grid, seeds=2, resume=True)
    for row in whole:
        assert results(folder / row["run"]) == results(tmp_path / "whole" / row["run"])


@pytest.mark.slow
def test_processes_share_a_folder_and_take_up_the_run_of_one_that_was_killed(tmp_path):
    folder, diary = tmp_path / "sweep", 'callbacks=[{ type = "toy.py:Diary" }]'
    arguments = ["toy.toml", "--out", folder, "--resume", "--steps", 600, "--set", diary]

    def start():
        grid = ["--grid", f"{SIGMA}=0.1,0.2,0.3", "--seeds", 2]
        return Run(*arguments, *grid, cwd=TOY, command="sweep")

    with start() as killed:
        killed.wait_until(lambda: any(folder.glob("*/checkpoints/*.json")))
    assert not any(folder.glob("outcomes/*.json")), "It was to be killed within its first run."
    for process in [start(), start()]:
        process.wait()
    rows = lopt.read_runs(folder)
    assert [(row["status"], row["step"]) for row in rows] == [("finished", 600)] * 6
    diaries = [(folder / row["run"] / "diary.txt").read_text() for row in rows]
    assert [diary.count("close") for diary in diaries] == [1] * 6


@pytest.mark.heavy
def test_the_command_prints_the_table_and_keeps_text_as_text(command, tmp_path):
    values = 'description="<b>bold</b>, [red]x",../up'
    output = command(
        "recipe", "sweep", TOY / "toy.toml", "--grid", values, "--steps", 2, "--out", "s"
    )
    assert "<b>bold</b>, [red]x" in output and "Runs" in output
    assert "<b>" not in (tmp_path / "s/report.html").read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
    run = lopt.read_runs("s")[1]
    assert run["description"] == "../up" and lopt.report(run["folder"]).exists()


def test_a_stored_sweep_opens():
    failed, finished = lopt.read_runs(FIXTURES / "sweep-v1")
    assert (failed["status"], finished["status"], finished["step"]) == ("failed", "finished", 2)
    assert finished["trainer.estimators.bowl.sigma"] == 0.1 and math.isfinite(finished["loss"])


@pytest.mark.slow
def test_a_stored_sweep_resumes(tmp_path, write):
    folder = shutil.copytree(FIXTURES / "sweep-v1", tmp_path / "sweep")
    grid, options = {"trainer.estimators.bowl.sigma": [-1.0, 0.1]}, {"devices": 1, "resume": True}
    swept = lopt.sweep_recipe(
        write(), grid, folder=folder, overrides={"evaluation": False}, **options
    )
    assert [row.get("step") for row in swept.rows()] == [None, 3]
