"""Every leaf of a state that can ever change is carried, and no other is."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lopt
from lopt.unrolls.carry import CarryLayout, array_ids
from tests.estimators.support import ALL, EVOLVING, make, over

LENGTH = 7


class Machine(NamedTuple):
    """A small state, and a step that rearranges it.

    Leaf `i` starts as `starts[i]`, a kind and a value. The next leaf `i` is the old leaf
    `sources[i]`, or, where that is `None`, half of itself plus the input.
    """

    starts: tuple[tuple[str, int], ...]
    sources: tuple[int | None, ...]

    def init(self, shared):
        kinds = {
            "python": float,
            "numpy": _NUMPY.__getitem__,
            "shared": shared.__getitem__,
            "traced": lambda value: jnp.full((), value, jnp.float32),
        }
        return _nest([kinds[kind](value) for kind, value in self.starts])

    def step(self, state, x):
        old = jax.tree.leaves(state)
        new = [
            old[i] / 2 + x if source is None else old[source]
            for i, source in enumerate(self.sources)
        ]
        return _nest(new), sum((i + 1) * leaf for i, leaf in enumerate(new))

    def outputs(self, x):
        """By a plain Python loop, in Python's floats."""
        state = _nest([float(value) for _, value in self.starts])
        for _ in range(LENGTH):
            state, output = self.step(state, x)
            yield output


_NUMPY = np.array(0, np.float32), np.array(1, np.float32)


def _nest(leaves):
    return {"first": leaves[0], "rest": (leaves[1:3], leaves[3:])}


def shared_arrays():
    return tuple(jax.device_put(x) for x in _NUMPY)


@st.composite
def machines(draw):
    size = draw(st.integers(2, 6))
    # Few kinds and values, so that leaves often start as the very same object.
    kinds = draw(
        st.lists(st.sampled_from(["python", "numpy", "shared", "traced"]), min_size=1, max_size=2)
    )
    starts = [
        draw(st.tuples(st.sampled_from(kinds), st.sampled_from([1, 1, 0]))) for _ in range(size)
    ]
    sources = [draw(st.sampled_from([i - 1, i - 1, None, *range(size)])) for i in range(1, size)]
    return Machine(tuple(starts), (None, *sources))


def delay_line(kind, depth=5):
    return Machine(((kind, 1),) * depth, (None, *range(depth - 1)))


class Unroll(lopt.AbstractUnroll):
    machine: Machine = eqx.field(static=True)
    shared: tuple = eqx.field(default_factory=shared_arrays)
    schedule: lopt.ConstantSchedule = lopt.ConstantSchedule(LENGTH)

    def init(self, meta, problem, length, key):
        return self.machine.init(self.shared)

    def step(self, meta, problem, state, key):
        return self.machine.step(state, meta)


def check_estimator(kind, machine):
    # The loss is linear in `meta`, so a pair's mean is the loss, and its gap gives the gradient.
    estimator = make(kind, Unroll(machine), window=LENGTH, stagger=False, num_tasks=1, trace=True)
    meta = jnp.float32(0.25)
    estimate, _ = estimator.estimate(meta, estimator.init(meta, jr.key(0)), 0, jr.key(0))
    losses, expected = np.asarray(estimate.trace.losses)[0], np.array([*machine.outputs(0.25)])
    slopes = np.array([*machine.outputs(1.25)]) - expected
    assert_allclose(losses.mean(1), expected, rtol=1e-5)
    if kind not in EVOLVING:
        assert_allclose(estimate.grad, slopes.mean(), rtol=1e-5)
        return
    noise = (losses[0, 0] - losses[0, 1]) / (2 * slopes[0])
    assert_allclose(estimate.grad, slopes.mean() * (noise / 0.1) ** 2, rtol=1e-2)


class Task(lopt.AbstractTask):
    """Its state is the machine's, which it feeds with the model. The loss's slope is 1."""

    machine: Machine = eqx.field(static=True)
    shared: tuple = eqx.field(default_factory=shared_arrays)

    def init(self, key):
        return jnp.float32(0.25)

    def init_state(self, model):
        return self.machine.init(self.shared)

    def loss(self, model, batch, key):
        raise NotImplementedError

    def forward(self, model, state, batch, key, *, step, inference):
        state, output = self.machine.step(state, jax.lax.stop_gradient(model))
        return output + model, state, {}


class Optimizer(lopt.AbstractOptimizer):
    """Its state is the machine's, which it feeds with the gradient."""

    machine: Machine = eqx.field(static=True)
    shared: tuple = eqx.field(default_factory=shared_arrays)

    def init(self, params, **extra):
        return self.machine.init(self.shared)

    def update(self, grads, state, params, **extra):
        state, output = self.machine.step(state, grads)
        return -output / 100, state


def check_evaluate(machine):
    curves = lopt.evaluate(
        Optimizer(machine), Task(machine), num_steps=LENGTH, num_seeds=1, key=jr.key(0)
    )
    state, model, expected = _nest([float(value) for _, value in machine.starts]), 0.25, []
    for step in machine.outputs(1.0):
        state, output = machine.step(state, model)
        expected.append(output + model)
        model -= step / 100
    assert_allclose(curves.loss[0], expected, rtol=1e-5, atol=1e-5)


@over(ALL)
def test_every_estimator_carries_a_delay_line(kind):
    check_estimator(kind, delay_line("shared"))


def test_evaluate_carries_delay_lines_in_the_optimizer_and_the_task():
    check_evaluate(delay_line("python"))


@pytest.mark.slow
@settings(max_examples=5)
@given(machines())
@example(delay_line("numpy"))
def test_every_estimator_and_evaluate_agree_with_a_plain_loop(machine):
    for kind in ALL:
        check_estimator(kind, machine)
    check_evaluate(machine)


def layout_of(first, step, shared=()):
    """`first` is a function, so that it runs within the trace."""
    found = []
    jax.eval_shape(lambda: found.append(CarryLayout.of(first(), array_ids(shared), step)))
    return found[0]


@pytest.mark.heavy
@settings(max_examples=150)
@given(machines())
@example(delay_line("python", 40))
def test_exactly_the_leaves_that_can_change_are_carried(machine):
    shared = shared_arrays()
    layout = layout_of(
        lambda: machine.init(shared), lambda state: machine.step(state, jnp.ones(()))[0], shared
    )
    # Follow the leaves by name, for long enough to go round any cycle.
    names = first = [
        (i,) if kind == "traced" else (kind, x) for i, (kind, x) in enumerate(machine.starts)
    ]
    changed = {i for i, (kind, _) in enumerate(machine.starts) if kind == "traced"}
    for _ in range(2 * len(first)):
        names = ["new" if source is None else names[source] for source in machine.sources]
        changed |= {i for i, name in enumerate(names) if name != first[i]}
    assert set(layout.slots) == changed


def test_a_number_takes_the_widest_dtype_that_ever_reaches_it():
    layout = layout_of(lambda: (0, 1, 0.5), lambda s: (s[1], s[2], s[2] + jnp.ones(())))
    assert [slot.dtype for slot in layout.slots.values()] == [jnp.float32] * 3


def test_a_numpy_array_that_is_changed_in_place_is_carried():
    def step(state):
        state["count"] += 1
        return state

    assert list(layout_of(lambda: {"count": np.zeros(1), "data": np.ones(9)}, step).slots) == [0]


class Phased(eqx.Module):
    x: jax.Array
    phase: int = eqx.field(static=True)


@pytest.mark.parametrize(
    ("first", "step", "message"),
    [
        (lambda: ("warm", 1.0), lambda s: ("cold", s[1]), r"changed `state\[0\]` from 'warm'"),
        (lambda: (jnp.sin, jnp.cos), lambda s: s[::-1], "only arrays and numbers"),
        (lambda: Phased(jnp.ones(()), 0), lambda s: Phased(s.x, s.phase + 1), "static fields"),
        (lambda: (None, jnp.ones(())), lambda s: s[::-1], "keep the structure"),
        (
            lambda: (0, np.int32(0)),
            lambda s: (s[0] + 0.5, np.int32(1) * s[0]),
            "int32.* to float32",
        ),
    ],
    ids=["text", "functions", "a static field", "None", "a later dtype"],
)
def test_a_change_that_no_loop_can_carry_is_refused(first, step, message, standard_promotion):
    with pytest.raises(ValueError, match=message):
        layout_of(first, step)


def test_a_function_that_is_made_anew_or_a_tuple_for_a_list_is_no_change():
    def functions(slope=2):
        return [lambda x: slope * x, functools.partial(jnp.clip, min=slope)]

    assert not layout_of(functions, lambda _: tuple(functions())).slots
    with pytest.raises(ValueError, match="only arrays and numbers"):
        layout_of(functions, lambda _: functions(3))
