"""Sends a run's metrics to trackers."""

import abc
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any, final

from lopt._internal.checks import UserError, check_count


class AbstractCallback(abc.ABC):
    """Receives the metrics of a run. Only `log` is required.

    A callback is an ordinary Python object, outside the compiled step. Checking a recipe builds
    it too, so open files and connections in `start` and not in `__init__`.
    """

    def start(self, folder: Path | None, step: int) -> None:  # noqa: B027
        """Called once, before the first step.

        **Arguments:**

        - `folder`: The run's folder, or `None` if it keeps nothing on disk.
        - `step`: The steps already taken, which is 0 unless the run resumes.
        """

    @abc.abstractmethod
    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called with what goes to `metrics.jsonl`. A value may be infinite or NaN."""

    def close(self) -> None:  # noqa: B027
        """Called once when the run stops, whether it finished or not."""


@final
class TensorBoard(AbstractCallback):
    """Writes every metric as a TensorBoard scalar. It needs the `tensorboard` extra.

    **Arguments:**

    - `folder`: Where the events go. By default, `tensorboard/` in the run's folder.
    - `every`: Write each metric at most once in this many steps.
    """

    def __init__(self, folder: str | Path | None = None, *, every: int = 1):
        check_count("every", every)
        if importlib.util.find_spec("tensorboardX") is None:
            raise UserError(
                "TensorBoard needs the package tensorboardX: run `pip install tensorboardX`, or "
                "install lopt with its `tensorboard` extra."
            )
        self.folder, self.every = folder, every
        self._writer: Any = None
        self._due: dict[str, int] = {}

    def start(self, folder: Path | None, step: int) -> None:
        from tensorboardX import SummaryWriter

        if not (events := self.folder or (folder and folder / "tensorboard")):
            raise UserError("TensorBoard needs a `folder`, since the run has none.")
        events = Path(events)
        # A resumed run repeats the steps since its checkpoint; the purge hides their first values.
        # The suffix keeps it from overwriting a file that was begun in the same second.
        count = len(list(events.glob("*tfevents*")))
        self._writer = SummaryWriter(
            str(events),
            purge_step=step + 1 if count else None,
            flush_secs=5,
            filename_suffix=f".{count}",
        )
        self._due = {}

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if name != "step" and step >= self._due.get(name, 0):
                self._writer.add_scalar(name, value, step)
                self._due[name] = step + self.every

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
