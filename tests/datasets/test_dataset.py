import os
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

from lopt.datasets import Dataset


def counting(sizes):
    rows = np.arange(sum(sizes), dtype=np.int32)
    return Dataset(jnp.asarray(rows), jnp.asarray(-rows), sizes)


@eqx.filter_jit
def draw(data, split, length=None, batch_size=4000):
    return data.sample(jr.key(0), batch_size, split, length=length)


@pytest.mark.parametrize(
    ("split", "rows"), [("train", range(10)), ("valid", range(10, 14)), ("test", range(14, 17))]
)
def test_a_batch_is_uniform_over_its_own_split(split, rows):
    data = counting((10, 4, 3))
    x, y = map(np.asarray, draw(data, split))
    values, counts = np.unique(x, return_counts=True)
    assert values.tolist() == data.split(split)[0].tolist() == list(rows)
    np.testing.assert_allclose(counts, 4000 / len(rows), rtol=0.15)
    np.testing.assert_array_equal(y, -x)


def test_runs_are_consecutive_and_stay_inside_the_split():
    x, y = map(np.asarray, draw(counting((10, 5, 3)), "valid", length=3))
    assert np.unique(x, axis=0).tolist() == [[10, 11, 12], [11, 12, 13], [12, 13, 14]]
    np.testing.assert_array_equal(y, -x)


def test_a_very_large_split_is_covered():
    x = np.asarray(draw(counting((5, 2**21, 5)), "valid")[0]) - 5
    assert 0 <= x.min() < 2**13 and 2**21 - 2**13 < x.max() < 2**21


def test_a_batch_costs_one_draw_and_one_gather_per_array():
    jaxpr = jax.make_jaxpr(lambda data, key: data.sample(key, 8))(counting((9, 3, 3)), jr.key(0))
    text = str(jaxpr)
    assert (text.count("random_bits"), text.count("gather["), text.count("slice[")) == (1, 2, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": "validation"}, "Did you mean 'valid'"),
        ({"split": "test"}, "'test' split has 0 rows"),
        ({"split": "valid", "length": 5}, "has 4 rows, and a draw needs 5"),
        ({"split": "train", "batch_size": 0}, "`batch_size`"),
    ],
)
def test_an_impossible_draw_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        draw(counting((10, 4, 0)), **arguments)


def test_sizes_must_match_the_arrays():
    with pytest.raises(ValueError, match="`sizes` must add up"):
        Dataset(jnp.zeros(5), jnp.zeros(4), (3, 1, 1))


@pytest.mark.heavy
def test_importing_starts_no_backend_and_loading_neither_compiles_nor_imports_much():
    # Setting the number of devices is an error once a backend has started.
    script = """
import sys, jax, lopt.datasets, lopt.tasks
jax.config.update("jax_num_cpu_devices", 3)
slow = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: slow.append(event))
lopt.tasks.Autoencoder(lopt.datasets.load("digits"))
for name in ("two-moons", "wine", "breast-cancer", "diabetes", "python-docs"):
    lopt.datasets.load(name)
print(jax.device_count(), slow + [name for name in ("sklearn", "pooch") if name in sys.modules])
"""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=120)
    assert output.strip() == b"3 []"
