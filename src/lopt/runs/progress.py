"""Shows how a run is going: a bar in a terminal or a notebook, and plain lines anywhere else."""

import importlib
import math
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from lopt.storage.run_files import MetricsRow

_SECONDS_BETWEEN_LINES = 10

_DrawProgress = Callable[[int, str], None]
"""Shows a step, with a line of text about the run."""


class ProgressDisplay:
    """Shows the step, the recent mean loss, the rate and the time left of a run of `steps`."""

    def __init__(self, steps: int, *, is_shown: bool = True):
        self._steps, self._is_shown = steps, is_shown
        self._printed_at = -math.inf
        self._validation_text = ""
        # These three describe the current run of a sweep. See `part`.
        self._label = ""
        self._first_step = 0
        self._part_steps = steps
        self._losses: deque[float] = deque(maxlen=50)
        self._times: deque[tuple[float, int]] = deque(maxlen=100)
        self._draw: _DrawProgress = self._print_line

    def say(self, message: str) -> None:
        """Prints a line. A reader that has gone away, such as `head`, must not end a run."""
        if self._is_shown:
            with suppress(OSError):
                print(message, flush=True)

    @contextmanager
    def showing(self, step: int) -> Iterator[None]:
        """Keeps a bar on the screen, where there is one, for a run that goes on from `step`."""
        self._times.append((time.monotonic(), step))
        console = Console()
        has_work = self._is_shown and step < self._steps
        if has_work and console.is_jupyter:
            self._draw = _notebook_bar(self._steps)
        elif has_work and sys.stdout.isatty() and console.is_interactive:
            with _terminal_bar(console, step, self._steps) as self._draw:
                yield
            return
        yield

    def show(self, rows: list[MetricsRow]) -> None:
        """Redraws the display for the steps just made. Call it within `showing`."""
        step = self._first_step + int(rows[-1]["step"])
        self._losses.extend(row["loss"] for row in rows)
        self._times.append((time.monotonic(), step))
        if "validation/loss" in rows[-1]:
            self._validation_text = f"  validation {rows[-1]['validation/loss']:#.4g}"
        self._draw(step, self._status())

    def part(self, label: str, first_step: int, steps: int) -> "PartDisplay":
        """The display for one of several runs, whose `steps` begin at `first_step` of the whole."""

        def begin(step: int) -> None:
            self._label = f"{label}  "
            self._first_step = first_step
            self._part_steps = steps
            self._validation_text = ""
            self._losses.clear()
            self._times.clear()
            self._times.append((time.monotonic(), first_step + step))

        return PartDisplay(begin, self.show)

    def _print_line(self, step: int, status: str) -> None:
        now, _ = self._times[-1]
        if now - self._printed_at >= _SECONDS_BETWEEN_LINES or step == self._steps:
            self._printed_at = now
            self.say(status)

    def _status(self) -> str:
        """The line of text. Its loss and rate are averages over the latest steps."""
        first_time, first_step = self._times[0]
        now, step = self._times[-1]
        seconds_per_step = max(now - first_time, 1e-9) / (step - first_step)
        if seconds_per_step <= 1:
            rate = f"{1 / seconds_per_step:,.1f} steps/s"
        else:
            rate = f"{seconds_per_step:,.1f} s/step"
        finite_losses = [x for x in self._losses if math.isfinite(x)]
        loss = statistics.fmean(finite_losses) if finite_losses else math.nan
        minutes, seconds = divmod(round(seconds_per_step * (self._steps - step)), 60)
        left = f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"
        place = f"{self._label}step {step - self._first_step}/{self._part_steps}"
        return f"{place}  loss {loss:#.4g}{self._validation_text}  {rate}  {left}"


class PartDisplay:
    """Replaces the display of a run within a sweep, and advances the sweep's display instead."""

    def __init__(self, begin: Callable[[int], None], show: Callable[[list[MetricsRow]], None]):
        self._begin, self.show = begin, show

    def say(self, message: str) -> None:
        """Says nothing, since the sweep's runs would all say the same."""

    @contextmanager
    def showing(self, step: int) -> Iterator[None]:
        """Switches the sweep's display to this run, which goes on from `step`."""
        self._begin(step)
        yield


@contextmanager
def _terminal_bar(console: Console, step: int, steps: int) -> Iterator[_DrawProgress]:
    columns = BarColumn(bar_width=None), TextColumn("{task.description}")
    # With no thread of its own, it takes no time from the steps.
    bar = Progress(*columns, console=console, auto_refresh=False, expand=True)
    task = bar.add_task(f"step {step}/{steps}", total=steps, completed=step)
    with bar:
        yield lambda step, text: bar.update(task, completed=step, description=text, refresh=True)


def _notebook_bar(steps: int) -> _DrawProgress:
    """One output that is redrawn in place. It is plain HTML, so it needs no widgets."""
    handle = importlib.import_module("IPython.display").DisplayHandle()
    handle.display({"text/plain": ""}, raw=True)

    def draw(step: int, status: str) -> None:
        html = f'<progress value="{step}" max="{steps}"></progress> <code>{status}</code>'
        handle.update({"text/html": html, "text/plain": status}, raw=True)

    return draw
