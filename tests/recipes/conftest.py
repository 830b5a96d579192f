import pytest

RECIPE = """\
steps = 3

[meta]
type = "LearnableSGD"
rate = 0.1

[trainer]
outer_optimizer = { type = "optax.adam", learning_rate = 0.01 }

[trainer.estimators.bowl]
type = "PES"
num_tasks = 4
window = 2

[trainer.estimators.bowl.unroll]
type = "InnerTraining"
tasks = { type = "Quadratics", dim = 2 }
schedule = { type = "ConstantSchedule", length = 5 }
"""


@pytest.fixture(autouse=True)
def as_users_run_them(standard_promotion):
    """Recipes use optax's optimizers, which rely on JAX's default promotion."""


@pytest.fixture
def write(tmp_path):
    """Writes the recipe above, with one piece of it replaced."""

    def write(old="", new="", name="mine.toml"):
        assert old in RECIPE
        (file := tmp_path / name).parent.mkdir(exist_ok=True)
        file.write_text(RECIPE.replace(old, new, 1), encoding="utf-8")
        return file

    return write
