"""Keeps the weights at which meta-training's loss was lowest, and tells if a run ends far worse.

A high logged loss is not proof of that. It is noisy, and it may rise for a good reason, as it does
when a curriculum lengthens the episodes. So a run that ends far above its lowest loss is tested:
the good weights and the last ones are both run from its last state, on the same problems.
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

# A loss is far worse than the good one if it exceeds it both by `_RELATIVE_RISE` of the good loss,
# and by `_LOST_PROGRESS` of the improvement from the first loss to the good one.
_RELATIVE_RISE = 0.25
_LOST_PROGRESS = 0.1
_MIN_PERIOD = 20
_MIN_SCORED_STEPS = 3


class Snapshot(NamedTuple):
    """`meta` after `step` steps, and the typical loss of the steps that came next."""

    meta: PyTree
    step: int
    loss: float


class Deterioration(NamedTuple):
    """The good weights of a run that ended far worse, and the loss of its last weights."""

    good: Snapshot
    last_loss: float


class GoodWeights:
    """Takes a snapshot every `period` steps, and keeps the best, in `file` too if there is one.

    A period is a whole number of episodes, since the loss may rise and fall within one.
    """

    def __init__(self, trainer: AbstractTrainer, meta: PyTree, file: Path | None):
        episode = max(x.calls_per_episode for x in trainer.named_estimators().values())
        self.calls_per_episode = episode
        self.period = episode * math.ceil(_MIN_PERIOD / episode)
        self._min_scored_steps = max(episode, _MIN_SCORED_STEPS)
        self._file = file
        self._recent_losses: collections.deque[float] = collections.deque(maxlen=self.period)
        self._pending: Snapshot | None = None  # The latest snapshot, which has no score yet.
        self._good: Snapshot | None = None
        self._first_loss = math.inf
        self._is_saved = True
        if file is not None and file.exists():
            self._load(file, meta)

    def observe(self, rows: list[MetricsRow], compiled: CompiledTrainer) -> None:
        """Records the steps just made. They must not go past the end of a period."""
        self._recent_losses.extend(map(_loss_of, rows))
        if self._pending is None or compiled.step % self.period == 0:
            self._score_pending(compiled.step)
            meta = hosts.fetch_to_host(compiled.state.meta)
            self._pending = Snapshot(meta, compiled.step, math.inf)

    def save(self) -> None:
        """Writes the good weights, if they have changed."""
        if self._file is not None and self._good is not None and not self._is_saved:
            notes = {"step": self._good.step, "loss": self._good.loss, "first": self._first_loss}
            save(self._file, self._good.meta, notes=notes)
            self._is_saved = True

    def find_deterioration(
        self, compiled: CompiledTrainer, read_metrics: Callable[[], Mapping[str, np.ndarray]]
    ) -> Deterioration | None:
        """A `Deterioration` if the last weights are far worse than the good ones, or else `None`.

        Every process must call this together. It leaves the state of `compiled` as it was.
        """
        self._score_pending(compiled.step)
        if len(self._recent_losses) < min(self.period, compiled.step) and hosts.is_leader():
            # The run resumed less than a period ago, so the recent losses come from its log.
            columns = {name: x[-self.period :].tolist() for name, x in read_metrics().items()}
            rows = (dict(zip(columns, x, strict=True)) for x in zip(*columns.values(), strict=True))
            self._recent_losses = collections.deque(map(_loss_of, rows), self.period)

        good = self._good
        recent = list(self._recent_losses)
        is_suspect = False
        if good is not None and recent:
            # The median would miss a rise in the very last steps.
            recent_loss = max(float(np.median(recent)), min(recent[-self._min_scored_steps :]))
            is_suspect = self._is_far_worse(recent_loss, good.loss)
        # The leader decides for every process, by sending the good weights or nothing.
        data = hosts.broadcast_bytes(encode_leaves(good.meta) if good and is_suspect else b"")
        if not data:
            return None

        state = hosts.fetch_to_host(compiled.state)
        step = compiled.step
        good_meta = decode_leaves(Path("the good weights"), data, state.meta, on_host=True)
        good_losses = self._losses_with(compiled, state, step, good_meta)
        last_losses = self._losses_with(compiled, state, step, state.meta)
        compiled.restore(state, step)

        good_loss = float(np.median(good_losses))
        last_loss = float(np.median(last_losses))
        # The interquartile range allows for noise.
        spread = float(np.ptp(np.percentile(np.nan_to_num(good_losses), [25, 75])))
        is_worse = last_loss == math.inf or self._is_far_worse(last_loss - spread, good_loss)
        (leader_agrees,) = hosts.max_over_hosts(int(is_worse and hosts.is_leader()))
        if not leader_agrees:
            return None
        return Deterioration(Snapshot(good_meta, good.step if good else 0, good_loss), last_loss)

    def _score_pending(self, step: int) -> None:
        """Scores the latest snapshot by the losses since it, and keeps it if it is the best.

        The score is their median, or the worst of the first few if that is lower. So a snapshot is
        not marked down because the weights went bad later in its period.
        """
        if self._pending is None or step == 0:
            return
        steps_since = step - self._pending.step
        if steps_since < min(self._min_scored_steps, step):
            return
        losses = list(self._recent_losses)[-steps_since:]
        loss = min(float(np.median(losses)), max(losses[: self._min_scored_steps]))
        best_loss = self._good.loss if self._good else math.inf
        if loss < best_loss:
            if self._good is None:
                self._first_loss = loss
            self._good = self._pending._replace(loss=loss)
            self._is_saved = False

    def _is_far_worse(self, loss: float, good: float) -> bool:
        progress = self._first_loss - good
        return loss - good > max(_RELATIVE_RISE * abs(good), _LOST_PROGRESS * progress)

    def _losses_with(
        self, compiled: CompiledTrainer, state: PyTree, step: int, meta: PyTree
    ) -> list[float]:
        """The losses of one period of steps from `state`, with the weights held at `meta`.

        An earlier period is run and discarded, so that the episodes under way have ended.
        """
        compiled.restore(state, step)
        losses = []
        for _ in range(2 * self.period):
            compiled.restore(dataclasses.replace(compiled.state, meta=meta), step)
            losses += map(_loss_of, compiled.advance(1))
        return losses[self.period :]

    def _load(self, file: Path, meta: PyTree) -> None:
        try:
            _, manifest = read_pair(file)
            weights = load(file, like=meta)
        except DamagedFile:
            return  # The next snapshot takes its place.
        if manifest is not None:
            self._good = Snapshot(weights, manifest.notes["step"], manifest.notes["loss"])
            self._first_loss = manifest.notes["first"]


def _loss_of(row: Mapping[str, float | int]) -> float:
    """A step's loss, or infinity if many problems diverged or none gave a loss.

    The logged loss covers only the problems that did not diverge, so it would flatter such a step.
    """
    has_failed = row.get("diverged", 0) > row["weight"] or not math.isfinite(row["loss"])
    return math.inf if has_failed or row["weight"] == 0 else float(row["loss"])
