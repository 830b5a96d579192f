"""`lopt report`."""

from pathlib import Path
from typing import Annotated

import typer

from lopt.cli.common import plain_errors
from lopt.errors import UserError
from lopt.runs.files import EVALUATION, RECORD, REPORT


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN", help="Folders of runs or of evaluations.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The page to write. By default report.html: in the run, or here for several.",
        ),
    ] = None,
) -> None:
    """Write one self-contained HTML page about one or several runs."""
    with plain_errors():
        from lopt.runs.report import is_report, write_report

        in_a_run = any(Path(name).exists() for name in (RECORD, EVALUATION))
        if out is None and len(runs) > 1 and in_a_run and Path(REPORT).exists():
            raise UserError(f"{REPORT} here is this folder's own. Name another with `--out`.")
        out = out or (runs[0] / REPORT if len(runs) == 1 else Path(REPORT))
        if out.is_dir():
            raise UserError(f"{out} is a folder. Give `--out` a file, such as {out / REPORT}.")
        if out.exists() and not is_report(out):
            raise UserError(f"{out} exists and is not a report of lopt's. Choose another `--out`.")
        write_report(runs, out)
    typer.echo(f"Wrote {typer.format_filename(out)}")
