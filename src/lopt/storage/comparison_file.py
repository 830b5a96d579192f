"""What a comparison found, and its file, `evaluation.json`.

A `ComparisonRecord` holds a `TaskResults` for each task, and that an `OptimizerResult` for each
optimizer. They hold plain numbers, so reading one needs no JAX. The names of their fields are the
keys of the file, and must not change.
"""

import dataclasses
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lopt._internal.atomic import write_atomically
from lopt._internal.checks import UserError, check_choice

FORMAT, VERSION = "lopt.evaluation", 2


@dataclass(frozen=True)
class TuningResult:
    """How a baseline's setting was chosen.

    **Attributes:**

    - `rate`: The first value of the setting, or `None` if that is no positive number.
    - `rates`, `scores`: The rates that were tried with the rest of the setting, and their scores.
        A score is NaN where some seed diverged.
    - `setting`: All that was chosen, by name.
    """

    description: str
    rate: float | None
    rates: list[float]
    scores: list[float]
    setting: dict[str, float | str]


@dataclass(frozen=True)
class OptimizerResult:
    """One optimizer on one task. Lists have one item per seed, and NaN for a seed that diverged.

    **Attributes:**

    - `tuning`: `None` for an optimizer that ran as it was given.
    - `mean_loss`, `final_loss`: The training loss over the whole run, and over its last tenth.
    - `valid`, `test`: The final model's `"loss"` and metrics on those splits, if the task has them.
    - `held_out_tuning`: How the setting that gave a baseline's `valid` and `test` was chosen. In a
        file of version 1 there is none, and its `test` is that of a setting for training loss.
    - `speed_up`, `speed_up_error`: The speed-up in steps, if it was asked for, and its standard
        error.
    - `steps_to_target`: `None` if it did not end at the task's target, or if a seed diverged.
    - `curves`: The training loss, averaged over the stretches that the comparison's `steps` name.
    """

    name: str
    tuning: TuningResult | None
    diverged: list[bool]
    mean_loss: list[float]
    final_loss: list[float]
    test: dict[str, list[float]]
    steps_to_target: int | None
    seconds_per_step: float
    curves: list[list[float]]
    valid: dict[str, list[float]]
    held_out_tuning: TuningResult | None
    speed_up: float | None
    speed_up_error: float

    def held_out_figures(self) -> dict[str, list[float]]:
        """`valid_NAME` and `test_NAME`; but none for a baseline that was tuned on training loss."""
        if self.tuning is not None and self.held_out_tuning is None:
            return {}
        splits = {"valid": self.valid, "test": self.test}
        return {f"{split}_{name}": x for split in splits for name, x in splits[split].items()}


@dataclass(frozen=True)
class TaskResults:
    """Every optimizer on one task.

    **Attributes:**

    - `reference`, `target`: The tuned baseline whose final loss is to be reached, and that loss.
        Both are `None` if there is no baseline that did not diverge.
    - `warnings`: What a reader must know to trust the figures.
    - `speed_up_reference`: The baseline that speed-ups are measured against, if they are.
    """

    name: str
    results: list[OptimizerResult]
    reference: str | None
    target: float | None
    warnings: list[str]
    speed_up_reference: str | None


@dataclass(frozen=True)
class ComparisonRecord:
    """Optimizers and tuned baselines on a set of tasks. `lopt.Comparison` describes the fields."""

    num_steps: int
    num_seeds: int
    seed: int
    measure: str
    steps: list[float]
    tasks: list[TaskResults]

    def write_json(self, path: Path) -> None:
        """Writes strict JSON, in which `null` stands for a number that is not finite."""
        data = {"format": FORMAT, "version": VERSION} | _without_nan(dataclasses.asdict(self))
        write_atomically(path, json.dumps(data, allow_nan=False).encode() + b"\n")

    @classmethod
    def load(cls, path: Path) -> "ComparisonRecord":
        """Reads what `write_json` wrote."""
        try:
            data = json.loads(path.read_bytes())
            if data["format"] != FORMAT:
                raise ValueError(f"its format is {data['format']!r}")
            version = int(data["version"])
            if version <= VERSION:
                return cls(**vars(_parse_comparison(data)))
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


def _parse_comparison(data: dict[str, Any]) -> ComparisonRecord:
    """Converts and checks every field, so that a damaged file fails here and not in a plot."""
    steps = _parse_numbers(data["steps"])
    num_seeds = int(data["num_seeds"])
    tasks = [
        TaskResults(
            str(task["name"]),
            [_parse_result(result, num_seeds, len(steps)) for result in task["results"]],
            _parse_optional(str, task["reference"]),
            _parse_optional(float, task["target"]),
            [str(warning) for warning in task["warnings"]],
            _parse_optional(str, task.get("speed_up_reference")),
        )
        for task in data["tasks"]
    ]
    check_choice("measure", data["measure"], ["mean", "final", "valid"])
    return ComparisonRecord(
        num_steps=int(data["num_steps"]),
        num_seeds=num_seeds,
        seed=int(data["seed"]),
        measure=str(data["measure"]),
        steps=steps,
        tasks=tasks,
    )


def _parse_result(data: dict[str, Any], num_seeds: int, num_points: int) -> OptimizerResult:
    """Parses one optimizer's result. The fields read with `get` are those that version 1 lacks."""

    def by_name(figures: dict[str, Any]) -> dict[str, list[float]]:
        return {name: _parse_numbers(values, num_seeds) for name, values in figures.items()}

    return OptimizerResult(
        str(data["name"]),
        _parse_optional(_parse_tuning, data["tuning"]),
        [bool(flag) for flag in _parse_numbers(data["diverged"], num_seeds)],
        _parse_numbers(data["mean_loss"], num_seeds),
        _parse_numbers(data["final_loss"], num_seeds),
        by_name(data["test"]),
        _parse_optional(int, data["steps_to_target"]),
        float(data["seconds_per_step"]),
        [_parse_numbers(data["curves"][seed], num_points) for seed in range(len(data["curves"]))],
        by_name(data.get("valid", {})),
        _parse_optional(_parse_tuning, data.get("held_out_tuning")),
        _parse_optional(float, data.get("speed_up")),
        _parse_numbers([data.get("speed_up_error")])[0],
    )


def _parse_tuning(data: dict[str, Any]) -> TuningResult:
    rate = _parse_optional(float, data["rate"])
    rates = _parse_numbers(data["rates"])
    scores = _parse_numbers(data["scores"], len(rates))
    setting = data.get("setting", {"rate": rate})
    setting = {name: x if isinstance(x, str) else float(x) for name, x in setting.items()}
    return TuningResult(str(data["description"]), rate, rates, scores, setting)


def _parse_optional(parse: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else parse(value)


def _parse_numbers(values: Any, count: int | None = None) -> list[float]:
    """A list of floats, with NaN for `null`. It must have `count` items, if that is given."""
    if count is not None and len(values) != count:
        raise ValueError(f"expected {count} numbers, found {len(values)}")
    return [math.nan if value is None else float(value) for value in values]
