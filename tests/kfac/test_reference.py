"""Whole runs, against the weights that kfac-jax reaches."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import lopt
from tests.kfac.curvature.helpers import assert_close, step, train

REFERENCE = json.loads((Path(__file__).parents[1] / "reference" / "kfac.json").read_text())

pytestmark = pytest.mark.usefixtures("x64")


def as_arrays(tables):
    return [{name: jnp.asarray(value) for name, value in table.items()} for table in tables]


def predict(layers, batch, key):
    def apply(x):
        hidden = jnp.tanh(layers[0]["weight"] @ x + layers[0]["bias"])
        return layers[1]["weight"] @ hidden + layers[1]["bias"]

    return lopt.Categorical(jax.vmap(apply)(batch["x"]), batch["y"])


@pytest.mark.heavy
@pytest.mark.parametrize("case", REFERENCE["cases"], ids=["fixed", "adaptive"])
def test_scan_and_a_python_loop_both_reach_the_reference(case):
    optimizer = lopt.KFAC(**case["settings"])
    params, batches = as_arrays(REFERENCE["layers"]), as_arrays(REFERENCE["batches"])
    scanned, *_ = train(optimizer, params, predict, jax.tree.map(lambda *x: jnp.stack(x), *batches))
    assert_close(scanned, as_arrays(case["layers_after"]), 1e-8)

    state = optimizer.init(params, predict=predict, batch=batches[0])
    for batch in batches:
        params, state = step(optimizer, params, state, predict, batch)
    assert_close(params, scanned)
    assert state.stats.step == len(batches) - optimizer.burn_in
