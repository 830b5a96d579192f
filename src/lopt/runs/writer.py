"""All that a run writes while it trains."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

import jax
from jaxtyping import PyTree

from lopt.errors import UserError
from lopt.runs.files import BEST, METRICS, MODEL, OPTIMIZER
from lopt.runs.folder import RunFolder
from lopt.runs.job import Job
from lopt.runs.metrics import MetricsLog, Row
from lopt.storage.description import is_array
from lopt.storage.modules import save
from lopt.storage.pairs import read_pair
from lopt.training.fitter import Fitter


class Writer:
    """Writes a run's metrics, checkpoints and weights, from `step` on, while it is entered.

    `notes` go into each checkpoint's manifest.
    """

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        step: int,
        warn: Callable[[str], None],
        notes: Mapping[str, int] = {},
    ):
        self._job, self._folder, self._step, self.warn = job, folder, step, warn
        self._notes = notes

    def __enter__(self) -> "Writer":
        path, step = self._folder.path, self._step
        with ExitStack() as stack:
            self._log = MetricsLog(path / METRICS, step)
            stack.callback(self._log.close)
            if self._log.found_step < step:
                self.warn(
                    f"{self._log.path} has lost steps {self._log.found_step + 1} to {step}. "
                    "Training is not affected."
                )
            self._best = self._best_score(path / BEST)
            for callback in self._job.callbacks:
                callback.start(path, step)
                stack.callback(callback.close)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def validate(self, step: int, meta: PyTree) -> Row:
        """Scores `meta`, and keeps it if it is the best so far."""
        assert self._job.validation is not None
        score = self._job.validation.score(on_device(meta))
        if score < self._best:
            notes = {"step": step, "validation/loss": score}
            save(self._folder.path / BEST, meta, notes=notes)
            self._best = score
        return {"validation/loss": score}

    def log(self, rows: list[Row]) -> None:
        """Passes rows on to `metrics.jsonl` and to the callbacks."""
        self._log.append(rows)
        for callback in self._job.callbacks:
            for row in rows:
                callback.log(int(row["step"]), {k: x for k, x in row.items() if k != "step"})

    def checkpoint(self, step: int, state: PyTree) -> None:
        """Saves a state, after the metrics that led to it."""
        self._log.sync()
        self._folder.checkpoints.save(step, state, self._job.checkpoints.keep, self._notes)
        self.publish(step, state)

    def publish(self, step: int, state: PyTree) -> None:
        """Saves what has been learned, for use outside the run."""
        save(self._folder.path / OPTIMIZER, state.meta, notes={"step": step})
        if isinstance(fitter := self._job.trainer, Fitter):
            save(self._folder.path / MODEL, fitter.model(state), notes={"step": step})

    def _best_score(self, path: Path) -> float:
        """It is kept with the weights, so that the two cannot disagree after a crash."""
        if not path.exists():
            return math.inf
        try:
            manifest = read_pair(path)[1]
        except UserError as error:
            self.warn(f"{error} The next validation will replace it.")
            return math.inf
        return manifest.notes.get("validation/loss", math.inf) if manifest else math.inf


def on_device(tree: PyTree) -> PyTree:
    """`tree` with JAX's arrays in place of NumPy's."""
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if is_array(leaf) else leaf, tree)
