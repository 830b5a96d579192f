"""What a comparison found, and its file, `evaluation.json`.

A `Comparison` holds a `TaskResults` for each task, and that an `OptimizerResult` for each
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


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns: optimizers and tuned baselines, on a set of tasks.

    It prints as the table of `lopt evaluate`, and in a notebook it shows the curves as well.

    ```python
    comparison = lopt.compare(lopt.pretrained(), lopt.tasks.Quadratics(10), num_steps=100)
    print(comparison)
    comparison.save("comparison.html")
    frame = pandas.DataFrame(comparison.rows())
    ```

    **Attributes:**

    - `num_steps`, `num_seeds`, `seed`, `measure`: As they were given to `compare`.
    - `steps`: The middle step of each point of the curves.
    - `tasks`: Each task's results, with the fields of `evaluation.json`.
    """

    num_steps: int
    num_seeds: int
    seed: int
    measure: str
    steps: list[float]
    tasks: list[TaskResults]

    def rows(self) -> list[dict[str, Any]]:
        """The figures, with a row for each task, optimizer and seed, for `pandas.DataFrame`.

        **Returns:**

        Dictionaries of `task`, `optimizer`, `seed`, `diverged`, `mean_loss`, `final_loss`, and
        `valid_NAME` and `test_NAME` for the held-out loss and each metric. The losses of a seed
        that diverged are NaN. An optimizer's seeds share `steps_to_target`, `seconds_per_step` and
        `speed_up`. A baseline has a `tuned_rate` and a `tuned_setting`, and its held-out figures
        are from its `held_out_setting`.
        """
        return [
            {
                "task": task.name,
                "optimizer": result.name,
                "seed": seed,
                "tuned_rate": result.tuning.rate if result.tuning else None,
                "tuned_setting": result.tuning and dict(result.tuning.setting),
                "held_out_setting": result.held_out_tuning and dict(result.held_out_tuning.setting),
                "diverged": result.diverged[seed],
                "mean_loss": result.mean_loss[seed],
                "final_loss": result.final_loss[seed],
                **{name: values[seed] for name, values in result.held_out_figures().items()},
                "steps_to_target": result.steps_to_target,
                "seconds_per_step": result.seconds_per_step,
                "speed_up": result.speed_up,
            }
            for task in self.tasks
            for result in task.results
            for seed in range(self.num_seeds)
        ]

    def save(self, path: str | Path) -> Path:
        """Saves the report.

        **Arguments:**

        - `path`: A file that ends in `.html`, for the page alone. Or a new or empty folder, for the
            page, the figures and a plot; `lopt.report` can then put it beside other runs.

        **Returns:**

        The path of the page.
        """
        from lopt.reports import page, run_files

        if (path := Path(path)).suffix.lower() == ".html":
            page.check_may_replace(path)
            page.write_page([run_files.RunRecord(path.stem, comparison=self)], path)
            return path
        if path.suffix[1:].isalpha():
            raise UserError(
                f"A comparison cannot be saved as a {path.suffix} file. Give a name that ends in "
                f".html, or a folder, which also gets {run_files.PLOT} and {run_files.EVALUATION}."
            )
        run_files.check_is_free(path)
        path.mkdir(parents=True, exist_ok=True)
        self.write_figures(path)
        return page.report(path)

    def __repr__(self) -> str:
        from lopt.reports.findings import print_comparison
        from lopt.reports.table import as_text

        return as_text(lambda console: print_comparison(self, console))

    def _repr_html_(self) -> str:
        from lopt.reports.page import render

        return render("comparison.html", comparison=self)

    def write_figures(self, folder: Path) -> None:
        """Writes `evaluation.json` and `curves.png` in a folder, over any that are there."""
        from lopt.reports.plots import comparison_png
        from lopt.reports.run_files import EVALUATION, PLOT

        self.write_json(folder / EVALUATION)
        write_atomically(folder / PLOT, comparison_png(self))

    def write_json(self, path: Path) -> None:
        """Writes strict JSON, in which `null` stands for a number that is not finite."""
        data = {"format": FORMAT, "version": VERSION} | _without_nan(dataclasses.asdict(self))
        write_atomically(path, json.dumps(data, allow_nan=False).encode() + b"\n")

    @staticmethod
    def load(path: Path) -> "Comparison":
        """Reads what `write_json` wrote."""
        try:
            data = json.loads(path.read_bytes())
            if data["format"] != FORMAT:
                raise ValueError(f"its format is {data['format']!r}")
            if (version := int(data["version"])) <= VERSION:
                return _parse_comparison(data)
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


def _parse_comparison(data: dict[str, Any]) -> Comparison:
    """Converts and checks every field, so that a damaged file fails here and not in a plot."""
    counts = (int(data[name]) for name in ("num_steps", "num_seeds", "seed"))
    steps = _parse_numbers(data["steps"])
    shape = int(data["num_seeds"]), len(steps)
    tasks = [
        TaskResults(
            str(task["name"]),
            [_parse_result(result, *shape) for result in task["results"]],
            _parse_optional(str, task["reference"]),
            _parse_optional(float, task["target"]),
            [str(warning) for warning in task["warnings"]],
            _parse_optional(str, task.get("speed_up_reference")),
        )
        for task in data["tasks"]
    ]
    check_choice("measure", data["measure"], ["mean", "final", "valid"])
    return Comparison(*counts, measure=str(data["measure"]), steps=steps, tasks=tasks)


def _parse_result(data: dict[str, Any], num_seeds: int, num_points: int) -> OptimizerResult:
    """The fields that are read with `get` are those that version 1 lacks."""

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
    rate, rates = _parse_optional(float, data["rate"]), _parse_numbers(data["rates"])
    scores, setting = (
        _parse_numbers(data["scores"], len(rates)),
        data.get("setting", {"rate": rate}),
    )
    setting = {name: x if isinstance(x, str) else float(x) for name, x in setting.items()}
    return TuningResult(str(data["description"]), rate, rates, scores, setting)


def _parse_optional(parse: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else parse(value)


def _parse_numbers(values: Any, count: int | None = None) -> list[float]:
    """A list of floats, with NaN for `null`. It must have `count` items, if that is given."""
    if count is not None and len(values) != count:
        raise ValueError(f"expected {count} numbers, found {len(values)}")
    return [math.nan if value is None else float(value) for value in values]
