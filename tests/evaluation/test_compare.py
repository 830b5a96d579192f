"""`lopt.compare`, and the forms that its result takes."""

import html

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import lopt
from lopt.evaluation.comparison import showing_stages
from lopt.evaluation.results import Comparison
from tests.evaluation.toys import Bowl, Descent

NAME = "<b>mine</b>"


@pytest.fixture(scope="module")
def comparison():
    optimizers = {NAME: Descent(0.25), "theirs": optax.sgd(0.25)}
    settings = {"baselines": ["sgd"], "rates": [0.001, 0.03, 3], "refine": 0, "progress": False}
    return lopt.compare(optimizers, {"bowl": Bowl()}, num_steps=10, num_seeds=2, **settings)


@pytest.mark.heavy
def test_there_is_a_row_for_each_task_optimizer_and_seed(comparison):
    rows = comparison.rows()
    expected = [("bowl", name, seed) for name in (NAME, "theirs", "SGD") for seed in range(2)]
    assert [(row["task"], row["optimizer"], row["seed"]) for row in rows] == expected
    assert [row["tuned_rate"] for row in rows[::2]] == [None, None, 0.03]
    # The same rule from lopt and from optax, on the same seeds.
    losses = np.array([row["mean_loss"] for row in rows])
    assert_allclose(losses[:2], losses[2:4], rtol=1e-6)
    assert losses[0] != losses[1]


def test_a_comparison_prints_as_a_table_and_shows_its_curves_in_a_notebook(comparison):
    lines = str(comparison).splitlines()
    assert lines[0] == "bowl" and any(line.startswith(NAME) and "0/2" in line for line in lines)
    shown = comparison._repr_html_()
    assert html.escape(NAME) in shown and NAME not in shown
    assert "<table>" in shown and shown.count("data:image/svg+xml") == 2


@pytest.mark.heavy
def test_a_comparison_saves_a_page_or_a_folder_and_replaces_nothing_else(comparison, tmp_path):
    page = comparison.save(tmp_path / "folder")
    assert page == tmp_path / "folder/report.html" and "Mean loss" in page.read_text()
    assert Comparison.load(tmp_path / "folder/evaluation.json").rows() == comparison.rows()
    assert "Mean loss" in comparison.save(tmp_path / "page.html").read_text()
    (tmp_path / "mine.html").write_text("Mine")
    for taken in "folder", "mine.html":
        with pytest.raises(ValueError, match="exists"):
            comparison.save(tmp_path / taken)
    with pytest.raises(ValueError, match=r"as a \.png file.*a folder, which also gets curves\.png"):
        comparison.save(tmp_path / "plot.png")


def test_stages_are_plain_lines_where_colour_is_forced_without_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")  # A notebook's kernel sets this.
    monkeypatch.setenv("TERM", "xterm-color")
    with showing_stages() as show:
        show("bowl: tuning SGD")
    assert capsys.readouterr().err == "bowl: tuning SGD\n"
