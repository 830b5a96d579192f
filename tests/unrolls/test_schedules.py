import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lopt


def draw(schedule, count=20_000, outer_step=0):
    keys = jr.split(jr.key(0), count)
    return np.asarray(jax.vmap(lambda key: schedule.sample(jnp.int32(outer_step), key))(keys))


def test_log_uniform_lengths_have_their_exact_chances():
    lengths = np.arange(2, 7)
    shares = np.bincount(draw(lopt.LogUniformSchedule(2, 6)))[2:] / 20_000
    np.testing.assert_allclose(shares, np.log((lengths + 1) / lengths) / np.log(7 / 2), atol=0.012)


@pytest.mark.heavy
@settings(max_examples=25)
@given(st.integers(1, 10**6), st.integers(0, 10**6), st.integers(0, 10**6))
def test_lengths_stay_within_their_bounds(low, extra, outer_step):
    high = low + extra
    rising, falling = (lopt.CurriculumSchedule(*ends, 1000) for ends in [(low, high), (high, low)])
    for schedule in [lopt.LogUniformSchedule(low, high), rising, falling]:
        lengths = draw(schedule, outer_step=outer_step)
        assert low <= lengths.min() and lengths.max() <= schedule.max_length == high


def test_a_curriculum_moves_linearly_and_then_stays():
    schedule = lopt.CurriculumSchedule(10, 30, outer_steps=100)
    assert [draw(schedule, outer_step=step)[0] for step in [0, 25, 100, 999]] == [10, 15, 30, 30]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: lopt.ConstantSchedule(0), "length"),
        (lambda: lopt.ConstantSchedule(2**31), "length"),
        (lambda: lopt.LogUniformSchedule(0, 5), "min_length"),
        (lambda: lopt.LogUniformSchedule(6, 5), "max_length"),
        (lambda: lopt.CurriculumSchedule(1, 5, 0), "outer_steps"),
    ],
)
def test_senseless_lengths_are_refused_by_name(make, name):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        make()
