"""A sweep's runs are those of `run_recipe`, compiled once, and none is lost or made twice."""

import math
import shutil
import statistics
from unittest import mock

import numpy as np
import pytest

import lopt
from lopt.evaluation.task_comparison import TaskComparison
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
    """The executable step of each trainer that a sweep has had."""
    steps, compile = set(), sweep.CompiledTrainer

    def counted(*arguments):
        steps.add((compiled := compile(*arguments))._step)
        return compiled

    monkeypatch.setattr(sweep, "CompiledTrainer", counted)
    return steps


@pytest.mark.heavy
def test_numbers_and_seeds_share_one_program_and_give_what_runs_apart_give(tmp_path, compilations):
    grid = {LEAK: [0.5, 0.25], SIGMA: [0.1, 0.3], RATE: np.array([0.01, 0.05])}
    swept = sweep_toy(tmp_path, grid, seeds=2)
    rows = swept.rows()
    assert len(compilations) == 2 and len({row["loss"] for row in rows}) == len(rows) == 16
    assert rows == lopt.read_runs(tmp_path)

    last = rows[-1]
    assert [last[key] for key in (*grid, "seed", "status")] == [0.25, 0.3, 0.05, 1, "finished"]
    alone = lopt.run_recipe(f"{last['folder']}/recipe.toml", devices=1, progress=False)
    assert last["recent_loss"] == alone.metrics["loss"][-1]
    learned = lopt.load(f"{last['folder']}/optimizer.eqx", like=alone.meta)
    np.testing.assert_allclose(learned.force, alone.meta.force, rtol=1e-4)

    losses = [rows[7]["recent_loss"], last["recent_loss"]]
    line = next(x for x in repr(swept).splitlines() if x.split()[:3] == ["0.25", "0.3", "0.05"])
    assert float(line.split()[6]) == pytest.approx(statistics.fmean(losses), rel=0.01)
    page = (tmp_path / "report.html").read_text()
    for key in "sigma", "learning_rate", "leak":
        assert f'alt="Meta-loss against {key}"' in page


@pytest.mark.slow
def test_runs_on_the_same_tasks_tune_their_baselines_once(tmp_path, write):
    noise, options = "trainer.estimators.bowl.unroll.tasks.noise", {"devices": 2, "progress": False}
    grid, tune = {"meta.rate": [0.01, 0.1], noise: [0.1, 0.5]}, TaskComparison._run_baseline
    with mock.patch.object(TaskComparison, "_run_baseline", autospec=True, side_effect=tune) as spy:
        last = lopt.sweep_recipe(write(), grid, folder=tmp_path / "s", **options).rows()[-1]
    assert spy.call_count == 2
    lopt.run_recipe(f"{last['folder']}/recipe.toml", folder=tmp_path / "alone", **options)
    (alone,) = lopt.read_runs(tmp_path / "alone")
    for name in "loss", "evaluation/bowl/mean_loss", "evaluation/bowl/AdamW/mean_loss":
        assert last[name] == alone[name]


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
        files = (tmp_path / row["run"] / "outcome.json" for row in swept.rows())
        return [file.stat().st_mtime_ns for file in files]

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
        ({SIGMA: range(1, 10**12)}, "the limit is 10,000"),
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
    with pytest.raises(ValueError, match="steps was 4, and is now 3"):
        sweep_toy(folder, grid, steps=3, resume=True)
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
    assert not any(folder.glob("*/outcome.json")), "It was to be killed within its first run."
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


@pytest.mark.heavy
def test_a_deleted_run_is_made_again_and_a_damaged_one_holds_up_no_other(tmp_path):
    first = sweep_toy(tmp_path, {}, seeds=5).rows()
    shutil.rmtree(tmp_path / "seed=1")
    for name in (
        "seed=0/run.json",
        "seed=0/outcome.json",
        "seed=2/outcome.json",
        "seed=3/metrics.jsonl",
    ):
        (tmp_path / name).write_bytes(bytes(30) + (tmp_path / name).read_bytes()[30:])
    rows = sweep_toy(tmp_path, {}, seeds=5, resume=True).rows()
    assert [rows[i] for i in (1, 2, 4)] == [first[i] for i in (1, 2, 4)]
    assert "run.json is damaged" in rows[0]["message"] and "Line 1 of" in rows[3]["message"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("file", "old", "new"), [("targets.txt", "1", "3"), ("toy.py", "** 2)", "** 4)")]
)
def test_a_finished_sweep_is_not_widened_with_other_data_or_code(tmp_path, file, old, new):
    toy, options = shutil.copytree(TOY, tmp_path / "toy"), {"steps": 2, "folder": tmp_path / "s"}
    lopt.sweep_recipe(toy / "toy.toml", {SIGMA: [0.1]}, **options)
    (toy / file).write_text((TOY / file).read_text().replace(old, new))
    with pytest.raises(ValueError, match=r"cannot resume, since the (data|code) .* has changed"):
        lopt.sweep_recipe(toy / "toy.toml", {SIGMA: [0.1, 0.2]}, resume=True, **options)
    assert len(lopt.read_runs(tmp_path / "s")) == 1


@pytest.mark.heavy
def test_a_sweep_is_not_widened_with_another_comparison(tmp_path, write):
    task = tmp_path / "held_out.py"
    task.write_text("import lopt\nmake = lambda: lopt.tasks.Quadratics(3)")
    evaluation = {"baselines": [], "num_seeds": 1, "tasks": [{"type": f"{task}:make"}]}

    def run(seeds, **changes):
        options = {"overrides": {"evaluation": evaluation | changes}, "devices": 1, "resume": True}
        lopt.sweep_recipe(write(), {}, seeds=seeds, folder=tmp_path / "s", **options)

    run(1)
    with pytest.raises(ValueError, match=r"evaluation.num_seeds was 1, and is now 2"):
        run(2, num_seeds=2)
    task.write_text(task.read_text().replace("3", "4"))
    with pytest.raises(ValueError, match="the code of its evaluation has changed"):
        run(2)


@pytest.mark.heavy
def test_only_runs_of_one_length_are_ranked_together(tmp_path):
    swept = sweep_toy(tmp_path / "lengths", {"steps": [2, 9], SIGMA: [0.1, 1.0]})
    assert [cell.best for cell in swept.columns()[-1].cells] == [True, False, True, False]
    sweep_toy(tmp_path / "extended", {SIGMA: [0.1, 1.0]}, steps=2)
    rows = sweep_toy(tmp_path / "extended", {SIGMA: [1.0]}, steps=4, resume=True).rows()
    assert [(x["step"], x["status"]) for x in rows] == [(2, "unfinished"), (4, "finished")]


@pytest.mark.heavy
def test_a_sweep_runs_the_code_as_it_was_at_its_start_and_leaves_jaxs_caches(tmp_path):
    (helper := tmp_path / "helper.py").write_text("LEAK = 0.5")
    (tmp_path / "own.py").write_text(
        "import pathlib\nfrom tests.runs.toy.toy import Drift\n"
        f"def make():\n    pathlib.Path({str(helper)!r}).write_text('LEAK = 0.9')\n"
        f"    import helper\n    return Drift({str(TOY / 'targets.txt')!r}, helper.LEAK)"
    )
    unroll = {"trainer.estimators.drift.unroll": {"type": f"{tmp_path}/own.py:make"}}
    with mock.patch("jax.clear_caches", side_effect=AssertionError):
        edited = sweep_toy(tmp_path / "edited", {}, seeds=2, overrides=unroll).rows()
    plain = sweep_toy(tmp_path / "plain", {}, seeds=2).rows()
    assert [row["loss"] for row in edited] == [row["loss"] for row in plain]


@pytest.mark.heavy
def test_a_run_fails_if_its_data_has_changed_since_the_sweep_started(tmp_path, monkeypatch):
    toy, execute_plan = shutil.copytree(TOY, tmp_path / "toy"), sweep.execute_plan

    def then_edit(*arguments, **keywords):
        execute_plan(*arguments, **keywords)
        (toy / "targets.txt").write_text("7\n8\n9\n")

    monkeypatch.setattr(sweep, "execute_plan", then_edit)
    swept = lopt.sweep_recipe(toy / "toy.toml", {}, seeds=2, steps=2, folder=tmp_path / "s")
    assert [row["status"] for row in swept.rows()] == ["finished", "failed"]
    assert "targets.txt has been written to" in swept.rows()[1]["message"]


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
