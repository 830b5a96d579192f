"""Shows how a run is going: a bar on a terminal, and plain lines anywhere else."""

import math
import statistics
import sys
import time
from collections import deque
from contextlib import suppress

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_SECONDS_BETWEEN_LINES = 10


def say(message: str) -> None:
    """Prints a line. A reader that has gone away, such as `head`, must not end a run."""
    with suppress(OSError):
        print(message, flush=True)


def warn(message: str) -> None:
    """Prints a warning."""
    with suppress(OSError):
        typer.echo(f"{typer.style('Warning:', fg='yellow', bold=True)} {message}", err=True)


class Display:
    """Shows the step, the recent mean loss, the rate and the time left, while it is entered."""

    def __init__(self, step: int, steps: int):
        self._steps, self._printed_at, self._validation = steps, -math.inf, ""
        self._losses: deque[float] = deque(maxlen=50)
        self._times = deque([(time.monotonic(), step)], maxlen=100)
        self._bar = None
        if sys.stdout.isatty() and (console := Console()).is_interactive and step < steps:
            # With no thread of its own, it takes no time from the steps.
            columns = BarColumn(bar_width=None), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=console, auto_refresh=False, expand=True)
            self._task = self._bar.add_task(f"step {step}/{steps}", total=steps, completed=step)

    def __enter__(self) -> "Display":
        if self._bar is not None:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def show(self, rows: list[dict[str, float | int]]) -> None:
        """Takes in the steps just made."""
        now, step = time.monotonic(), int(rows[-1]["step"])
        self._losses.extend(row["loss"] for row in rows)
        self._times.append((now, step))
        if "validation/loss" in rows[-1]:
            self._validation = f"  validation {rows[-1]['validation/loss']:#.4g}"
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=self._status(), refresh=True)
        elif now - self._printed_at >= _SECONDS_BETWEEN_LINES or step == self._steps:
            self._printed_at = now
            say(self._status())

    def _status(self) -> str:
        (then, earlier), (now, step) = self._times[0], self._times[-1]
        pace = max(now - then, 1e-9) / (step - earlier)
        rate = f"{1 / pace:,.1f} steps/s" if pace <= 1 else f"{pace:,.1f} s/step"
        loss = statistics.fmean([x for x in self._losses if math.isfinite(x)] or [math.nan])
        minutes, seconds = divmod(round(pace * (self._steps - step)), 60)
        left = f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"
        return f"step {step}/{self._steps}  loss {loss:#.4g}{self._validation}  {rate}  {left}"
