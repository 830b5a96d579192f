import pytest
from typer.testing import CliRunner

from lopt.cli import app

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


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs `lopt ARGUMENTS` in this process, whose JAX is set up already."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return command
