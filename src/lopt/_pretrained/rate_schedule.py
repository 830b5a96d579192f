"""The schedule of a run, whose end may be unknown, may move, or may be passed.

The rate goes as `remaining / √horizon`, where `remaining` falls linearly to zero at the end. The
horizon is the run's length, but at most eight times the steps so far or else 1,000. So a long run
starts as a shorter one would, and a run with no end is the limit of ever longer ones.

An end that moves nearer is reached in a straight line from the present rate. One that moves away
gives the schedule of the longer run, and one that is passed gives that of a run with no end. The
rate rises to either by a warm-up, as it does at the start.
"""

from typing import Any, NamedTuple

from lopt._pretrained import constants

NO_END = 2**31 - 1


class RateSchedule(NamedTuple):
    """How far a run has come, and how it is to end. The first three fields are integers.

    Stored states hold it under the name `timetable`.

    - `step`: The number of updates made.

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


class SchedulePoint(NamedTuple):
    """What the rule needs to know of the run at one step.

    `level` multiplies the rate. But for the warm-up, it is 1 at the start of a run of 1,000 steps.
    """

    step: Any
    steps_left: Any
    horizon: Any
    remaining: Any
    level: Any


def start(xp: Any) -> RateSchedule:
    """The schedule of a run that has not been given an end. `xp` is NumPy or JAX's NumPy."""
    return RateSchedule(
        step=xp.asarray(0, xp.int32),
        num_steps=xp.asarray(NO_END, xp.int32),
        end=xp.asarray(NO_END, xp.int32),
        longest=xp.asarray(NO_END, xp.float32),
        span=xp.asarray(NO_END, xp.float32),
        level=xp.asarray(0, xp.float32),
    )


def with_length(xp: Any, schedule: RateSchedule, num_steps: Any) -> RateSchedule:
    """The schedule of a run of `num_steps`. The same length again changes nothing."""
    num_steps = xp.asarray(num_steps, xp.int32)
    changed = _ending_at(xp, schedule, num_steps)._replace(num_steps=num_steps)
    return _select(xp, num_steps != schedule.num_steps, changed, schedule)


def ending_in(xp: Any, schedule: RateSchedule, steps_left: Any) -> RateSchedule:
    """The schedule that ends after so many updates. An infinite number changes nothing."""
    left = xp.asarray(steps_left, xp.float32)
    end = schedule.step + xp.clip(left, 1, NO_END // 2).astype(xp.int32)
    # Zero steps left must not be taken for the length of a whole run, which would set a high rate.
    changed = _ending_at(xp, schedule, end, may_start=left >= 1)
    return _select(xp, (left < NO_END // 2) & (end != schedule.end), changed, schedule)


def advance(xp: Any, schedule: RateSchedule) -> tuple[SchedulePoint, RateSchedule]:
    """The present step, and the schedule after it."""
    schedule = _select(
        xp, schedule.step >= schedule.end, _ending_at(xp, schedule, NO_END), schedule
    )
    step, left, horizon, remaining = _position(xp, schedule)
    target = remaining / xp.sqrt(horizon / constants.REFERENCE_HORIZON)
    warm_up = xp.maximum(step / constants.WARM_UP_ELAPSED_DIVISOR, constants.WARM_UP_STEPS)
    warm_up = xp.minimum(warm_up, 1 + left / constants.WARM_UP_REMAINING_DIVISOR)
    level = xp.minimum(target, schedule.level + target / warm_up)
    after = schedule._replace(step=schedule.step + 1, level=level)
    return SchedulePoint(step, left, horizon, remaining, level), after


def _position(xp: Any, schedule: RateSchedule) -> tuple[Any, Any, Any, Any]:
    """The step, the steps left, the horizon and `remaining`, all in float32."""
    step = schedule.step.astype(xp.float32)
    left = xp.maximum(schedule.end - schedule.step, 1).astype(xp.float32)
    growing = xp.maximum(constants.HORIZON_PER_STEP * step, constants.STARTING_HORIZON)
    horizon = xp.minimum(schedule.longest, growing)
    return step, left, horizon, xp.minimum(left / schedule.span, 1)


def _ending_at(xp: Any, schedule: RateSchedule, end: Any, may_start: Any = True) -> RateSchedule:
    """The schedule with a new end: either that of a whole run of this length, or a cool-down.

    At step 0, `may_start` says whether `end` may be taken for the length of the whole run.
    """
    end = xp.asarray(end, xp.int32)
    length = end.astype(xp.float32)
    whole_run = schedule._replace(end=end, longest=length, span=length)
    _, _, horizon, remaining = _position(xp, schedule)
    left = xp.maximum(end - schedule.step, 1).astype(xp.float32)
    # If the horizon has not yet outgrown the new length, the run goes on as if it had always known.
    is_young = ((schedule.step == 0) & may_start) | (horizon <= length)
    cool_down = schedule._replace(end=end, longest=horizon, span=left / remaining)
    return _select(xp, is_young | (end > schedule.end), whole_run, cool_down)


def _select(xp: Any, flag: Any, chosen: RateSchedule, otherwise: RateSchedule) -> RateSchedule:
    return RateSchedule(*(xp.where(flag, a, b) for a, b in zip(chosen, otherwise, strict=True)))
