"""Where episodes begin and end, which noise they get, and what they share."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import lopt
from tests.estimators.support import ALL, EVOLVING, WINDOWED, joined, make, over, run


class Revealing(lopt.AbstractUnroll):
    """Its loss is a chosen mix of the things that the tests want to see."""

    schedule: lopt.AbstractTruncationSchedule
    mix: dict

    def sample(self, key):
        return jr.normal(key)

    def init(self, meta, problem, length, key):
        length = -1.0 if length is None else length.astype(float)
        return {"age": 0.0, "first_meta": meta, "length": length, "start": jr.normal(key)}

    def step(self, meta, problem, state, key):
        seen = state | {"meta": meta, "problem": problem, "batch": jr.normal(key)}
        seen["aged_meta"] = meta * (1 + state["age"])
        loss = sum(self.mix[name] * value for name, value in seen.items())
        return state | {"age": state["age"] + 1}, loss


def revealing(what, schedule):
    names = ["age", "first_meta", "length", "start", "meta", "problem", "batch", "aged_meta"]
    return Revealing(schedule, {name: jnp.float32(name == what) for name in names})


@functools.cache
def reveal(kind, what):
    """Six calls, with episodes so short that several end within most windows."""
    unroll = revealing(what, lopt.LogUniformSchedule(1, 8))
    return run(make(kind, unroll, num_tasks=64, trace=True), jnp.float32(0), 6)


def seen(kind, what):
    return joined(reveal(kind, what), "losses")


def steps_and_ends(kind):
    return joined(reveal(kind, "age"), "steps"), joined(reveal(kind, "age"), "ends")


@pytest.mark.heavy
@over(WINDOWED)
def test_the_cases_at_the_edges_of_windows_all_occur(kind):
    ends = steps_and_ends(kind)[1].reshape(64, 6, 5)
    assert ends[..., 0].any() and ends[..., -1].any()
    assert {0, 1, 2, 3} <= set(ends.sum(-1).flat)


@over(ALL)
def test_step_numbers_are_those_that_the_state_has_reached(kind):
    steps, ends = steps_and_ends(kind)
    taken = steps >= 0
    assert taken.all() == (kind in WINDOWED), "a restart uses up no step"
    np.testing.assert_array_equal(seen(kind, "age")[..., 0][taken], steps[taken])
    np.testing.assert_array_equal(
        steps[:, 1:][taken[:, 1:]], np.where(ends, 0, steps + 1)[:, :-1][taken[:, 1:]]
    )
    assert sum(e.metrics["episodes_ended"] for e in reveal(kind, "age")) == ends.sum()


@over(ALL)
def test_episodes_last_their_drawn_length_but_for_a_staggered_first(kind):
    (steps, ends), lengths = steps_and_ends(kind), seen(kind, "length")[..., 0]
    staggered = ends & (np.cumsum(ends, 1) == 1) & (kind in WINDOWED)
    np.testing.assert_array_equal((steps + 1)[ends & ~staggered], lengths[ends & ~staggered])
    assert np.all((steps + 1)[staggered] <= lengths[staggered])
    assert np.any((steps + 1)[staggered] < lengths[staggered]) == (kind in WINDOWED)


@pytest.mark.heavy
def test_the_first_cut_is_uniform_and_init_is_told_the_whole_length():
    unroll = revealing("length", lopt.ConstantSchedule(4))
    (estimate,) = run(make(lopt.PES, unroll, num_tasks=2000, trace=True), jnp.float32(0), 1)
    assert np.all(estimate.trace.losses == 4)
    counts = np.bincount(estimate.trace.ends.argmax(1), minlength=5)
    np.testing.assert_allclose(counts, [500, 500, 500, 500, 0], rtol=0.16)


@over(EVOLVING)
def test_init_sees_the_noise_of_the_step_that_it_precedes(kind):
    begun = steps_and_ends(kind)[0] == 0
    assert begun[:, 0].all()
    np.testing.assert_array_equal(seen(kind, "first_meta")[begun], seen(kind, "meta")[begun])
    noise = seen(kind, "meta")[begun]
    np.testing.assert_array_equal(noise[:, 0], -noise[:, 1])
    assert noise[:, 0].std() == pytest.approx(0.1, rel=0.15)


@over([lopt.PES, lopt.NRES, lopt.TruncatedES])
def test_each_step_takes_the_weight_that_the_formula_gives_it(kind):
    steps, noise = steps_and_ends(kind)[0], seen(kind, "meta")[..., 0]
    losses = seen(kind, "aged_meta")
    weights = np.zeros_like(noise)
    for problem, step in np.ndindex(steps.shape):
        new_window, new_episode = step % 5 == 0, steps[problem, step] == 0
        now, before = noise[problem, step], noise[problem, step - 1]
        assert (now != before) == (new_episode if kind is lopt.NRES else new_window) or step == 0
        weights[problem, step] = now
        if kind is lopt.PES and not new_episode:
            weights[problem, step] = weights[problem, step - 1] + (now if new_window else 0)
    terms = weights * (losses[..., 0] - losses[..., 1]) / (2 * 0.1**2)
    grads = [estimate.grad for estimate in reveal(kind, "aged_meta")]
    np.testing.assert_allclose(grads, terms.reshape(64, 6, 5).mean((0, 2)), rtol=1e-4)


@over([lopt.PES, lopt.TruncatedES])
def test_particles_keep_their_own_states_unless_truncated(kind):
    first_meta = seen(kind, "first_meta")[:, 5]
    continued = steps_and_ends(kind)[0][:, 5] > 0
    plus = seen(kind, "first_meta")[continued, 4, 0]
    expected = np.stack([plus, plus if kind is lopt.TruncatedES else -plus], 1)
    np.testing.assert_array_equal(first_meta[continued], expected)


@pytest.mark.parametrize("what", ["problem", "start", "batch"])
@over(ALL)
def test_a_pair_shares_its_draws_and_nothing_else_does(kind, what):
    steps, draws = steps_and_ends(kind)[0], seen(kind, what)
    draws = draws[steps >= 0 if what == "batch" else steps == 0]
    np.testing.assert_array_equal(draws[:, 0], draws[:, -1])
    # A few of these float32 draws may coincide by chance.
    assert len(set(draws[:, 0])) > 0.995 * len(draws)


@over(ALL)
def test_problem_start_and_batch_have_different_keys(kind):
    first = [seen(kind, what)[:, 0, 0] for what in ["problem", "start", "batch"]]
    assert len(set(np.concatenate(first))) == 3 * 64


@over(ALL)
def test_loss_and_its_difference_within_pairs_are_the_traces(kind):
    for estimate in reveal(kind, "aged_meta" if kind in EVOLVING else "batch"):
        particles = np.nanmean(estimate.trace.losses, axis=1)
        assert estimate.loss == pytest.approx(particles.mean(), abs=1e-6)
        assert estimate.weight == 64
        if kind in EVOLVING:
            difference = np.abs(particles[:, 0] - particles[:, 1]).mean()
            assert estimate.metrics["loss_difference"] == pytest.approx(difference, rel=1e-4)


@pytest.mark.slow
@over(WINDOWED)
def test_an_endless_episode_has_no_length_and_is_never_cut(kind):
    unroll = revealing("length", lopt.EndlessSchedule())
    estimates = run(make(kind, unroll, num_tasks=3, trace=True), jnp.float32(0), 3)
    np.testing.assert_array_equal(joined(estimates, "steps"), [np.arange(15)] * 3)
    assert np.all(joined(estimates, "losses") == -1)


@pytest.mark.heavy
def test_a_curriculum_is_given_the_outer_step():
    unroll = revealing("length", lopt.CurriculumSchedule(2, 6, outer_steps=2))
    estimates = run(make(lopt.FullBackprop, unroll, num_tasks=1), jnp.float32(0), 4)
    assert [estimate.loss for estimate in estimates] == [2, 4, 6, 6]
    assert estimates[0].trace is None


class Untidy(lopt.AbstractUnroll):
    """Keeps a table, a function, text, a typed key and an infinity, and reports a scalar."""

    schedule: lopt.AbstractTruncationSchedule
    table: jax.Array

    def sample(self, key):
        return {"table": self.table, "row": jr.randint(key, (), 0, 1000), "read": jnp.take}

    def init(self, meta, problem, length, key):
        return {"table": problem["table"], "key": key, "name": "text", "best": jnp.inf * meta[0]}

    def step(self, meta, problem, state, key):
        value = problem["read"](state["table"], problem["row"])
        loss = value * meta[1] + meta[0]
        return state | {"key": jr.split(state["key"])[0]}, loss, {"frozen": meta[0], "seven": 7}


@pytest.mark.slow
@over(ALL)
def test_states_may_hold_anything_and_frozen_leaves_get_no_noise(kind, tmp_path):
    estimator = make(kind, Untidy(lopt.ConstantSchedule(3), jnp.full(1000, 2.0)), num_tasks=256)
    meta = [jnp.float32(3), jnp.float32(1), "a setting"]
    state = estimator.init(meta, jr.key(0), trainable=[False, True, False])
    estimate, state = estimator.estimate(meta, state, 0, jr.key(1))

    assert estimate.grad[0] is None and estimate.grad[2] is None
    assert estimate.grad[1] == pytest.approx(2, rel=0.3)
    assert estimate.metrics["frozen"] == 3 and estimate.metrics["seven"] == 7
    assert estimate.metrics["diverged"] == 0, "an infinity in the state is no divergence"
    assert all(leaf.size <= 4 * 256 for leaf in jax.tree.leaves(state)), "the table is shared"
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", state)
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(tmp_path / "state.eqx", state), state)
