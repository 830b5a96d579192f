"""The Kronecker block's inverse, against NumPy's."""

import jax
import numpy as np
import pytest

from lopt.kfac import Kronecker
from tests.kfac.curvature.helpers import assert_close


@jax.jit
def precondition(block, a, g, gradient, damping):
    inverse = block.invert(block.input_statistics(a), block.pass_statistics(g), damping)
    return block.precondition(inverse, gradient)


def draw(outs, ins, stack=1, rows=7):
    rng = np.random.default_rng([outs, ins])
    shapes = (stack, rows, ins), (stack, rows, outs), (stack, outs, ins)
    return [rng.normal(size=shape) for shape in shapes]


@pytest.mark.parametrize(("outs", "ins", "limit"), [(3, 4, 4), (3, 4, 3), (4, 3, 3), (2, 733, 999)])
def test_the_damping_is_split_between_the_factors(x64, outs, ins, limit):
    a, g, gradient = draw(outs, ins, stack=2)
    found = precondition(Kronecker(limit), a, g, gradient, np.float64(0.3))
    for s in range(2):
        factors = a[s].T @ a[s] / 7, g[s].T @ g[s]
        right, left = (np.diag(np.diag(x)) if len(x) > limit else x for x in factors)
        pi = np.sqrt((np.trace(right) / ins) / (np.trace(left) / outs))
        left, right = left + 0.3**0.5 / pi * np.eye(outs), right + 0.3**0.5 * pi * np.eye(ins)
        assert_close(found[s], np.linalg.inv(left) @ gradient[s] @ np.linalg.inv(right))


@pytest.mark.parametrize(("outs", "ins"), [(1, 4), (4, 1), (1, 1)])
def test_with_a_factor_of_one_number_the_inverse_is_exact(x64, outs, ins):
    a, g, gradient = draw(outs, ins)
    damped = np.kron(g[0].T @ g[0], a[0].T @ a[0] / 7) + 0.3 * np.eye(outs * ins)
    found = precondition(Kronecker(), a, g, gradient, np.float64(0.3))
    assert_close(found, np.linalg.solve(damped, gradient.ravel()))


@pytest.mark.parametrize(("a_scale", "g_scale"), [(0, 1), (1, 0), (0, 0)])
def test_with_a_zero_factor_only_the_damping_is_left(x64, a_scale, g_scale):
    a, g, gradient = draw(3, 4, stack=2)
    found = precondition(Kronecker(4), a_scale * a, g_scale * g, gradient, np.float64(0.3))
    assert_close(found, gradient / 0.3)


def test_rank_one_factors_with_almost_no_damping_still_give_a_descent_direction():
    a, g, _ = (x.astype(np.float32) for x in draw(20, 50, stack=8, rows=1))
    gradient = g.swapaxes(1, 2) @ a
    found = np.asarray(precondition(Kronecker(), a, g, gradient, np.float32(1e-12)))
    assert np.isfinite(found).all()
    assert (np.sum(found * gradient, (1, 2)) > 0).all()
