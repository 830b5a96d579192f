"""The host loop: bursts of steps, and between them all that the compiled step cannot do."""

import time
from collections.abc import Callable

from lopt.errors import UserError
from lopt.runs import hosts
from lopt.runs.job import Job
from lopt.runs.metrics import Row
from lopt.runs.program import Program
from lopt.runs.signals import StopRequest
from lopt.runs.writer import Writer

PATIENCE = 100
"""After this many steps in a row on which no problem counted, a run gives up."""

# Long enough to make the pause after a burst negligible, and short enough to answer Ctrl-C at once.
_BURST_SECONDS = 0.4
_LONGEST_BURST = 1000


def train(
    job: Job,
    program: Program,
    writer: Writer | None,
    stop: StopRequest,
    show: Callable[[list[Row]], None],
) -> int:
    """Takes `program` to `job.steps` and returns 0, or returns the signal that stopped it sooner.

    Either way its state is then in a checkpoint. Every process runs this, and only the leader has a
    `writer`. Clocks and signals differ between processes, so they agree on both after each burst.
    """
    if program.step == job.steps:
        state = hosts.fetch(program.state)
        if writer is not None:
            # The run may have been killed between its last checkpoint and its weights.
            writer.publish(program.step, state)
    burst, wasted, saved_at = 1, 0, time.monotonic()
    while program.step < job.steps:
        count, began = min(burst, _until_next_event(job, program.step)), time.monotonic()
        rows = program.advance(count)
        microseconds = min(int(1e6 * (time.monotonic() - began) / count), 10**9)
        if writer is not None:
            if job.validation is not None and program.step % job.validation.every == 0:
                rows[-1] |= writer.validate(program.step, hosts.fetch(program.state.meta))
            writer.log(rows)
        show(rows)
        wasted = _count_wasted(rows, wasted, job.steps)

        overdue = time.monotonic() - saved_at >= job.checkpoints.seconds
        signal, overdue, microseconds = hosts.largest(stop.number, int(overdue), microseconds)
        burst = max(1, min(int(1e6 * _BURST_SECONDS) // (microseconds + 1), _LONGEST_BURST))
        due = program.step % job.checkpoints.every == 0 or program.step == job.steps
        if due or overdue or signal:
            state = hosts.fetch(program.state)
            if writer is not None:
                writer.checkpoint(program.step, state)
            del state
            saved_at = time.monotonic()
        if signal:
            return signal
    if wasted and writer is not None:
        writer.warn(f"Everything diverged from step {job.steps - wasted + 1} to the end.")
    return 0


def _until_next_event(job: Job, step: int) -> int:
    periods = [job.checkpoints.every, *([job.validation.every] if job.validation else [])]
    return min(job.steps - step, *(period - step % period for period in periods))


def _count_wasted(rows: list[Row], wasted: int, steps: int) -> int:
    """The length of the current run of steps that taught nothing."""
    for row in rows:
        wasted = wasted + 1 if row["weight"] == 0 else 0
    if wasted >= min(PATIENCE, steps):
        last = int(rows[-1]["step"])
        raise UserError(
            f"Everything diverged on every step from {last - wasted + 1} to {last}, so nothing is "
            "being learned. Try a smaller rate, step scale or `sigma`, or shorter episodes."
        )
    return wasted
