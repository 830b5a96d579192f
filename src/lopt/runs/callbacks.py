"""Callbacks, which pass a run's metrics on to a tracker such as TensorBoard."""

import abc
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, final

from lopt._internal.checks import UserError, check_count


class AbstractCallback(abc.ABC):
    """Receives the settings, the metrics and the `meta` of a run. Only `log` is required.

    A callback is an ordinary Python object, outside the compiled step. Checking a recipe builds it
    too, so open files and connections in `start` and not in `__init__`. On several hosts, only
    process 0 calls it.

    ```python
    class PrintLoss(lopt.AbstractCallback):
        def log(self, step, metrics):
            print(step, metrics["loss"])

    lopt.run(trainer, meta, steps=100, callbacks=[PrintLoss()])
    ```

    **Attributes:**

    - `meta_every`: The steps between calls of `log_meta`.
    """

    meta_every: int = 100

    def start(self, folder: Path | None, step: int) -> None:  # noqa: B027
        """Called once, before the first step.

        **Arguments:**

        - `folder`: The run's folder, or `None` if it keeps nothing on disk.
        - `step`: The steps already taken, which is 0 unless the run resumes.
        """

    def log_settings(self, settings: Mapping[str, Any]) -> None:  # noqa: B027
        """Called once, after `start`.

        **Arguments:**

        - `settings`: Each of the run's settings by its dotted key, as `read_runs` gives them.
        """

    @abc.abstractmethod
    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called for every step in order, after the burst of steps that it was part of.

        **Arguments:**

        - `step`: The step, counted from 1. A run that resumes repeats those since its checkpoint.
        - `metrics`: The step's row of `metrics.jsonl`, by name. A value may be infinite or NaN.
        """

    def log_meta(self, step: int, meta: Any) -> None:  # noqa: B027
        """Called every `meta_every` steps and at the last, after `log`.

        **Arguments:**

        - `step`: The steps taken.
        - `meta`: What has been learned by then. It is a copy, which you may keep.
        """

    def close(self) -> None:  # noqa: B027
        """Called once when the run stops, whether it finished or not."""


def meta_periods(callbacks: Sequence[AbstractCallback]) -> list[tuple[AbstractCallback, int]]:
    """The callbacks that override `log_meta`, each with the steps between its calls."""
    overriding = [x for x in callbacks if type(x).log_meta is not AbstractCallback.log_meta]
    for callback in overriding:
        check_count("meta_every", callback.meta_every)
    return [(callback, callback.meta_every) for callback in overriding]


@final
class TensorBoard(AbstractCallback):
    """Writes every metric as a TensorBoard scalar. It needs the `tensorboard` extra.

    ```python
    lopt.run(trainer, meta, steps=100, folder="runs/mine", callbacks=[lopt.TensorBoard(every=10)])
    ```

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
        self._next_step_of: dict[str, int] = {}

    def start(self, folder: Path | None, step: int) -> None:
        from tensorboardX import SummaryWriter

        if self.folder:
            events = self.folder
        elif folder is not None:
            events = folder / "tensorboard"
        else:
            raise UserError("TensorBoard needs a `folder`, since the run has none.")
        # A resumed run repeats the steps since its checkpoint; the purge hides their first values.
        # The suffix keeps it from overwriting a file that was begun in the same second.
        count = len(list(Path(events).glob("*tfevents*")))
        self._writer = SummaryWriter(
            str(events),
            purge_step=step + 1 if count else None,
            flush_secs=5,
            filename_suffix=f".{count}",
        )
        self._next_step_of = {}

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            if name != "step" and step >= self._next_step_of.get(name, 0):
                self._writer.add_scalar(name, value, step)
                self._next_step_of[name] = step + self.every

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
