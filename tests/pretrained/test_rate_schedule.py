"""The schedule of a run whose end is known, unknown, moved or passed."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lopt
from lopt._pretrained import rate_schedule
from tests.optimizers.support import draw

STEPS = np.arange(2000)


def levels(count, lengths=None, steps_left=None):
    """The schedule, if `lengths` and `steps_left` say by step what the optimizer is told."""
    plan, found = rate_schedule.start(np), []
    for step in range(count):
        if step in (lengths or {}):
            plan = rate_schedule.with_length(np, plan, lengths[step])
        plan = rate_schedule.ending_in(np, plan, (steps_left or {}).get(step, np.inf))
        now, plan = rate_schedule.advance(np, plan)
        found.append(now.level)
    return np.array(found)


def test_a_run_of_known_length_warms_up_and_then_falls_in_a_line():
    found = levels(400, {0: 400})
    assert np.all(np.diff(found[:19]) > 0) and found[0] == pytest.approx(2.5**0.5 / 20)
    assert_allclose(found[20:], 2.5**0.5 * (1 - STEPS[20:400] / 400), rtol=1e-5)


def test_a_generous_length_starts_as_a_run_with_no_end_does():
    endless = levels(2000)
    assert_allclose(endless[20:], np.minimum(1, np.sqrt(125 / STEPS[20:])), rtol=1e-5)
    assert_allclose(levels(2000, {0: 10**7}), endless, rtol=1e-3)


@pytest.mark.parametrize("every_step", [False, True])
@pytest.mark.parametrize("lengths", [{}, {0: 1900}])
def test_a_run_cools_down_in_a_line_from_where_it_is(lengths, every_step):
    told = {step: 1300 - step for step in range(1000, 1300 if every_step else 1001)}
    plain, found = levels(1001, lengths), levels(1300, lengths, told)
    assert_allclose(found[:1001], plain, rtol=1e-5)
    assert_allclose(found[1000:], plain[1000] * np.arange(300, 0, -1) / 300, rtol=1e-4)


def test_a_run_told_at_once_of_its_end_has_always_known():
    assert_allclose(levels(300, steps_left={0: 300}), levels(300, {0: 300}))


def test_a_larger_length_warms_up_again_to_the_longer_runs_schedule():
    extended, whole = levels(400, {0: 100, 100: 400}), levels(400, {0: 400})
    assert np.all(np.diff(extended[99:117]) > 0) and extended[100] < whole[100] / 10
    assert_allclose(extended[120:], whole[120:], rtol=1e-5)


def test_steps_past_the_end_warm_up_gently_to_a_run_with_no_end():
    found, endless = levels(1200, {0: 1000}), levels(1200)
    assert found[1004] < endless[1004] / 15
    assert_allclose(found[1110:], endless[1110:], rtol=1e-5)


def test_being_given_the_same_length_again_does_not_undo_a_cool_down():
    lengths = dict.fromkeys(range(150), 500)
    assert_allclose(levels(150, lengths, {100: 50}), levels(150, {0: 500}, {100: 50}))


EVENTS = st.dictionaries(st.integers(1, 59), st.integers(0, 3000), max_size=4)


@given(st.integers(100, 5000), EVENTS, EVENTS)
def test_no_change_of_plan_makes_the_rate_leap(length, lengths, steps_left):
    found = levels(60, {0: length} | {step: 1 + x for step, x in lengths.items()}, steps_left)
    assert np.all(found > 0) and np.diff(found).max() < 0.5 * (1000 / min(length, 60)) ** 0.5


@pytest.mark.heavy
def test_a_state_that_is_restored_under_a_larger_length_goes_on_training(tmp_path):
    x, target, start = draw([(64, 8), (8, 4), (8, 4)], 0)

    def loss(weight):
        return ((x @ (weight - 30 * target)) ** 2).mean()

    @eqx.filter_jit
    def train(optimizer, carry, count):
        def step(_, carry):
            updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, count, step, carry)

    short, long = (
        lopt.to_optax(lopt.pretrained(), num_steps=np.int32(n).item()) for n in (10, 400)
    )
    eqx.tree_serialise_leaves(tmp_path / "state", train(short, (start, short.init(start)), 10))
    restored = eqx.tree_deserialise_leaves(tmp_path / "state", (start, long.init(start)))
    weight, state = train(long, restored, 390)
    assert loss(weight) < 1e-4 * loss(restored[0]) and state.timetable.end == 400
