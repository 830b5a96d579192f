"""What the tests of optimizers share.

Arrays are made by NumPy and `device_put`, since JAX would compile a program for each shape.
"""

import functools
import inspect

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
import pytest

import lopt

LEARNED = [
    lopt.LearnableSGD,
    lopt.LearnableMomentum,
    lopt.LearnableAdam,
    lopt.RateController,
    lopt.AdamController,
    lopt.MLPOptimizer,
    lopt.AdafactorMLPOptimizer,
    lopt.HierarchicalOptimizer,
    lopt.CoordinateRNN,
    lopt.MuonController,
    lopt.SoapController,
    lopt.AutoSoap,
]
every_optimizer = pytest.mark.parametrize("cls", LEARNED)


def build(cls, **arguments):
    """An optimizer, given a key if it takes one."""
    key = {"key": jr.key(0)} if "key" in inspect.signature(cls).parameters else {}
    return cls(**arguments, **key)


@functools.cache
def default(cls):
    """An optimizer at its defaults, but with every meta-parameter it can have."""
    return cls(weight_decay=1e-3) if cls is lopt.LearnableSGD else build(cls)


def array(values, dtype=np.float32):
    """It copies, since JAX may share NumPy's memory and read it after the caller has changed it."""
    return jax.device_put(np.array(values, dtype))


def draw(shapes, seed, *leading, scale=1.0, dtype=np.float32):
    """A list of normal arrays."""
    generator = np.random.default_rng(seed)
    return [array(scale * generator.normal(size=(*leading, *shape)), dtype) for shape in shapes]


def perturb_weights(module, scale=0.05, seed=0):
    """Moves every meta-parameter, so that none hides behind a zero."""
    weights, rest = eqx.partition(module, eqx.is_inexact_array)
    generator = np.random.default_rng(seed)

    def move(weight):
        return array(np.asarray(weight) + scale * generator.normal(size=weight.shape), weight.dtype)

    return eqx.combine(jax.tree.map(move, weights), rest)


@eqx.filter_jit
def replay(optimizer, params, grads, losses=None, num_steps=None):
    """The updates that answer a recorded run, whose steps are on the first axis."""

    def step(carry, recorded):
        params, state = carry
        updates, state = optimizer.update(recorded[0], state, params, loss=recorded[1])
        return (eqx.apply_updates(params, updates), state), updates

    state = optimizer.init(params, num_steps=num_steps)
    return jax.lax.scan(step, (params, state), (grads, losses))[1]


def assert_close(actual, expected, tolerance=1e-5):
    """Each leaf agrees to `tolerance` times its largest entry."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        assert ours.shape == theirs.shape
        bound = tolerance * np.max(np.abs(theirs), initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound, equal_nan=False)


def all_finite(tree):
    return all(np.isfinite(np.asarray(x, np.float64)).all() for x in jax.tree.leaves(tree))


def signature(tree):
    """What must stay the same from step to step, or a compiled loop would refuse it."""
    return jax.tree.map(lambda x: f"{x.dtype}{x.shape}", tree)
