"""The HTML report: one page about one or several runs, or about a sweep.

Its plots are embedded and it holds no script, so the one file can be sent on and opened anywhere.
Jinja and matplotlib are imported only when a page is drawn, since they are slow to import.
"""

import base64
from collections.abc import Sequence
from pathlib import Path

from lopt._internal.atomic import write_atomically
from lopt._internal.checks import UserError
from lopt.storage.run_files import REPORT, RunRecord


def check_may_replace(path: Path) -> None:
    """Refuses to write a page over anything but an earlier report."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file, such as {path / REPORT}.")
    if path.exists() and not _is_report(path):
        raise UserError(f"{path} exists and is not a report of lopt's. Name another file.")


def write_sweep_page(sweep: object, path: Path) -> None:
    """Writes the page about a `SweepResults`."""
    _write_html(render("sweep.html", sweep=sweep), path)


def write_page(records: Sequence[RunRecord], path: Path) -> None:
    """Writes the page about some runs. It holds no script and loads nothing."""
    from lopt.reports import plots

    trained = [record for record in records if record.rows]
    is_fit = all(record.is_fit for record in trained)
    x_label = "Step" if is_fit else "Outer step"
    charts = []
    for metric, title in _chart_titles(trained, is_fit).items():
        series = {record.name: record.series(metric) for record in records}
        charts.append((title, plots.metric_svg(title, x_label, series)))
    _write_html(render("report.html", records=records, is_fit=is_fit, charts=charts), path)


def _write_html(page: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page.encode(errors="replace"))


def render(template: str, **values: object) -> str:
    """Fills in a template. Every value is escaped, so users' text stays text."""
    import jinja2

    from lopt.reports import findings, plots, table

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lopt.reports", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": table.printable, "svg_address": _svg_address}
    return environment.get_template(template).render(findings=findings, plots=plots, **values)


def _is_report(path: Path) -> bool:
    """Whether a file is one that `write_page` wrote, and so may be replaced."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b'<meta name="generator" content="lopt">' in file.read(256)


def _chart_titles(records: Sequence[RunRecord], is_fit: bool) -> dict[str, str]:
    """The metrics that get a chart, with their titles."""
    # A dictionary serves as a set that keeps the order in which the metrics were logged.
    logged = {name: None for record in records for row in record.rows for name in row}
    titles = {
        "loss": "Training loss" if is_fit else "Meta-loss",
        "validation/loss": "Validation score",
        "grad_norm": "Norm of the meta-gradient",
    }
    estimators = [name.removesuffix("/best_loss") for name in logged if name.endswith("/best_loss")]
    if len(estimators) > 1:
        titles |= {f"{name}/loss": f"Meta-loss of estimator {name}" for name in estimators}
    members = sorted(name.removesuffix("/was_run") for name in logged if name.endswith("/was_run"))
    titles |= {f"{name}/loss": f"Meta-loss of {name}" for name in members}
    if is_fit:
        titles |= {name: name for name in logged if name.startswith(("task/", "optimizer/"))}
    if any(row.get("diverged") for record in records for row in record.rows):
        titles["diverged"] = "Divergences"
    return {name: title for name, title in titles.items() if name in logged}


def _svg_address(svg: bytes) -> str:
    # As an image, an SVG shares no ids or styles with the page and can run nothing.
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
