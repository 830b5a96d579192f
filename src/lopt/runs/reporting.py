"""Reads the folders of runs or of a sweep, and writes their HTML report. It imports no JAX."""

from collections.abc import Sequence
from pathlib import Path

from lopt._internal.checks import UserError
from lopt.reports.page import check_may_replace, write_page, write_sweep_page
from lopt.reports.sweep_results import SweepResults
from lopt.storage.run_files import EVALUATION, RECORD, REPORT, read_records
from lopt.storage.run_rows import sweep_rows
from lopt.storage.sweep_files import SWEEP, SweepRecord


def report(folders: str | Path | Sequence[str | Path], out: str | Path | None = None) -> Path:
    """Writes one self-contained HTML page about one or several runs, as `lopt report` does.

    ```python
    page = lopt.report(["runs/a", "runs/b"], out="both.html")
    ```

    **Arguments:**

    - `folders`: The folder of a run or of a saved comparison, or several; or that of one sweep.
        A run may still be going.
    - `out`: The page to write. By default it is `report.html`: in the folder if there is one, and
        otherwise in the working directory. It replaces no file but an earlier report.

    **Returns:**

    The path of the page.
    """
    paths = [Path(folders)] if isinstance(folders, str | Path) else list(map(Path, folders))
    if not paths:
        raise UserError("`folders` is empty: there is nothing to report on.")
    in_a_run = any(Path(name).exists() for name in (RECORD, EVALUATION))
    if out is None and len(paths) > 1 and in_a_run and Path(REPORT).exists():
        raise UserError(f"{REPORT} here is this folder's own. Name another file (`--out`).")
    default = paths[0] / REPORT if len(paths) == 1 else REPORT
    out = Path(out or default)
    check_may_replace(out)
    write_report(paths, out)
    return out


def write_report(folders: Sequence[Path], path: Path) -> None:
    """Writes the page about some runs' folders or one sweep's, over whatever is at `path`."""
    if len(folders) == 1 and (folders[0] / SWEEP).exists():
        write_sweep_page(read_sweep(folders[0]), path)
    else:
        write_page(read_records(folders), path)


def read_sweep(folder: Path) -> SweepResults:
    """The results in a sweep's folder, as they are now."""
    record = SweepRecord.read(folder)
    return SweepResults(folder, record, sweep_rows(folder, record))
