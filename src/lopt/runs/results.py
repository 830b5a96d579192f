"""What a comparison found, and its file. Reading one needs no JAX."""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lopt.atomic import write_atomically
from lopt.errors import UserError

FORMAT, VERSION = "lopt.evaluation", 1


@dataclass(frozen=True)
class Tuning:
    """How a baseline's rate was chosen. A score is NaN where some seed diverged."""

    description: str
    rate: float
    rates: list[float]
    scores: list[float]


@dataclass(frozen=True)
class Result:
    """One optimizer on one task. Lists have one item per seed, and NaN for a seed that diverged.

    **Attributes:**

    - `tuning`: `None` for an optimizer that ran as it was given.
    - `mean_loss`, `final_loss`: The training loss over the whole run, and over its last tenth.
    - `test`: The final model's `"loss"` and metrics on the test split, if the task has one.
    - `steps_to_target`: `None` if it did not end at the task's target, or if a seed diverged.
    - `curves`: The training loss, averaged over the stretches that the comparison's `steps` name.
    """

    name: str
    tuning: Tuning | None
    diverged: list[bool]
    mean_loss: list[float]
    final_loss: list[float]
    test: dict[str, list[float]]
    steps_to_target: int | None
    seconds_per_step: float
    curves: list[list[float]]


@dataclass(frozen=True)
class TaskResults:
    """Every optimizer on one task.

    **Attributes:**

    - `reference`, `target`: The tuned baseline whose final loss is to be reached, and that loss.
        Both are `None` if there is no baseline whose every seed held.
    - `warnings`: What a reader must know to trust the figures.
    """

    name: str
    results: list[Result]
    reference: str | None
    target: float | None
    warnings: list[str]


@dataclass(frozen=True)
class Comparison:
    """Optimizers and tuned baselines on a set of tasks.

    **Attributes:**

    - `measure`: Whether the baselines' rates minimise the `"mean"` or the `"final"` loss.
    - `steps`: The middle step of each point of the curves.
    """

    num_steps: int
    num_seeds: int
    seed: int
    measure: str
    steps: list[float]
    tasks: list[TaskResults]

    def save(self, path: Path) -> None:
        """Writes strict JSON, in which `null` stands for a number that is not finite."""
        data = {"format": FORMAT, "version": VERSION} | _without_nan(dataclasses.asdict(self))
        write_atomically(path, json.dumps(data, allow_nan=False).encode() + b"\n")

    @staticmethod
    def load(path: Path) -> "Comparison":
        """Reads what `save` wrote."""
        try:
            data = json.loads(path.read_bytes())
            if data["format"] != FORMAT:
                raise ValueError(f"its format is {data['format']!r}")
            if (version := int(data["version"])) <= VERSION:
                return _comparison(data)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise UserError(
                f"{path} is damaged, or was not written by lopt ({type(error).__name__}: {error}). "
                "`lopt evaluate` makes a new one."
            ) from error
        raise UserError(
            f"{path} has format version {version}, newer than this lopt's {VERSION}. Upgrade lopt "
            "to read it."
        )


def _without_nan(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _without_nan(value) for name, value in data.items()}
    if isinstance(data, list):
        return [_without_nan(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def _comparison(data: dict[str, Any]) -> Comparison:
    counts = (int(data[name]) for name in ("num_steps", "num_seeds", "seed"))
    steps = _numbers(data["steps"])
    shape = int(data["num_seeds"]), len(steps)
    tasks = [
        TaskResults(
            str(task["name"]),
            [_result(result, *shape) for result in task["results"]],
            None if task["reference"] is None else str(task["reference"]),
            None if task["target"] is None else float(task["target"]),
            [str(warning) for warning in task["warnings"]],
        )
        for task in data["tasks"]
    ]
    return Comparison(*counts, measure=str(data["measure"]), steps=steps, tasks=tasks)


def _result(data: dict[str, Any], num_seeds: int, num_points: int) -> Result:
    if (tuning := data["tuning"]) is not None:
        rates = _numbers(tuning["rates"])
        scores = _numbers(tuning["scores"], len(rates))
        tuning = Tuning(str(tuning["description"]), float(tuning["rate"]), rates, scores)
    return Result(
        str(data["name"]),
        tuning,
        [bool(flag) for flag in _numbers(data["diverged"], num_seeds)],
        _numbers(data["mean_loss"], num_seeds),
        _numbers(data["final_loss"], num_seeds),
        {name: _numbers(values, num_seeds) for name, values in data["test"].items()},
        None if data["steps_to_target"] is None else int(data["steps_to_target"]),
        float(data["seconds_per_step"]),
        [_numbers(data["curves"][seed], num_points) for seed in range(len(data["curves"]))],
    )


def _numbers(values: Any, count: int | None = None) -> list[float]:
    if count is not None and len(values) != count:
        raise ValueError(f"expected {count} numbers, found {len(values)}")
    return [math.nan if value is None else float(value) for value in values]
