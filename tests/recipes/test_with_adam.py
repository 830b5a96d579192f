"""Commands and runs from when the bundled recipes named their outer optimizer."""

import tomllib

import pytest

from lopt.recipes.reading import bundled_recipes, read_recipe

ADAM = [
    {"type": "optax.clip_by_global_norm", "max_norm": 1.0},
    {"type": "optax.adam", "learning_rate": 0.5},
]


def test_setting_a_part_of_the_outer_optimizer_brings_back_the_rest_and_the_length():
    rate = "trainer.outer_optimizer[1].learning_rate=0.5"
    assert "outer_optimizer" not in read_recipe("quickstart").table["trainer"]
    table = read_recipe("quickstart", [rate]).table
    assert (table["steps"], table["trainer"]["outer_optimizer"]) == (2000, ADAM)
    assert read_recipe("quickstart", steps=7).with_overrides([rate]).table["steps"] == 7


def test_a_copy_of_a_bundled_recipe_is_only_what_it_says(tmp_path):
    (file := tmp_path / "quickstart.toml").write_text(bundled_recipes()["quickstart"].read_text())
    table = read_recipe(file, ["trainer.outer_optimizer.type=optax.sgd"]).table
    assert table["trainer"]["outer_optimizer"] == {"type": "optax.sgd"} and table["steps"] != 2000


@pytest.mark.slow
@pytest.mark.parametrize("names_adam", [True, False])
def test_a_run_resumes_by_its_recipes_name_with_the_optimizer_that_it_had(
    command, tmp_path, names_adam
):
    run = "recipe", "run", "learnable-sgd", "--out", "run", "--set", "evaluation=false"
    same_adam = ["--set", "trainer.outer_optimizer.1.learning_rate=0.05"]
    command(*run, "--steps", 1, *same_adam * names_adam)
    assert "Resuming from step 1" in command(*run, "--steps", 2, "--resume")
    trainer = tomllib.loads((tmp_path / "run/recipe.toml").read_text())["trainer"]
    assert ("outer_optimizer" in trainer) == names_adam
