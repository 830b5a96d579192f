import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import lopt
from lopt.cli import app, commands
from lopt.evaluation.results import Comparison
from lopt.recipes.saved_runs import find_optimizers, find_tasks
from lopt.runs.folder import RunFolder
from tests.evaluation.toys import Descent
from tests.runs.test_callbacks import scalars

BOWL = '{ type = "tests.evaluation.toys:Bowl" }'
RECIPE = f"""
steps = 4
meta = {{ type = "tests.evaluation.toys:Descent", rate = 0.05 }}
validation = {{ tasks = [{BOWL}], every = 2, num_steps = 10, num_seeds = 2 }}
evaluation = {{ num_seeds = 2 }}
callbacks = [{{ type = "TensorBoard" }}]

[trainer]
outer_optimizer = {{ type = "optax.sgd", learning_rate = 0.004 }}

[trainer.estimators.bowl]
type = "FullBackprop"
num_tasks = 4

[trainer.estimators.bowl.unroll]
type = "InnerTraining"
tasks = {BOWL}
schedule = {{ type = "ConstantSchedule", length = 10 }}
"""
TASKS = f"[evaluation]\nnum_seeds = 2\ntasks.steep = {BOWL[:-1]}, scale = 2.0 }}"


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "start_jax", lambda devices: None)
    Path("tasks.toml").write_text(TASKS)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished run, and what it printed."""
    folder = tmp_path_factory.mktemp("finished")
    (folder / "toy.toml").write_text(RECIPE)
    with pytest.MonkeyPatch.context() as patch:
        # Keeps the command from turning on a compilation cache for the tests that follow.
        patch.setenv("JAX_COMPILATION_CACHE_DIR", "")
        result = invoke("recipe", "run", folder / "toy.toml", "--out", folder / "toy")
    assert result.exit_code == 0, result.output
    return folder / "toy", result.output


def test_a_run_ends_with_the_table_the_plot_and_the_report(run):
    folder, output = run
    (task,) = Comparison.load(folder / "evaluation.json").tasks
    learned, adam = task.results
    assert (task.name, learned.name, adam.name) == ("bowl", "Descent", "AdamW")
    rate = float(lopt.load(folder / "optimizer.eqx", Descent(0.0)).rate)
    assert rate > 0.1
    assert_allclose(
        np.array(learned.curves)[:, 1] / np.array(adam.curves)[:, 0], (1 - 2 * rate) ** 2, rtol=1e-5
    )
    assert f"{np.mean(learned.mean_loss):.3f}" in output
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "tuned Adam" in (folder / "report.html").read_text(encoding="utf-8")


def test_validation_reaches_the_best_file_and_tensorboard(run):
    folder, _ = run
    logged = {
        step: x for step, tag, x in scalars(folder / "tensorboard") if tag == "validation/loss"
    }
    assert list(logged) == [2, 4]
    best = json.loads((folder / "best.json").read_text())["notes"]
    assert (best["step"], best["validation/loss"]) == (4, pytest.approx(min(logged.values())))


@pytest.mark.heavy
def test_a_run_is_evaluated_on_its_own_tasks_and_left_as_it_was(run):
    folder, _ = run
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    result = invoke("evaluate", folder, folder / "best.eqx", "--baselines", "AdamW")
    assert result.exit_code == 0, result.output
    again = Comparison.load(Path("runs/evaluation/evaluation.json")).tasks[0].results
    learned, adam = Comparison.load(folder / "evaluation.json").tasks[0].results
    assert [result.name for result in again] == ["toy", "toy/best.eqx", "AdamW"]
    assert (again[0].curves, again[2].curves) == (learned.curves, adam.curves)
    assert "toys:Bowl" in Path("runs/evaluation/report.html").read_text(encoding="utf-8")
    assert before == {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.heavy
def test_resuming_a_finished_run_keeps_the_comparison_that_it_replaces(run, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    folder = shutil.copytree(run[0], Path("copy"))
    flags = ["--resume", "--set", "evaluation.baselines=[]"]
    assert invoke("recipe", "run", folder / "recipe.toml", *flags).exit_code == 0
    assert len(Comparison.load(folder / "evaluation.json").tasks[0].results) == 1
    for name in ("evaluation.json", "curves.png"):
        assert (folder / name.replace(".", "-step-4.")).read_bytes() == (run[0] / name).read_bytes()


def test_a_report_on_several_runs_does_not_replace_that_of_one(run, monkeypatch):
    monkeypatch.chdir(shutil.copytree(run[0], Path("copy")))
    assert "Name another file (`--out`)" in invoke("report", ".", run[0]).output
    assert Path("report.html").read_bytes() == (run[0] / "report.html").read_bytes()


@pytest.mark.heavy
def test_the_command_judges_by_held_out_loss_and_measures_speed_up():
    lopt.save("sgd.eqx", lopt.LearnableSGD(0.125))
    flags = "--tasks tasks.toml --steps 4 --seeds 2 --baselines schedulefree --out here --devices 1"
    result = invoke("evaluate", "sgd.eqx", *flags.split(), "--measure", "valid", "--speed-up")
    assert result.exit_code == 0, result.output
    ours, *_, theirs = Comparison.load(Path("here/evaluation.json")).rows()
    assert theirs["optimizer"] == "Schedule-Free AdamW" and ours["speed_up"] > 0
    assert theirs["tuned_setting"] == theirs["held_out_setting"] and "Mean" not in result.output


def test_two_evaluations_cannot_write_one_folder():
    with RunFolder(Path("here"), resume=False):
        result = invoke("evaluate", "--tasks", "tasks.toml", "--steps", 2, "--out", "here")
    assert result.exit_code == 1 and "Another run is writing to here" in result.output


def test_a_file_is_evaluated_on_the_tasks_of_another():
    lopt.save("sgd.eqx", lopt.LearnableSGD(0.125))
    flags = "--tasks tasks.toml --steps 5 --seeds 3 --baselines none --devices 1 --out here"
    assert invoke("evaluate", "sgd.eqx", *flags.split()).exit_code == 0
    (task,) = Comparison.load(Path("here/evaluation.json")).tasks
    (result,) = task.results
    curves = np.array(result.curves)
    assert (task.name, result.name) == ("steep", "sgd.eqx")
    assert_allclose(curves / curves[:, :1], np.tile(0.25 ** np.arange(5), (3, 1)), rtol=1e-4)


@pytest.mark.heavy
def test_the_pretrained_optimizers_and_soap_are_known_by_name():
    flags = "--tasks tasks.toml --steps 3 --baselines soap --rates 0.1 --devices 1 --out here"
    assert invoke("evaluate", "v2", *flags.split()).exit_code == 0
    (task,) = Comparison.load(Path("here/evaluation.json")).tasks
    assert [result.name for result in task.results] == ["v2", "SOAP"]
    assert isinstance(lopt.load(find_optimizers([Path("v2")])["v2"]), lopt.SoapController)


def test_the_baselines_are_the_usual_four_and_the_recipes_own_unless_chosen():
    def baselines(overrides=(), **settings):
        return find_tasks("tasks.toml", [], overrides, settings).table["evaluation"]["baselines"]

    Path("tasks.toml").write_text(TASKS + '\nbaselines = ["kfac", "adam"]')
    assert baselines() == ["sgd", "adam", "adamw", "muon", "kfac"]
    assert baselines(baselines=["muon"]) == baselines(['evaluation.baselines=["muon"]']) == ["muon"]


def test_tasks_come_from_a_bundled_recipe_or_any_run(run):
    assert find_tasks("quickstart", [], [], {}).name == "quickstart"
    assert find_tasks(str(run[0]), [], [], {}).file == run[0] / "recipe.toml"
    assert list(find_optimizers([run[0], run[0] / "optimizer.json"])) == ["toy"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing", "nothing does not exist"),
        (".", "has no optimizer.eqx"),
        ("quickstart", "--tasks quickstart"),
        ("sgd.eqx", "Name them with --tasks"),
        ("sgd.eqx --tasks quikstart", "Did you mean 'quickstart'"),
        ("sgd.eqx --tasks tasks.toml", "num_steps"),
        ("sgd.eqx --tasks tasks.toml --steps 5 --baselines moun", "Did you mean 'muon'"),
        ("sgd.eqx --tasks tasks.toml --steps 5 --rates 1,x", "--rates takes numbers"),
        ("sgd.eqx --tasks tasks.toml --steps 5 --rates 1,0", "above zero"),
        ("sgd.eqx --tasks tasks.toml --steps 5 --out .", "already exists"),
        ("own.eqx --tasks tasks.toml --steps 5", "needs a template"),
        ("own.eqx --tasks quickstart", "does not fit"),
        ("kfac.eqx --tasks tasks.toml --steps 5", "cannot train the task steep"),
        ("--tasks tasks.toml --steps 5 --baselines none", "nothing to compare"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_results(arguments, message):
    lopt.save("sgd.eqx", lopt.LearnableSGD(0.125))
    lopt.save("kfac.eqx", lopt.KFAC(0.1, 0.9, 0.1))
    lopt.save("own.eqx", {"rate": jnp.ones(())})
    result = invoke("evaluate", *arguments.split())
    assert result.exit_code == 1
    assert message in result.output
    assert not list(Path().glob("runs/*"))
