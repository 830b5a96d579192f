"""The schedule of a run, whose end may be unknown, may move, or may be passed.

The rate goes as `remaining / √horizon`, where `remaining` falls linearly to zero at the end. The
horizon is the run's length, but at most eight times the steps so far or else 1,000. So a long run
starts as a shorter one would, and a run with no end is the limit of ever longer ones.

An end that moves nearer is reached in a straight line from the present rate. One that moves away
gives the schedule of the longer run, and one that is passed gives that of a run with no end. The
rate rises to either by a warm-up, as it does at the start.
"""

from typing import Any, NamedTuple

NO_END = 2**31 - 1

_SHORTEST_HORIZON, _HORIZON_PER_STEP = 1000, 8
WARM_UP = 20


class Timetable(NamedTuple):
    """The number of updates made, and the plan for the rest. The first three are integers.

    - `num_steps`: The length that the optimizer was last given.
    - `end`: The number of updates at which the run ends.
    - `longest`: What the horizon can grow to.
    - `span`: The number of steps in which `remaining` falls by 1.
    - `level`: The last value of the schedule.
    """

    step: Any
    num_steps: Any
    end: Any
    longest: Any
    span: Any
    level: Any


class Moment(NamedTuple):
    """What the rule needs to know of the run at one step. `level` is 1 at the start of 1,000."""

    step: Any
    steps_left: Any
    horizon: Any
    remaining: Any
    level: Any


def start(xp: Any) -> Timetable:
    """The timetable of a run that has not been given an end. `xp` is NumPy or JAX's NumPy."""
    integers = (xp.asarray(x, xp.int32) for x in (0, NO_END, NO_END))
    return Timetable(*integers, *(xp.asarray(x, xp.float32) for x in (NO_END, NO_END, 0)))


def with_length(xp: Any, plan: Timetable, num_steps: Any) -> Timetable:
    """The timetable of a run of `num_steps`. The same length again changes nothing."""
    num_steps = xp.asarray(num_steps, xp.int32)
    changed = _ending_at(xp, plan, num_steps)._replace(num_steps=num_steps)
    return _select(xp, num_steps != plan.num_steps, changed, plan)


def ending_in(xp: Any, plan: Timetable, steps_left: Any) -> Timetable:
    """The timetable that ends after so many updates. An infinite number changes nothing."""
    left = xp.asarray(steps_left, xp.float32)
    end = plan.step + xp.clip(left, 1, NO_END // 2).astype(xp.int32)
    # To be told of no steps is not to be told the length of a run, which would set a high rate.
    changed = _ending_at(xp, plan, end, may_start=left >= 1)
    return _select(xp, (left < NO_END // 2) & (end != plan.end), changed, plan)


def advance(xp: Any, plan: Timetable) -> tuple[Moment, Timetable]:
    """The present step, and the timetable after it."""
    plan = _select(xp, plan.step >= plan.end, _ending_at(xp, plan, NO_END), plan)
    step, left, horizon, remaining = _read(xp, plan)
    target = remaining / xp.sqrt(horizon / 1000)
    warm_up = xp.minimum(xp.maximum(step / 10, WARM_UP), 1 + left / 5)
    level = xp.minimum(target, plan.level + target / warm_up)
    after = plan._replace(step=plan.step + 1, level=level)
    return Moment(step, left, horizon, remaining, level), after


def _read(xp: Any, plan: Timetable) -> tuple[Any, Any, Any, Any]:
    step = plan.step.astype(xp.float32)
    left = xp.maximum(plan.end - plan.step, 1).astype(xp.float32)
    horizon = xp.minimum(plan.longest, xp.maximum(_HORIZON_PER_STEP * step, _SHORTEST_HORIZON))
    return step, left, horizon, xp.minimum(left / plan.span, 1)


def _ending_at(xp: Any, plan: Timetable, end: Any, may_start: Any = True) -> Timetable:
    end = xp.asarray(end, xp.int32)
    length = end.astype(xp.float32)
    afresh = plan._replace(end=end, longest=length, span=length)
    _, _, horizon, remaining = _read(xp, plan)
    left = xp.maximum(end - plan.step, 1).astype(xp.float32)
    # A run that is still young when it learns of a distant end goes on as if it had always known.
    is_young = ((plan.step == 0) & may_start) | (horizon <= length)
    cooling = plan._replace(end=end, longest=horizon, span=left / remaining)
    return _select(xp, is_young | (end > plan.end), afresh, cooling)


def _select(xp: Any, flag: Any, chosen: Timetable, otherwise: Timetable) -> Timetable:
    return Timetable(*(xp.where(flag, a, b) for a, b in zip(chosen, otherwise, strict=True)))
