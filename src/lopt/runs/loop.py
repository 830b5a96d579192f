"""The host loop: bursts of compiled steps, and between them all that a compiled step cannot do.

`train` runs the bursts, and sizes each by the clock so that the pauses cost little and Ctrl-C is
still answered soon. In a pause, a `RunRecorder` validates, logs the metrics and saves checkpoints.
A `StopRequest` holds a signal back until such a pause, when the state is whole and can be saved.
The length of a burst changes no number, since every step is the same compiled function.
"""

import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from lopt._internal.checks import UserError
from lopt.runs import hosts
from lopt.runs.callbacks import meta_periods
from lopt.runs.compiled import CompiledTrainer
from lopt.runs.folder import RunFolder
from lopt.runs.good_weights import GoodWeights
from lopt.runs.plan import RunPlan
from lopt.storage import run_files
from lopt.storage.leaves import is_array
from lopt.storage.modules import load, save
from lopt.storage.pairs import read_pair
from lopt.storage.run_files import MetricsLog, MetricsRow, MetricsTable, read_metrics_table
from lopt.storage.run_rows import flatten_settings

# A run gives up after this many steps in a row on which every problem diverged, or if the
# meta-gradient is zero on this many of its first steps.
_PATIENCE = 100
# Long enough to make the pause after a burst negligible, and short enough to answer Ctrl-C at once.
_BURST_SECONDS = 0.4
_MAX_BURST_STEPS = 1000


class Stopped(KeyboardInterrupt):
    """A signal ended the run. `result` is the `RunResult` so far, or `None` if there is none."""

    def __init__(self, number: int, result: object = None):
        self.signal, self.result = signal.Signals(number), result


class Diverged(UserError):
    """A run ended far worse than it had been, or gave up since every problem diverged.

    `result` is its `RunResult`, whose `meta` is the good weights if it ever had any.
    """

    def __init__(self, message: str, good: PyTree = None):
        super().__init__(message)
        self.good = good
        self.result: object = None


class StopRequest:
    """Handles SIGINT and SIGTERM while it is entered, and then puts the old handlers back.

    A signal raises `Stopped`, except within `deferred`. Outside the main thread this does nothing.

    **Attributes:**

    - `signal_number`: The first signal that arrived, or 0.
    """

    def __init__(self) -> None:
        self.signal_number = 0
        self._arrived_at = 0.0
        self._deferring = False

    def __enter__(self) -> "StopRequest":
        # Only the main thread gets signals, and a handler that is not Python's cannot be put back.
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        numbers = [number for number in numbers if signal.getsignal(number) is not None]
        self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Within this, a signal only sets `signal_number`. A second Ctrl-C still stops at once."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    @contextmanager
    def fatal(self) -> Iterator[None]:
        """Within this, a signal kills the process. It is for waits that block Python's handlers."""
        for number in self._previous:
            signal.signal(number, signal.SIG_DFL)
        try:
            yield
        finally:
            for number in self._previous:
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.signal_number:
            self.signal_number, self._arrived_at = number, time.monotonic()
            if not self._deferring:
                raise Stopped(number)
            return
        # A launcher that forwards signals delivers each one twice, within a moment.
        is_new_signal = time.monotonic() - self._arrived_at > 1
        if is_new_signal and (number == signal.SIGINT or not self._deferring):
            raise Stopped(number)


class RunRecorder:
    """Records a run's metrics and states, for its folder, its callbacks and its result.

    Without a `folder` the metrics stay in memory. Only the process that `is_leader` validates,
    warns and calls the callbacks. `notes` go into each checkpoint's manifest.

    **Attributes:**

    - `best`: `meta` at its best validation score so far, or `None`.
    - `logged_step`: The last step that it has logged.
    - `good_weights`: Watches meta-training's own loss. A fit has none.
    """

    def __init__(
        self,
        plan: RunPlan,
        folder: RunFolder | None,
        is_leader: bool,
        warn: Callable[[str], None],
        notes: Mapping[str, int] = {},
    ):
        self._plan, self._folder, self._notes = plan, folder, notes
        self._validation = plan.validation if is_leader else None
        self._callbacks = plan.callbacks if is_leader else ()
        self.warn = warn if is_leader else lambda _: None
        self._log: MetricsLog | MetricsTable = MetricsTable()
        self.best = None
        self._best_score = math.inf
        self.logged_step = 0
        self.good_weights = None
        if plan.trainer.named_estimators():
            file = None if folder is None else folder.path / run_files.GOOD_WEIGHTS
            self.good_weights = GoodWeights(plan.trainer, plan.meta, file)

    @contextmanager
    def recording(self, step: int) -> Iterator[None]:
        """Opens the log and starts the callbacks, for a run that goes on from `step`."""
        path = None if self._folder is None else self._folder.path
        with ExitStack() as stack:
            if path is not None:
                self._log = log = MetricsLog(path / run_files.METRICS, step)
                stack.callback(log.close)
                if log.found_step < step:
                    self.warn(
                        f"{log.path} has lost steps {log.found_step + 1} to {step}. "
                        "Training is not affected."
                    )
                self._load_best(path / run_files.BEST)
            for callback in self._callbacks:
                callback.start(path, step)
                stack.callback(callback.close)
                callback.log_settings(dict(flatten_settings(self._plan.table)))
            yield

    def record(self, rows: list[MetricsRow], compiled: CompiledTrainer) -> None:
        """Logs the steps just made, after adding the validation score to the last if it is due."""
        step = compiled.step
        validation = self._validation
        try:
            if validation and (step % validation.every == 0 or step == self._plan.steps):
                rows[-1]["validation/loss"] = self.validate(compiled)
        finally:
            self._log.append(rows)
            self.logged_step = step
        if self.good_weights is not None:
            self.good_weights.observe(rows, compiled)
        for callback in self._callbacks:
            for row in rows:
                callback.log(int(row["step"]), {k: x for k, x in row.items() if k != "step"})
        for callback, period in meta_periods(self._callbacks):
            if compiled.step % period == 0 or compiled.step == self._plan.steps:
                meta = on_device(hosts.fetch_to_host(compiled.state.meta))
                callback.log_meta(compiled.step, meta)

    def validate(self, compiled: CompiledTrainer) -> float:
        """Scores `meta`, and keeps it if it is the best so far. With no validation it gives NaN."""
        if self._validation is None:
            return math.nan
        meta = on_device(hosts.fetch_to_host(compiled.state.meta))
        score = self._validation.score(meta, self._plan.devices)
        if score < self._best_score:
            self.best, self._best_score = meta, score
            if self._folder is not None:
                notes = {"step": compiled.step, "validation/loss": score}
                save(self._folder.path / run_files.BEST, meta, notes=notes)
        return score

    def checkpoint(self, step: int, state: PyTree) -> None:
        """Saves a state, after the metrics that led to it."""
        if self._folder is not None and isinstance(self._log, MetricsLog):
            self._log.sync()
            self._folder.checkpoints.save(step, state, self._plan.checkpoints.keep, self._notes)
            if self.good_weights is not None:
                self.good_weights.save()
            self.publish(step, state)

    def publish(self, step: int, state: PyTree) -> None:
        """Saves what has been learned, for use outside the run."""
        if self._folder is not None:
            save(self._folder.path / run_files.OPTIMIZER, state.meta, notes={"step": step})
            model = self._plan.trainer.model(state)
            if model is not None:
                save(self._folder.path / run_files.MODEL, model, notes={"step": step})

    def check_for_deterioration(self, compiled: CompiledTrainer) -> None:
        """Raises `Diverged` if the last weights are far worse than the good ones.

        The good weights are first saved as the run's result. Every process must call this together.
        """
        read_metrics = self.metrics_up_to(compiled.step)
        if self.good_weights is None:
            return
        deterioration = self.good_weights.find_deterioration(compiled, read_metrics)
        if deterioration is None:
            return
        good, last_loss = deterioration
        place = "this error's `result.meta`"
        if self._folder is not None:
            place = self._folder.path / run_files.OPTIMIZER
            save(place, good.meta, notes={"step": good.step})
        last = f"have a loss of {last_loss:.4g}" if last_loss < math.inf else "diverge"
        raise Diverged(
            f"Meta-training has ruined `meta`. The weights of step {compiled.step} {last}, where "
            f"those of step {good.step} have {good.loss:.4g} on the same problems. The good ones "
            f"are kept as {place}. Try shorter steps for the outer optimizer, or more problems.",
            on_device(good.meta),
        )

    def metrics_up_to(self, step: int) -> Callable[[], dict[str, np.ndarray]]:
        """A function that gives the metrics, so that a long log is read only if it is wanted."""
        if isinstance(self._log, MetricsTable):
            return self._log.as_arrays
        return functools.partial(read_metrics_table, self._log.path.resolve(), step)

    def _load_best(self, path: Path) -> None:
        """Loads the best weights of a run that resumes, and their score.

        The score is kept in the weights' manifest, so that the two cannot disagree after a crash.
        """
        if not path.exists():
            return
        try:
            _, manifest = read_pair(path)
            self.best = load(path, like=self._plan.meta)
        except UserError as error:
            self.warn(f"{error} The next validation will replace it.")
        else:
            notes = manifest.notes if manifest else {}
            self._best_score = notes.get("validation/loss", math.inf)


def on_device(tree: PyTree) -> PyTree:
    """`tree` with JAX's arrays in place of NumPy's."""
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if is_array(leaf) else leaf, tree)


def train(
    plan: RunPlan,
    compiled: CompiledTrainer,
    recorder: RunRecorder,
    stop: StopRequest,
    show: Callable[[list[MetricsRow]], None],
) -> int:
    """Takes `compiled` to `plan.steps` and returns 0, or returns the signal that stopped it sooner.

    Either way its state is then in a checkpoint. Every process runs this. Clocks and signals differ
    between processes, so they agree on both after each burst.
    """
    if compiled.step == plan.steps:
        # The run may have been killed before its last weights were published, or scored.
        recorder.publish(compiled.step, hosts.fetch_to_host(compiled.state))
        recorder.validate(compiled)
    if recorder.good_weights is not None:
        recorder.good_weights.observe([], compiled)
    burst = 1
    diverged_streak = 0  # The number of steps in a row on which every problem diverged.
    saved_at = time.monotonic()
    # A run that resumes may have converged, so only a new one must show that it has a gradient.
    has_gradient = compiled.step > 0
    # An estimator of the final loss may see none until a whole episode has passed.
    episode = recorder.good_weights.calls_per_episode if recorder.good_weights else 1
    while compiled.step < plan.steps:
        count = min(burst, _steps_to_next_event(plan, recorder, compiled.step))
        began = time.monotonic()
        rows = compiled.advance(count)
        # The time of one step, as an integer that fits the 32 bits of `max_over_hosts`.
        microseconds = min(int(1e6 * (time.monotonic() - began) / count), 10**9)
        try:
            recorder.record(rows, compiled)
        except Exception:
            # A validation or a callback that fails at the end must not lose the final weights.
            if recorder.logged_step == plan.steps and not hosts.is_multihost():
                recorder.checkpoint(compiled.step, hosts.fetch_to_host(compiled.state))
            raise
        show(rows)
        for row in rows:
            diverged_streak = diverged_streak + 1 if row["weight"] == 0 else 0
            has_gradient = has_gradient or row.get("grad_norm") != 0
        if diverged_streak >= min(_PATIENCE, plan.steps):
            recorder.check_for_deterioration(compiled)
            raise _all_diverged(compiled.step - diverged_streak + 1, compiled.step)
        if not has_gradient and compiled.step >= _PATIENCE + episode - 1:
            raise UserError(
                f"The meta-gradient was exactly zero on all of the first {compiled.step} steps, so "
                "nothing is being learned. Check that the loss depends on `meta`. For ES, try a "
                "larger `sigma`."
            )

        is_overdue = int(time.monotonic() - saved_at >= plan.checkpoints.seconds)
        stop_signal, is_overdue, microseconds = hosts.max_over_hosts(
            stop.signal_number, is_overdue, microseconds
        )
        steps_that_fit = int(1e6 * _BURST_SECONDS) // (microseconds + 1)
        burst = max(1, min(steps_that_fit, _MAX_BURST_STEPS))
        is_due = compiled.step % plan.checkpoints.every == 0 or compiled.step == plan.steps
        if is_due or is_overdue or stop_signal:
            recorder.checkpoint(compiled.step, hosts.fetch_to_host(compiled.state))
            saved_at = time.monotonic()
        if stop_signal:
            return stop_signal
    recorder.check_for_deterioration(compiled)
    if _has_nan(plan.trainer.model(compiled.state)):
        raise Diverged("The run diverged, and its model holds NaN. Try a smaller rate.")
    return 0


def _steps_to_next_event(plan: RunPlan, recorder: RunRecorder, step: int) -> int:
    """The steps until a checkpoint, a validation, a snapshot or the end, where a burst stops."""
    periods = [plan.checkpoints.every]
    if plan.validation is not None:
        periods.append(plan.validation.every)
    if recorder.good_weights is not None:
        periods.append(recorder.good_weights.period)
    periods += [period for _, period in meta_periods(plan.callbacks)]
    return min(plan.steps - step, *(period - step % period for period in periods))


def _all_diverged(first: int, last: int) -> Diverged:
    return Diverged(
        f"Everything diverged on every step from {first} to {last}, so nothing is being learned. "
        "Try a smaller rate, step scale or `sigma`, or shorter episodes."
    )


def _has_nan(model: PyTree) -> bool:
    arrays = jax.tree.leaves(eqx.filter(model, eqx.is_inexact_array))
    return any(jnp.isnan(array).any() for array in arrays)
