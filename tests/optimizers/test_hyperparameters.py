"""The learnable forms of SGD, momentum and Adam, against optax's."""

import jax
import numpy as np
import optax
import pytest

import lopt
from tests.optimizers.support import array, assert_close, draw, replay

SHAPES = [(), (3, 4)]

PAIRS = {
    "sgd": lambda: (lopt.LearnableSGD(0.3), optax.sgd(0.3)),
    "weight decay": lambda: (
        lopt.LearnableSGD(0.3, weight_decay=0.06),
        optax.chain(optax.sgd(0.3), optax.add_decayed_weights(-0.06)),
    ),
    "momentum": lambda: (lopt.LearnableMomentum(0.3, 0.7), optax.sgd(0.3, momentum=0.7)),
    "default adam": lambda: (lopt.LearnableAdam(), optax.adam(1e-3)),
    "adam": lambda: (lopt.LearnableAdam(0.3, 0.6, 0.8, 0.1), optax.adam(0.3, 0.6, 0.8, 0.1)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_the_initial_hyperparameters_give_optaxs_updates(name):
    ours, theirs = PAIRS[name]()
    run = draw(SHAPES, 0), draw(SHAPES, 1, 30)
    assert_close(replay(ours, *run), replay(lopt.FromOptax(theirs), *run), 3e-5)


def test_adams_epsilon_is_optaxs_for_tiny_gradients():
    run = draw(SHAPES, 0), draw(SHAPES, 1, 30, scale=1e-8)
    expected = replay(lopt.FromOptax(optax.adam(1e-3)), *run)
    assert_close(replay(lopt.LearnableAdam(), *run), expected, 3e-5)


def test_values_are_stored_as_logarithms_and_logits_and_read_back():
    adam = lopt.LearnableAdam(0.5, b1=0.75, b2=0.2, eps=1e-6)
    np.testing.assert_allclose(jax.tree.leaves(adam), np.log([0.5, 3, 0.25, 1e-6]), rtol=1e-6)
    np.testing.assert_allclose(
        [adam.rate, adam.b1, adam.b2, adam.eps], [0.5, 0.75, 0.2, 1e-6], 1e-5
    )
    assert lopt.LearnableSGD().weight_decay is None


def test_hyperparameters_may_be_arrays_so_that_a_sweep_compiles_once():
    swept = jax.jit(jax.vmap(lopt.LearnableMomentum))(array([0.1, 0.2]), array([0.5, 0.9]))
    np.testing.assert_allclose([swept.rate, swept.momentum], [[0.1, 0.2], [0.5, 0.9]], rtol=1e-6)
    np.testing.assert_allclose(lopt.LearnableSGD(array(0.25)).rate, 0.25, rtol=1e-6)
