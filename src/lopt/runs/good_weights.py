"""Keeps the weights at which meta-training's loss was lowest, and tells if a run has lost them.

The logged loss only raises the suspicion. It is noisy, and it may rise for a good reason, as it
does when a curriculum lengthens the episodes. So a run that ends far above its lowest loss is put
to a test: the good weights and the last ones are both run from its last state, on the same
problems.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import PyTree

from lopt._internal.checks import DamagedFile
from lopt.runs import hosts
from lopt.runs.compiled import CompiledTrainer
from lopt.storage.leaves import decode_leaves, encode_leaves
from lopt.storage.modules import load, save
from lopt.storage.pairs import read_pair
from lopt.storage.run_files import MetricsRow
from lopt.training.abstract_trainer import AbstractTrainer

# A loss is far worse if it has risen by this share of itself, and lost this share of the progress.
_RISE, _LOST_PROGRESS = 0.25, 0.1
_SHORTEST_PERIOD, _FEWEST_STEPS = 20, 3


class Snapshot(NamedTuple):
    """`meta` after `step` steps, and the usual loss of the steps that came next."""

    meta: PyTree
    step: int
    loss: float


class Ruin(NamedTuple):
    """The good weights of a run that has lost them, and the loss of its last ones."""

    good: Snapshot
    last_loss: float


class GoodWeights:
    """Takes a snapshot every `period` steps, and keeps the best, in `file` too if there is one.

    A period is a whole number of episodes, since the loss may rise and fall within one.
    """

    def __init__(self, trainer: AbstractTrainer, meta: PyTree, file: Path | None):
        episode = max(x.calls_per_episode for x in trainer.named_estimators().values())
        self.calls_per_episode = episode
        self.period = episode * math.ceil(_SHORTEST_PERIOD / episode)
        self._few, self._file = max(episode, _FEWEST_STEPS), file
        self._recent: collections.deque[float] = collections.deque(maxlen=self.period)
        self._pending: Snapshot | None = None
        self._good, self._first_loss, self._is_saved = None, math.inf, True
        if file is not None and file.exists():
            self._recall(file, meta)

    def observe(self, rows: list[MetricsRow], compiled: CompiledTrainer) -> None:
        """Takes in the steps just made. No burst of them may go past the end of a period."""
        self._recent.extend(map(_loss_of, rows))
        if self._pending is None or compiled.step % self.period == 0:
            self._judge_pending(compiled.step)
            self._pending = Snapshot(
                hosts.fetch_to_host(compiled.state.meta), compiled.step, math.inf
            )

    def save(self) -> None:
        """Writes the good weights, if they have changed."""
        if self._file is not None and self._good is not None and not self._is_saved:
            notes = {"step": self._good.step, "loss": self._good.loss, "first": self._first_loss}
            save(self._file, self._good.meta, notes=notes)
            self._is_saved = True

    def find_ruin(
        self, compiled: CompiledTrainer, read_metrics: Callable[[], Mapping[str, np.ndarray]]
    ) -> Ruin | None:
        """Whether the run's last weights are far worse than its good ones.

        Every process must call this together. It leaves the state of `compiled` as it was.
        """
        self._judge_pending(compiled.step)
        if len(self._recent) < min(self.period, compiled.step) and hosts.is_leader():
            columns = {name: x[-self.period :].tolist() for name, x in read_metrics().items()}
            rows = (dict(zip(columns, x, strict=True)) for x in zip(*columns.values(), strict=True))
            self._recent = collections.deque(map(_loss_of, rows), self.period)
        good, recent = self._good, list(self._recent)
        is_suspect = (
            good is not None
            and recent
            and self._is_far_worse(
                max(float(np.median(recent)), min(recent[-self._few :])), good.loss
            )
        )
        data = hosts.broadcast_bytes(encode_leaves(good.meta) if good and is_suspect else b"")
        if not data:
            return None
        state, step = hosts.fetch_to_host(compiled.state), compiled.step
        meta = decode_leaves(Path("the good weights"), data, state.meta, on_host=True)
        before, after = (self._try_out(compiled, state, step, x) for x in (meta, state.meta))
        compiled.restore(state, step)
        good_loss, last_loss = float(np.median(before)), float(np.median(after))
        spread = float(np.ptp(np.percentile(np.nan_to_num(before), [25, 75])))
        is_ruined = last_loss == math.inf or self._is_far_worse(last_loss - spread, good_loss)
        if not hosts.max_over_hosts(int(is_ruined and hosts.is_leader()))[0]:
            return None
        return Ruin(Snapshot(meta, good.step if good else 0, good_loss), last_loss)

    def _judge_pending(self, step: int) -> None:
        """Scores the last snapshot by the steps since. The first few serve if the rest are bad."""
        if self._pending is None or step - self._pending.step < min(self._few, step) or not step:
            return
        losses = list(self._recent)[self._pending.step - step :]
        loss = min(float(np.median(losses)), max(losses[: self._few]))
        if loss < (self._good.loss if self._good else math.inf):
            self._first_loss = self._first_loss if self._good else loss
            self._good, self._is_saved = self._pending._replace(loss=loss), False

    def _is_far_worse(self, loss: float, good: float) -> bool:
        return loss - good > max(_RISE * abs(good), _LOST_PROGRESS * (self._first_loss - good))

    def _try_out(
        self, compiled: CompiledTrainer, state: PyTree, step: int, meta: PyTree
    ) -> list[float]:
        """The losses of a period at a fixed `meta`, once the episodes under way have ended."""
        compiled.restore(state, step)
        losses = []
        for _ in range(2 * self.period):
            compiled.restore(dataclasses.replace(compiled.state, meta=meta), step)
            losses += map(_loss_of, compiled.advance(1))
        return losses[self.period :]

    def _recall(self, file: Path, meta: PyTree) -> None:
        try:
            manifest, weights = read_pair(file)[1], load(file, like=meta)
        except DamagedFile:
            return  # The next snapshot takes its place.
        if manifest is not None:
            self._good = Snapshot(weights, manifest.notes["step"], manifest.notes["loss"])
            self._first_loss = manifest.notes["first"]


def _loss_of(row: Mapping[str, float | int]) -> float:
    """A step's loss. It is that of the survivors alone, so it is infinite if many diverged."""
    has_failed = row.get("diverged", 0) > row["weight"] or not math.isfinite(row["loss"])
    return math.inf if has_failed or row["weight"] == 0 else float(row["loss"])
