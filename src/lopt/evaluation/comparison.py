"""Compares optimizers with baselines that were tuned on other seeds.

`Evaluation` checks the settings before any work is done, so that a recipe can refuse them before it
meta-trains. `task_comparison.py` then does the work, a task at a time.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, final

import numpy as np
from jax.stages import Traced
from rich.console import Console
from rich.text import Text

from lopt._internal.cache import compilation_cache
from lopt._internal.checks import UserError, check_choice, check_count, check_positive
from lopt.evaluation.baselines import BASELINES, Baseline
from lopt.evaluation.results import Comparison
from lopt.evaluation.seeds import check_measure
from lopt.evaluation.summaries import thin_curves
from lopt.evaluation.task_comparison import (
    AnyBaseline,
    Protocol,
    TaskComparison,
)
from lopt.optimizers.optax_bridge import AnyOptimizer, FromOptax, as_optimizer
from lopt.reports.table import printable
from lopt.tasks.task import AbstractTaskFamily

_Tasks = AbstractTaskFamily | Sequence[AbstractTaskFamily] | Mapping[str, AbstractTaskFamily]
_ShowStage = Callable[[str], object]


@compilation_cache()
def compare(
    optimizers: AnyOptimizer | Mapping[str, AnyOptimizer],
    tasks: _Tasks,
    *,
    num_steps: int,
    num_seeds: int = 8,
    baselines: Sequence[str | Baseline] = ("sgd", "adam", "adamw", "muon"),
    measure: Literal["mean", "final", "valid"] = "mean",
    rates: Sequence[float | int] | None = None,
    refine: int = 2,
    reference: str | None = None,
    speed_up: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Comparison:
    """Compares optimizers with tuned baselines, as `lopt evaluate` does.

    Each baseline is tuned for each task. Its held-out figures are always those of the setting that
    did best on the validation split. All the optimizers then train the same tasks, from
    the same models and on the same batches, with seeds that the tuning has not seen.

    ```python
    comparison = lopt.compare({"mine": result.meta}, {"digits": task}, num_steps=100)
    print(comparison)
    comparison.save("report.html")
    ```

    | Baseline | Tuned besides the rate |
    |---|---|
    | `sgd`, with momentum 0.9 | clipping, the decay's length, an L2 penalty |
    | `adam` | clipping, the decay's length, `b2` |
    | `adamw`, `muon`, `soap`, `prodigy` | those, and weight decay |
    | `schedule-free`, which has no decay | clipping, `b2`, weight decay |
    | `kfac`, for tasks with `predict` | the decay's length, and a damping from 0.001 to 1 |

    - The rates are half a decade apart, from 1e-4 to 10; for `sgd` from 1e-5, and for `prodigy`
      from 0.1. If the best is at an edge, the search goes on for up to six decades.
    - The rate warms up over a twentieth of the run, and then falls linearly to zero, over all of
      the rest or over its last 30%. The gradient's norm is cut to 1, or is not cut. `b2` is 0.999
      or 0.95, and for `soap` also 0.98.
    - Weight decay is tried only for held-out loss: 0, and decades from 0.01 to 10, or for `sgd`
      from 1e-4 to 0.1. It spares biases and gains, except in `prodigy` and `schedule-free`.
    - `muon` takes stacked layers apart. It gives embeddings, the output layer, biases and norms to
      Nesterov Adam at the same rate, with `consistent_rms=0.2`.
    - `schedule-free` is scored on held-out data by its average, but its training losses are those
      of the points where it takes gradients.
    - `kfac` has momentum 0.9, a norm constraint of 0.01 and no burn-in. The task's `l2` is added to
      its damping; under `Rescaled(per_tensor=True)`, that is the tensors' geometric mean.

    The search tries every rate, and then changes one other setting at a time, following the rate to
    its best for each value. That makes about 25 runs for training loss and as many for held-out
    loss, from one compilation. A setting at which any seed diverges cannot win.

    For a speed-up, log steps are interpolated in log loss. So one outside 0.5 to 2 is an
    extrapolation, and it is clipped to between 0.1 and 10. A loss that the baseline does not
    approach with more steps scores 10. The loss is held out if the task has a validation split, and
    is otherwise the final training loss.

    **Arguments:**

    - `optimizers`: A learned optimizer or one of optax's, or several by name. They are not tuned.
    - `tasks`: A task or a family, a list of them, or a dictionary that names them.
    - `num_steps`, `num_seeds`: The length and the number of the runs, in tuning too.
    - `baselines`: Any of `"sgd"`, `"adam"`, `"adamw"`, `"muon"`, `"soap"`, `"schedule-free"`,
        `"prodigy"` and `"kfac"`, and any `Baseline`s of your own.
    - `measure`: What the optimizers are judged by: the training loss over the whole run (`"mean"`)
        or over its last tenth (`"final"`), or the final model's held-out loss (`"valid"`). The best
        setting for one is seldom the best for another.
    - `rates`: The rates for all the built-in baselines, in place of their own.
    - `refine`: How many rounds of closer search follow the grid, as for `tune`.
    - `reference`: The baseline whose final loss is the target. By default, the lowest.
    - `speed_up`: Whether to measure how many times as many steps the best baseline needs. That
        baseline is then tuned again for half and for twice the steps.
    - `seed`: Chooses the seeds. A recipe's own `seed` does not, so that runs stay comparable.
    - `progress`: Whether to say, on standard error, what is being run.

    **Returns:**

    A `Comparison`. Nothing is written until its `save` is called.
    """
    if not isinstance(optimizers, Mapping):
        is_native = not isinstance(as_optimizer(optimizers), FromOptax)
        optimizers = {type(optimizers).__name__ if is_native else "optax": optimizers}
    evaluation = Evaluation(
        name_tasks(tasks),
        num_steps,
        num_seeds,
        baselines,
        measure=measure,
        rates=rates,
        refine=refine,
        reference=reference,
        speed_up=speed_up,
        seed=seed,
    )
    with showing_stages() if progress else nullcontext() as show:
        return evaluation.compare(optimizers, show)


def name_tasks(tasks: _Tasks) -> dict[str, AbstractTaskFamily]:
    """Keeps the names of a mapping. Other tasks are named by class, and numbered if they clash."""
    if not isinstance(tasks, Mapping):
        listed = tasks if isinstance(tasks, Sequence) else [tasks]
        kinds = [type(task).__name__ for task in listed]
        counts = Counter(kinds)
        numbers = Counter[str]()
        tasks = {}
        for kind, task in zip(kinds, listed, strict=True):
            numbers[kind] += 1
            name = kind if counts[kind] == 1 else f"{kind} {numbers[kind]}"
            tasks[name] = task
    if not tasks or not all(isinstance(task, AbstractTaskFamily) for task in tasks.values()):
        kinds = [type(task).__name__ for task in tasks.values()]
        raise ValueError(f"`tasks` must be one or more tasks or task families, got {kinds}.")
    return dict(tasks)


@contextmanager
def showing_stages() -> Iterator[_ShowStage]:
    """Shows what a comparison is running: on one line of a terminal, or else a line for each."""
    console = Console(stderr=True, force_jupyter=False)
    # A notebook forces colour, which Rich takes for a terminal, but it cannot move the cursor.
    if sys.stderr.isatty() and console.is_interactive:
        with console.status("") as status:
            yield lambda text: status.update(Text(printable(text)))
    else:
        yield lambda text: print(printable(text), file=sys.stderr)


@final
class Evaluation:
    """The checked settings of a comparison, as `compare` or `[evaluation]` gives them.

    It keeps its baselines' runs, so that the runs of a sweep that share it tune them only once.
    """

    def __init__(
        self,
        tasks: Sequence[AbstractTaskFamily] | Mapping[str, AbstractTaskFamily],
        num_steps: int,
        num_seeds: int = 8,
        baselines: Sequence[str | Baseline] = ("adamw",),
        *,
        measure: Literal["mean", "final", "valid"] = "mean",
        rates: Sequence[float | int] | None = None,
        refine: int = 2,
        reference: str | None = None,
        speed_up: bool = False,
        seed: int = 0,
    ):
        check_count("num_steps", num_steps)
        check_count("num_seeds", num_seeds)
        check_count("refine", refine, 0)
        check_count("seed", seed, 0)
        self.tasks = name_tasks(tasks)
        check_measure(measure, self.tasks)
        found = _find_baselines(baselines)
        if reference is not None:
            key = _match_choice(reference, found)
            check_choice("reference", key, found)
            reference = found[key].name
        if speed_up and not found:
            raise ValueError("`speed_up` is measured against a baseline, and there is none.")
        if rates is not None and len(rates) == 0:
            raise ValueError("`rates` is empty. Leave it out for each baseline's own grid.")
        if rates is not None:
            for rate in rates:
                check_positive("rates", rate)
            rates = sorted({float(rate) for rate in rates})
        self.protocol = Protocol(
            num_steps,
            num_seeds,
            [*found.values()],
            measure,
            rates,
            refine,
            reference,
            speed_up,
            seed,
        )
        self._comparisons: list[TaskComparison] = []

    def trace(
        self, optimizers: Mapping[str, AnyOptimizer], devices: Sequence[Any] | None = None
    ) -> list[Traced]:
        """Traces the programs of a comparison, and so raises if it could not be made."""
        self._comparisons = self._comparisons or [
            TaskComparison(name, task, self.protocol, devices) for name, task in self.tasks.items()
        ]
        return [x for comparison in self._comparisons for x in comparison.trace(optimizers)]

    def compare(
        self,
        optimizers: Mapping[str, AnyOptimizer],
        progress: _ShowStage | None = None,
        devices: Sequence[Any] | None = None,
    ) -> Comparison:
        """Runs `optimizers` untuned, and tunes and runs the baselines, on every task.

        `progress` is called with a line of text as each stage begins.
        """
        protocol = self.protocol
        if not optimizers and not protocol.baselines:
            raise UserError("There is nothing to compare: no optimizers and no baselines.")
        taken = {baseline.name for baseline in protocol.baselines}
        optimizers = {
            f"{name} (given)" if name in taken else name: optimizer
            for name, optimizer in optimizers.items()
        }
        # Trace every task first, so that an error in one is raised before the others are run.
        self.trace(optimizers, devices)
        show = progress or (lambda _: None)
        results = [comparison.compare(optimizers, show) for comparison in self._comparisons]
        # Thinning the step numbers like a curve gives the middle step of each of its points.
        step_numbers = np.arange(protocol.num_steps, dtype=float)
        [steps] = thin_curves(step_numbers[None])
        return Comparison(
            protocol.num_steps, protocol.num_seeds, protocol.seed, protocol.measure, steps, results
        )


def _find_baselines(given: Any) -> dict[str, AnyBaseline]:
    """The baselines, by the names that the user knows them by."""
    found: dict[str, AnyBaseline] = {}
    listed = [given] if isinstance(given, str | Baseline) else given
    for baseline in listed:
        if isinstance(baseline, Baseline):
            key = baseline.name
        else:
            key = _match_choice(baseline, BASELINES)
            check_choice("baselines", key, BASELINES)
            baseline = BASELINES[key]
        for other_key, other in found.items():
            if other is not baseline and (other_key == key or other.name == baseline.name):
                raise ValueError(f"`baselines` has two that are called {key!r}. Rename your own.")
        found[key] = baseline
    return found


def _match_choice(name: Any, choices: Iterable[str]) -> Any:
    """The choice that matches `name`, ignoring case, hyphens, underscores and spaces.

    If none does, it returns `name`, so that the caller's error can quote it.
    """

    def normalise(text: Any) -> str:
        return re.sub(r"[-_ ]", "", str(text).lower())

    return next((choice for choice in choices if normalise(choice) == normalise(name)), name)
