"""What `compare` returns: the record of a comparison, which can show and save itself."""

from pathlib import Path
from typing import Any, final

from lopt._internal.atomic import write_atomically
from lopt._internal.checks import UserError
from lopt.reports.findings import print_comparison
from lopt.reports.page import check_may_replace, render, write_page
from lopt.reports.table import as_text
from lopt.storage.comparison_file import ComparisonRecord
from lopt.storage.run_files import EVALUATION, PLOT, REPORT, RunRecord, check_is_free, read_records


@final
class Comparison(ComparisonRecord):
    """What `compare` returns: optimizers and tuned baselines, on a set of tasks.

    It prints as the table of `lopt evaluate`, and in a notebook it shows the curves as well.

    ```python
    comparison = lopt.compare(lopt.pretrained(), lopt.tasks.Quadratics(10), num_steps=100)
    print(comparison)
    comparison.save("comparison.html")
    frame = pandas.DataFrame(comparison.rows())
    ```

    "Steps to target" is the first step from which the smoothed loss stays at or below the target.
    The smoothing is a mean over the seeds, and over the last tenth of the steps so far. "Time to
    target" multiplies that by the time of one step on one device, without compiling.

    A seed has diverged if its loss was ever not finite, or ends over ten times the largest first
    loss. An optimizer's losses are then those of its other seeds, it is never marked best, and it
    reaches no target.

    **Attributes:**

    - `num_steps`, `num_seeds`, `seed`, `measure`: As they were given to `compare`.
    - `steps`: The middle step of each point of the curves.
    - `tasks`: Each task's results, with the fields of `evaluation.json`.
    """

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
        path = Path(path)
        if path.suffix.lower() == ".html":
            check_may_replace(path)
            write_page([RunRecord(path.stem, comparison=self)], path)
            return path
        if path.suffix[1:].isalpha():
            raise UserError(
                f"A comparison cannot be saved as a {path.suffix} file. Give a name that ends in "
                f".html, or a folder, which also gets {PLOT} and {EVALUATION}."
            )
        check_is_free(path)
        path.mkdir(parents=True, exist_ok=True)
        self.write_figures(path)
        write_page(read_records([path]), path / REPORT)
        return path / REPORT

    def __repr__(self) -> str:
        return as_text(lambda console: print_comparison(self, console))

    def _repr_html_(self) -> str:
        return render("comparison.html", comparison=self)

    def write_figures(self, folder: Path) -> None:
        """Writes `evaluation.json` and `curves.png` in a folder, over any that are there."""
        from lopt.reports.plots import comparison_png  # Matplotlib is slow to import.

        self.write_json(folder / EVALUATION)
        write_atomically(folder / PLOT, comparison_png(self))
