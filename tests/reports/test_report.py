import base64
import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from lopt.cli import app
from lopt.reports import plots
from lopt.storage.run_files import short_names
from tests.evaluation.toys import comparison_of, falling, trial

HOSTILE = '_<script>"&$\\x{$'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def charts(self):
        """The texts in each picture."""
        images = [attrs["src"] for tag, attrs in self.tags if tag == "img"]
        roots = [ElementTree.fromstring(base64.b64decode(x.partition(",")[2])) for x in images]
        return [[x.text for x in root.findall(".//{*}text")] for root in roots]


def make_run(folder, rows=({"loss": 1.0},), recipe="steps = 9", comparison=None):
    folder.mkdir(parents=True)
    lines = (json.dumps({"step": step} | row) + "\n" for step, row in enumerate(rows, start=1))
    (folder / "metrics.jsonl").write_text("".join(lines))
    (folder / "recipe.toml").write_text(recipe)
    if comparison is not None:
        comparison.write_json(folder / "evaluation.json")
    return folder


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


@pytest.fixture
def drawn(monkeypatch):
    """Makes the plotting functions return their axes, without the cost of laying them out."""

    def render(draw, size, kind="svg"):
        figure = plots.Figure()
        draw(figure)
        axes.extend(figure.axes)
        return b""

    axes = []
    monkeypatch.setattr(plots, "_render", render)
    return axes


def test_the_page_is_self_contained_and_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trials = [trial(HOSTILE, falling(0.5)), trial("Adam", falling(0.8), rate=0.03)]
    comparison = comparison_of({f"{HOSTILE}\x00task": trials}, ["<b>Mind</b> the grid."])
    recipe = 'description = "<img src=x>"\n# </pre><script>\nsteps = 9'
    first = make_run(tmp_path / "a&<i>", recipe=recipe, comparison=comparison)
    second = make_run(tmp_path / "b", [{"loss": None}, {"loss": 2.0, "validation/loss": 3.0}])
    assert report(first, second).output == "Wrote report.html\n"

    page = Page("report.html")
    assert not {tag for tag, _ in page.tags} & {"script", "b", "i"}
    addresses = [attrs[name] for _, attrs in page.tags for name in ("src", "href") if name in attrs]
    assert all(address.startswith(("data:", "#")) for address in addresses)
    for text in [HOSTILE, "a&<i>", "<img src=x>", "<b>Mind</b> the grid.", recipe, "0.494"]:
        assert text in page.texts
    assert "2 of 9 outer steps" in [" ".join(text.split()) for text in page.texts]
    loss, validation, curves, tuning = page.charts()
    assert {"Meta-loss", "a&<i>", "b"} <= set(loss)
    assert "Validation score" in validation
    assert {HOSTILE, "Adam, rate 0.030"} <= set(curves)
    assert "Rate" in tuning


def test_curves_show_the_mean_and_the_range_of_the_seeds_that_did_not_diverge(drawn):
    loss = falling(0.5, (1.0, 3.0, np.inf))
    comparison = comparison_of({"task": [trial("mine", loss), trial("lost", np.inf * loss)]})
    plots.comparison_png(comparison)
    (axes,) = drawn
    assert_allclose(axes.lines[0].get_ydata(), 2 * 0.5 ** np.arange(20), rtol=1e-6)
    x, y = axes.collections[0].get_paths()[0].vertices.T
    assert set(y[x == 1]) == {0.5, 1.5}
    assert axes.get_yscale() == "log"
    labels = [text.get_text() for text in axes.get_legend().texts]
    assert labels == ["mine (1 of 3 diverged)", "lost (3 of 3 diverged)"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[0.0, 0.0], [1.0, 0.0], [1.0, -4.0], [np.nan, np.nan], [3.0]])
def test_losses_of_any_sign_stay_in_view(drawn, values):
    comparison = comparison_of({"task": [trial("Adam", [values], rate=0.1)]})
    plots.curves_svg(comparison, comparison.tasks[0])
    plots.metric_svg(
        "", "", {"run": (np.arange(300.0 * len(values)).tolist(), np.repeat(values, 300).tolist())}
    )
    assert len(drawn) == 2
    for axes in drawn:
        low, high = axes.get_ylim()
        assert all(low <= value <= high for value in values if value and np.isfinite(value))


@pytest.mark.parametrize(
    ("recipe", "row", "titles"),
    [
        ("", {"loss": 1, "diverged": 0, "0/loss": 1, "0/best_loss": 1}, ["Meta-loss"]),
        (
            "",
            {"diverged": 1, "a/loss": 1, "a/best_loss": 1, "b/loss": 1, "b/best_loss": 1},
            ["Meta-loss of estimator a", "Meta-loss of estimator b", "Divergences"],
        ),
        ("[fit]", {"loss": 1, "optimizer/rate": 1}, ["Training loss", "optimizer/rate"]),
    ],
)
def test_the_charts_suit_the_run(tmp_path, drawn, recipe, row, titles):
    assert report(make_run(tmp_path / "run", [row], recipe)).exit_code == 0
    assert [axes.get_title() for axes in drawn] == titles


def test_only_a_report_is_ever_replaced(tmp_path, drawn):
    run = make_run(tmp_path / "run")
    assert report(run).exit_code == report(run).exit_code == 0
    result = report(run, "--out", run / "recipe.toml")
    assert (result.exit_code, (run / "recipe.toml").read_text()) == (1, "steps = 9")
    assert "is not a report" in result.output


def test_a_wrong_folder_gets_one_message(tmp_path):
    run = make_run(tmp_path / "runs" / "a")
    assert "does not exist" in report(tmp_path / "none").output
    assert f"Did you mean a run inside it, such as {run}?" in report(tmp_path / "runs").output
    assert "is not a folder" in report(run / "recipe.toml").output
    assert "is a folder" in report(run, "--out", tmp_path).output
    (run / "metrics.jsonl").write_text("nonsense\n")
    assert "Line 1 of" in report(run).output
    assert not list(tmp_path.rglob("*.html"))


def test_runs_of_one_name_are_told_apart():
    paths = [Path("/x/a/run"), Path("/x/b/run"), Path("/x/b/other")]
    assert short_names(paths) == ["a/run", "b/run", "other"]


def test_the_report_imports_nothing_heavy_until_it_draws(monkeypatch):
    monkeypatch.delenv("LOPT_TYPECHECK", raising=False)  # Its hook imports JAX.
    code = (
        "import sys, lopt.reports.page, lopt.reports.table, lopt.recipes.saved_runs\n"
        "print({'jax', 'matplotlib', 'jinja2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
