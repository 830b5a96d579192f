"""One self-contained page about one or several runs."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lopt.atomic import write_atomically
from lopt.runs import table
from lopt.runs.record import RunRecord, read_records


class _Chart(NamedTuple):
    title: str
    svg: bytes


def write_report(folders: Sequence[Path], path: Path) -> None:
    """Writes the page. It holds no script and loads nothing."""
    records = read_records(folders)

    import jinja2

    from lopt.runs import plots

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lopt.runs", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = table.printable
    environment.filters["svg_address"] = _svg_address
    trained = [record for record in records if record.rows]
    plain = all(record.plain for record in trained)
    x_label = "Step" if plain else "Outer step"
    charts = [
        _Chart(title, plots.metric_svg(title, x_label, {r.name: r.series(name) for r in records}))
        for name, title in _charted(trained, plain).items()
    ]
    page = environment.get_template("report.html").render(
        records=records, plain=plain, charts=charts, table=table, plots=plots
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page.encode(errors="replace"))


def is_report(path: Path) -> bool:
    """Whether a file is one that `write_report` wrote, and so may be replaced."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b'<meta name="generator" content="lopt">' in file.read(256)


def _charted(records: Sequence[RunRecord], plain: bool) -> dict[str, str]:
    """The metrics that get a chart, with their titles."""
    logged = {name: None for record in records for row in record.rows for name in row}
    titles = {
        "loss": "Training loss" if plain else "Meta-loss",
        "validation/loss": "Validation score",
        "grad_norm": "Norm of the meta-gradient",
    }
    estimators = [name.removesuffix("/best_loss") for name in logged if name.endswith("/best_loss")]
    if len(estimators) > 1:
        titles |= {f"{name}/loss": f"Meta-loss of estimator {name}" for name in estimators}
    if plain:
        titles |= {name: name for name in logged if name.startswith(("task/", "optimizer/"))}
    if any(row.get("diverged") for record in records for row in record.rows):
        titles["diverged"] = "Divergences"
    return {name: title for name, title in titles.items() if name in logged}


def _svg_address(svg: bytes) -> str:
    # As an image, an SVG shares no ids or styles with the page and can run nothing.
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
