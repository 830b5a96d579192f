"""A command runs only the code that it needs, and names all of it before it runs any."""

import sys
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import pytest

import lopt
from lopt._internal.checks import UserError
from lopt.evaluation.comparison import Evaluation
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_evaluation, build_plan
from tests.evaluation.toys import Descent

FILES = {
    "meta": "from tests.evaluation.toys import Descent\nmake = lambda: Descent(0.1)",
    "task": "make = lambda: lopt.tasks.Quadratics(2)",
    "held_out": "make = lambda: lopt.tasks.Quadratics(3)",
    "schedule": "make = lambda: lopt.ConstantSchedule(3)",
    "outer": "import optax\nmake = lambda: optax.sgd(0.1)",
    "meta_loss": "make = lambda losses, *more: losses.mean()",
    "spare": "make = lambda: 1",
}
RECIPE = """
description = "spare.py:make"
steps = 2
meta.type = "meta.py:make"
trainer.outer_optimizer.type = "outer.py:make"

[[trainer.estimators]]
type = "FullES"
num_tasks = 4
unroll.ref = "u"
meta_loss = "meta_loss.py:make"

[define]
u = { type = "InnerTraining", tasks.type = "task.py:make", schedule.type = "schedule.py:make" }
"""
HELD_OUT = "evaluation.tasks=[{type='run/held_out.py:make'}]"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A folder like a run's, whose Python files say when they are run."""
    monkeypatch.setattr("sys.path", sys.path.copy())
    (folder := tmp_path / "run").mkdir()
    for name, code in FILES.items():
        (folder / f"{name}.py").write_text(f"import lopt\nprint('Ran', __file__)\n{code}")
    (folder / "recipe.toml").write_text(RECIPE)
    (folder / "metrics.jsonl").write_text('{"step": 1, "loss": 1.0}\n')
    lopt.save(folder / "optimizer.eqx", lopt.LearnableSGD())
    lopt.save(folder / "own.eqx", Descent(jnp.array(0.1)))
    return folder


def named_then_run(output):
    lines = [x for x in output.splitlines() if x.startswith(("Running Python code from ", "Ran "))]
    named, ran = lines[: len(lines) // 2], lines[len(lines) // 2 :]
    assert sorted(x.replace("Running Python code from", "Ran") for x in named) == sorted(ran)
    assert all(line.startswith("Running") for line in named)
    return {Path(line).stem for line in ran}


@pytest.mark.parametrize(
    ("arguments", "needed"),
    [
        (["run/optimizer.eqx"], {"task", "schedule", "meta_loss"}),
        (["run", "--set", HELD_OUT], {"held_out", "task", "schedule", "meta_loss"}),
        (["run", "--set", HELD_OUT, "--steps", 2], {"held_out"}),
        (["run", "--tasks", "rosenbrock"], set()),
        (["run/own.eqx", "--tasks", "rosenbrock"], {"meta"}),
    ],
)
def test_evaluate_names_and_runs_only_the_code_that_it_needs(
    command, run, monkeypatch, arguments, needed
):
    monkeypatch.setattr(Evaluation, "compare", mock.Mock(side_effect=UserError("All is built.")))
    output = command("evaluate", *arguments, status=1)
    assert "All is built." in output and named_then_run(output) == needed


def test_check_and_run_name_the_whole_recipes_code(command, run):
    output = command("recipe", "run", run / "recipe.toml", "--out", run, status=1)
    assert named_then_run(output) == set(FILES) - {"held_out", "spare"}
    assert command("recipe", "check", "influence-balancing").startswith("Running Python code from")


def test_reporting_showing_and_loading_run_nothing(command, run, capsys):
    output = command("report", run) + command("recipe", "show", run / "recipe.toml")
    lopt.load(run / "optimizer.eqx")
    with pytest.raises(ValueError, match="template"):
        lopt.load(run / "own.eqx")
    assert "Ran " not in output + capsys.readouterr().out


def test_a_name_that_would_not_be_listed_is_not_run(command, run):
    output = command("evaluate", "run", "--set", "define.u.tasks.type=run/spare.py:", status=1)
    assert "is neither 'file.py:Name'" in output and "Ran " not in output


FACTORY = """
import lopt
def unroll(): return lopt.InnerTraining(lopt.tasks.Quadratics(7), lopt.ConstantSchedule(9))
def estimator(unroll): return lopt.PES(globals()["unroll"](), num_tasks=2, window=1)
def estimators(): return {"a": estimator(None)}
"""
BOWL = "trainer.estimators.bowl"


@pytest.mark.parametrize(
    ("override", "names", "num_steps"),
    [
        ("seed=1", ["bowl"], 5),
        (f"{BOWL}.unroll={{type='factory.py:unroll'}}", ["bowl"], 9),
        (f"{BOWL}={{type='factory.py:estimator', unroll=0}}", ["bowl"], 9),
        ("trainer.estimators={type='factory.py:estimators'}", ["a"], 9),
    ],
)
def test_evaluate_finds_the_tasks_that_the_run_does(write, monkeypatch, override, names, num_steps):
    monkeypatch.chdir((file := write()).parent)
    file.with_name("factory.py").write_text(FACTORY)
    recipe = read_recipe(file, [override])
    alone, whole = build_evaluation(recipe), build_plan(recipe).evaluation
    assert (list(alone.tasks), alone.protocol.num_steps) == (names, num_steps)
    assert (alone.tasks, alone.protocol.num_steps) == (whole.tasks, whole.protocol.num_steps)


def test_each_recipe_has_its_own_helpers_as_they_are_now(tmp_path, write):
    def rate(folder, value):
        file = write('type = "LearnableSGD"\nrate = 0.1', 'type = "my-meta.py:make"', f"{folder}/r")
        (file.parent / "parts").mkdir(exist_ok=True)
        (file.parent / "parts" / "rates.py").write_text("from common import RATE")
        (file.parent / "common.py").write_text(f"RATE = {value}")
        (file.parent / "optax.py").write_text("raise ImportError('It must not hide a library.')")
        (file.parent / "my-meta.py").write_text(
            "import lopt, optax\ndef make():\n    import parts.rates\n"
            "    return lopt.LearnableSGD(parts.rates.RATE)"
        )
        return float(build_plan(read_recipe(file)).meta.rate)

    assert [rate("a", 1.0), rate("b", 2.0), rate("a", 3.0)] == pytest.approx([1, 2, 3])


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_an_error_gives_the_line_of_ones_own_code_wherever_a_library_is_installed(
    tmp_path, write, monkeypatch, folder
):
    (installed := tmp_path / "elsewhere" / folder).mkdir(parents=True)
    library = folder.replace("-", "_")
    (installed / f"{library}.py").write_text(
        "import statistics\nfail = lambda: statistics.mean([])"
    )
    monkeypatch.syspath_prepend(installed)
    file = write('type = "LearnableSGD"\nrate = 0.1', 'type = "own.py:make"')
    (file.parent / "own.py").write_text(f"import {library}\n\nmake = lambda: {library}.fail()")
    with pytest.raises(ValueError, match=r"own\.py, line 3\)"):
        lopt.check_recipe(file)


@pytest.mark.parametrize("part", ["a.", '"a b" . '])
def test_a_key_of_very_many_parts_is_refused_unparsed(write, part):
    with pytest.raises(ValueError, match=r"mine\.toml is nested too deeply"):
        lopt.check_recipe(write("[meta]", f"[define.{part * 100_000}b]\n[meta]"))
