"""The docstrings' examples run. They are fragments, so each is given what a reader would have."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from flax import linen

import lopt
from tests.test_interface import find_exports

EXAMPLES = {
    name: "\n".join(examples)
    for name, value in find_exports().items()
    if (examples := re.findall(r"```python\n(.*?)```", inspect.getdoc(value), re.S))
}
# It must come before the first array, so the manual's pages run it, each in a new process.
del EXAMPLES["lopt.use_cpu_cores"]


class MyLinenModel(linen.Module):
    @linen.compact
    def __call__(self, images, train):
        return linen.Dense(10)(images.reshape(len(images), -1))


def predict(model, batch, key):
    return lopt.Normal(jax.vmap(model)(batch[0]), batch[1])


@pytest.fixture(scope="module")
def variables():
    """Every name here, and every one that this file imports, is the examples' to use."""
    key, x, y = jr.key(0), np.linspace(0, 1, 60).reshape(20, 3), np.ones((20, 1))
    model = untrained_model = eqx.nn.Linear(3, 1, key=key)
    batch = jnp.asarray(x), jnp.asarray(y)
    batches = [batch]
    grads = slope = eqx.filter_grad(lambda model: predict(model, batch, key).loss())(model)
    kfac, prior_precision = lopt.KFAC(0.03, 0.9, 0.03), 1.0
    curvature = lopt.kfac.estimate(model, predict=predict, batches=batches)

    task, schedule = lopt.tasks.Quadratics(3), lopt.ConstantSchedule(20)
    tasks, unroll = {"bowls": task}, lopt.InnerTraining(task, schedule)
    meta = optimizer = lopt.LearnableSGD(0.01)
    estimator = lopt.NRES(unroll, num_tasks=4, window=10)
    trainer, problems = lopt.Trainer(estimator), estimator.init(meta, key)
    result = SimpleNamespace(meta=meta)
    return globals() | locals() | {"optax": optax, "pandas": pytest.importorskip("pandas")}


def write_the_files_that_it_reads(example, variables):
    rows = [f"{i},{i / 7},{'ab'[i % 2]}" for i in range(20)]
    Path("flowers.csv").write_text("\n".join(["id,length,species", *rows]), "utf-8")
    Path("book.txt").write_text(100 * "Once upon a time. ", "utf-8")
    np.arange(5000, dtype=np.uint16).tofile("train.bin")
    np.save("images.npy", np.zeros((20, 8, 8), np.float32))
    np.save("labels.npy", np.arange(20) % 2)
    lopt.save("optimizer.eqx", variables["meta"])
    lopt.save("model.eqx", variables["model"])
    if '"runs/a"' in example:
        for folder in "runs/a", "runs/b":
            lopt.run(variables["trainer"], variables["meta"], steps=2, folder=folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(EXAMPLES))
def test_the_example_runs(name, standard_promotion, variables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_the_files_that_it_reads(EXAMPLES[name], variables)
    exec(EXAMPLES[name], dict(variables))


def test_the_examples_are_found():
    assert len(EXAMPLES) > 50 and "lopt.KFAC(" in EXAMPLES["lopt.KFAC"]
