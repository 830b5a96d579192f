"""Both forms of what is chosen for each kind of hardware."""

import re

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import lopt
from lopt import backend
from lopt.optimizers.kfac.factors import damped_inverse, gram


def invert(key):
    return damped_inverse(gram(jr.normal(key, (3, 9, 4)), 100), jnp.ones(3), jnp.ones(3))


def draw_axes(key):
    return lopt.tasks.Quadratics(4, condition=10).sample(key).matrix


@pytest.mark.parametrize("function", [invert, draw_axes])
def test_a_cpu_never_hands_lapack_a_batch_which_could_deadlock(function, monkeypatch):
    def run():
        keys = jr.split(jr.key(0), 2)
        lowered = jax.jit(jax.vmap(function)).lower(keys)
        batch_ranks = set(re.findall(r'num_batch_dims = "(\d)"', lowered.as_text()))
        return batch_ranks, lowered.compile()(keys)

    ranks, looped = run()
    monkeypatch.setattr(backend, "on_cpu", lambda: False)
    other_ranks, batched = run()
    assert ranks == {"0"} and "0" not in other_ranks
    np.testing.assert_allclose(looped, batched, atol=1e-5)
