import json
import subprocess
import sys

import pytest

import lopt
from lopt.recipes.reading import bundled_recipes
from tests.datasets.fashion import fashion_mnist_folder
from tests.runs.processes import Run

OWN = """
import equinox as eqx, jax, jax.numpy as jnp
from jaxtyping import Array, Float
import lopt

class SGDWithDecay(lopt.AbstractOptimizer):
    log_rate: Float[Array, ""]
    log_decay: Float[Array, ""]

    def init(self, params, **extra):
        return None

    def update(self, grads, state, params, **extra):
        rate, decay = jnp.exp(self.log_rate), jnp.exp(self.log_decay)
        return jax.tree.map(lambda g, p: -rate * g - decay * p, grads, params), state

class Regression(lopt.AbstractTask):
    data: lopt.datasets.Dataset

    def init(self, key):
        return eqx.nn.Linear(10, "scalar", key=key)

    def batch(self, key, split):
        return self.data.sample(key, 64, split)

    def loss(self, model, batch, key):
        x, y = batch
        return jnp.mean((jax.vmap(model)(x) - y) ** 2)
"""


def test_the_bundled_recipes_are_listed_and_shown(command):
    listed = [line.split()[0] for line in command("recipe", "list").splitlines()]
    assert listed == list(bundled_recipes()) and "quickstart" in listed
    assert command("recipe", "show", "quickstart") == bundled_recipes()["quickstart"].read_text()
    assert "Did you mean 'quickstart'?" in command("recipe", "show", "quikstart", status=1)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["fashion-mnist", "influence-balancing"])
def test_a_bundled_recipe_checks(command, name):
    if name == "fashion-mnist":
        fashion_mnist_folder()
    assert "is valid" in command("recipe", "check", name)


@pytest.mark.slow
def test_a_task_and_an_optimizer_of_the_users_train_from_a_recipe(write, tmp_path):
    recipe = write(name="mes recettes/à moi.toml")
    recipe.with_name("own.py").write_text(OWN)
    data = '{type = "datasets.load", name = "diabetes"}'
    recipe.write_text(
        recipe.read_text()
        .replace(
            '"LearnableSGD"\nrate = 0.1', '"own.py:SGDWithDecay"\nlog_rate = -6\nlog_decay = -6'
        )
        .replace('"Quadratics", dim = 2', f'"own.py:Regression", data = {data}')
        .replace("learning_rate = 0.01", "learning_rate = 0.1")
        .replace("steps = 3", "steps = 80\nevaluation.num_seeds = 2")
    )
    output = Run(recipe, "--out", tmp_path / "run").wait()
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in lines]
    assert sum(losses[-20:]) < 0.8 * sum(losses[:20])
    assert "SGDWithDecay" in output and "Adam" in output
    with pytest.raises(ValueError, match="needs a template"):
        lopt.load(tmp_path / "run/optimizer.eqx")


def modules_after(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return done.stderr.split()


@pytest.mark.parametrize("arguments", [["--help"], ["recipe", "list"], ["recipe", "run", "--help"]])
def test_help_and_list_do_not_import_jax(arguments, monkeypatch):
    monkeypatch.delenv("LOPT_TYPECHECK", raising=False)  # Its hook imports JAX.
    assert "jax" not in modules_after(f"from lopt.cli import app; app({arguments})")


@pytest.mark.heavy
def test_importing_everything_starts_no_backend_and_no_heavy_library():
    # JAX refuses to change the number of devices once a backend has started.
    modules = modules_after(
        "import jax; before = dict(jax.config.values); from lopt import *; "
        "assert before.items() <= jax.config.values.items(); use_cpu_cores(3)"
    )
    assert "lopt.training.trainer" in modules and not {"matplotlib", "sklearn"} & set(modules)


def test_the_version_is_printed(command):
    assert command("--version") == f"{lopt.__version__}\n"
