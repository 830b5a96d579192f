"""Recipes as people write them, and as they get them wrong."""

import jax
import jax.random as jr
import numpy as np
import optax
import pytest
from jaxtyping import Array, Int

import lopt
from lopt.recipes.conversion import ArgumentConverter, WrongTypeError
from lopt.recipes.reading import read_recipe
from lopt.recipes.sections import build_plan
from tests.recipes.conftest import RECIPE


def built(file, *overrides):
    return build_plan(read_recipe(file, overrides))


def test_tables_become_the_modules_that_python_would_build(write):
    plan = built(write())
    unroll = lopt.InnerTraining(lopt.tasks.Quadratics(dim=2), lopt.ConstantSchedule(5))
    assert plan.trainer.estimators == (lopt.PES(unroll, num_tasks=4, window=2),)
    assert plan.trainer.names == ("bowl",) and plan.meta == lopt.LearnableSGD(0.1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_marks_and_line_ends_change_nothing(write, encoding, newline):
    clean, other = write(), write(name="un dossier/ma recette à moi.toml")
    other.write_text(RECIPE, encoding=encoding, newline=newline)
    assert read_recipe(other).table == read_recipe(clean).table


def test_whole_numbers_and_floats_stand_for_each_other(write):
    (estimator,) = built(write("window = 2", "window = 1e3\nsigma = 1")).trainer.estimators
    assert (repr(estimator.window), str(estimator.sigma)) == ("1000", "1.0")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("window", "windw", ["trainer.estimators.bowl.windw", "Did you mean 'window'?"]),
        ('"PES"', '"PSE"', ["trainer.estimators.bowl.type", "Did you mean 'PES'?"]),
        ("optax.adam", "adam", ["outer_optimizer.type", "Did you mean 'optax.adam'?"]),
        ("steps", "step", ["step:", "Did you mean 'steps'?"]),
        ("steps = 3", "", ["needs `steps`"]),
        ("steps = 3", "steps = 0", ["steps: It must be from 1"]),
        ("steps = 3", "steps = = 3", ["not valid TOML", "line 1"]),
        ("window = 2", "", ["trainer.estimators.bowl:", "PES needs `window`"]),
        ("window = 2", "window = 0", ["bowl.window", "at least 1"]),
        ("window = 2", "window = 2.5", ["bowl.window", "a whole number, got 2.5"]),
        ("window = 2", 'window = "2"', ["bowl.window", "a whole number, got '2'"]),
        ("window = 2", "window = true", ["bowl.window", "a whole number, got true"]),
        ('type = "LearnableSGD"', "", ["meta:", "needs a `type`"]),
        ("LearnableSGD", "mine.py:Mine", ["meta.type", "mine.py does not exist"]),
        ("LearnableSGD", "no_such_module:Mine", ["meta.type", "no module 'no_such_module'"]),
        ('"LearnableSGD"\nrate = 0.1', '"MLPOptimizer"\nwidth = 1e6', ["meta", "4,000 GB"]),
        ('"LearnableSGD"\nrate = 0.1', '"MLPOptimizer"\ndepth = 1e9', ["meta.depth", "at most"]),
        ('type = "Quadratics", dim = 2', 'ref = "task"', ["tasks.ref", "[define] has no 'task'"]),
        ('"Quadratics", dim = 2', '"EndlessSchedule"', ["unroll.tasks", "AbstractTaskFamily"]),
        (
            '"Quadratics", dim = 2',
            '"ImageMLP", data = { type = "datasets.from_file", path = "gone.csv" }',
            ["unroll.tasks.data", "gone.csv"],
        ),
        ("[trainer]", '[trainer]\ntrainable = ["lograte"]', ["trainable", "Did you mean"]),
        ("steps = 3", 'steps = 3\ndefine.a.ref = "a"', ["a -> a goes in a circle"]),
    ],
)
def test_a_wrong_recipe_gets_one_message_that_names_the_file_and_key(
    write, command, tmp_path, old, new, words
):
    output = command("recipe", "run", write(old, new), status=1)
    output = output.removeprefix("Running Python code from the module no_such_module\n")
    assert output.startswith("Error: ") and output.count("\n") == 1
    assert all(word in output for word in ["mine.toml", *words]), output
    assert not (tmp_path / "runs").exists()


def test_overrides_reach_into_tables_and_lists(write):
    chain = '[{type = "optax.clip", max_delta = 9}, {type = "optax.sgd", learning_rate = 1}]'
    plan = built(
        write(),
        "trainer.estimators.*.window=7",
        "trainer.estimators.bowl.type=NRES",
        f"trainer.outer_optimizer={chain}",
        "trainer.outer_optimizer.0.max_delta=0.25",
    )
    (estimator,), outer = plan.trainer.estimators, plan.trainer.learner.outer_optimizer
    assert type(estimator) is lopt.NRES and estimator.window == 7
    grads = jax.numpy.array([3.0, -0.125])
    np.testing.assert_array_equal(outer.update(grads, outer.init(grads))[0], [-0.25, 0.125])


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("steps", "KEY=VALUE"),
        ("steps.more=1", "steps is 3, which has no keys"),
        ("meta.rate=[1,", "not valid TOML"),
        ("meta.rat=1", "meta.rat (as overridden)"),
    ],
)
def test_a_wrong_override_is_named(write, command, override, words):
    assert words in command("recipe", "check", write(), "--set", override, status=1)


def test_references_to_a_definition_share_one_object(write):
    digits = '{type = "datasets.load", name = "digits"}'
    tasks = '{type = "ImageMLP", data = {ref = "data"}}'
    plan = built(
        write(),
        f"define.data={digits}",
        f"trainer.estimators.bowl.unroll.tasks={tasks}",
        f"evaluation.tasks={{a = {tasks}, b = {tasks}}}",
    )
    assert plan.evaluation.tasks["a"].data is plan.evaluation.tasks["b"].data


def test_a_whole_number_too_large_for_an_array_is_refused_and_not_wrapped_round():
    def fit(value):
        return ArgumentConverter(print, print).convert(value, Int[Array, " n"], ("counts",))

    np.testing.assert_array_equal(fit([-(2**31), 5]), [-(2**31), 5])
    with pytest.raises(WrongTypeError):
        fit([2**32 + 5])


def test_the_seed_draws_the_weights(write):
    plan = built(write('"LearnableSGD"\nrate = 0.1', '"MLPOptimizer"\nwidth = 2'), "seed=5")
    expected = lopt.MLPOptimizer(width=2, key=jr.key(5))
    assert optax.tree.allclose(plan.meta.mlp.layers, expected.mlp.layers)


def test_trainable_names_parts_of_meta(write):
    plan = built(write(), "meta.weight_decay=0.1", 'trainer.trainable=["log_rate"]')
    assert jax.tree.leaves(plan.trainer.learner.trainable) == [True, False]
