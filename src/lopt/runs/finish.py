"""The end of a run: its comparison, plot and report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtyping import PyTree

from lopt.atomic import write_atomically
from lopt.optimizers.optax_bridge import FromOptax
from lopt.runs.files import EVALUATION, PLOT, REPORT
from lopt.runs.job import Job
from lopt.runs.keeping import keep_copies
from lopt.runs.report import write_report
from lopt.runs.results import Comparison


def finish_run(job: Job, meta: PyTree, folder: Path, devices: Sequence[Any]) -> Comparison | None:
    """Compares `meta` with the job's baselines, if it has an evaluation, and writes the report."""
    comparison = None
    if job.evaluation is not None:
        name = job.name if isinstance(meta, FromOptax) else type(meta).__name__
        comparison = job.evaluation.compare({name: meta}, devices=devices)
        keep_copies(folder, [EVALUATION, PLOT], job.steps)
        save_comparison(comparison, folder)
    write_report([folder], folder / REPORT)
    return comparison


def save_comparison(comparison: Comparison, folder: Path) -> None:
    """Writes the figures, and a plot of the curves."""
    comparison.save(folder / EVALUATION)
    from lopt.runs.plots import comparison_png

    write_atomically(folder / PLOT, comparison_png(comparison))
