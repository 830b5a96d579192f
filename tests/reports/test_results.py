import io
import json
import re

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from rich.cells import cell_len
from rich.console import Console

from lopt._internal.checks import UserError
from lopt.evaluation.results import Comparison
from lopt.evaluation.summaries import (
    final_loss,
    final_loss_so_far,
    has_diverged,
    summarise_task,
    thin_curves,
)
from lopt.reports import findings, table
from lopt.reports.findings import _probability_within, print_comparison
from tests.evaluation.toys import comparison_of, falling, trial

TEST = {"loss": [0.5, 0.7], "accuracy": [0.9, 0.8]}


def example(name="mine"):
    half_lost = falling(0.1)
    half_lost[1, 5:] = np.inf
    trials = [
        trial(name, falling(0.5), test=TEST, seconds=0.25),
        trial("SGD", half_lost, rate=1.0, test=TEST),
        trial("Adam", falling(0.8), rate=0.03, test=TEST),
        trial("AdamW", falling(0.9), rate=0.1, test=TEST),
    ]
    return comparison_of({"task": trials}, ["Mind the grid."])


def printed(comparison, width=120, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    print_comparison(comparison, Console(file=file, width=width, color_system=None))
    file.seek(0)
    return file.read()


@given(st.lists(st.floats(1e-30, 1e30), min_size=1, max_size=60))
def test_the_running_final_loss_is_that_of_each_shorter_run(values):
    loss = np.array(sorted(values, reverse=True))
    expected = [final_loss(loss[None, : end + 1])[0] for end in range(len(loss))]
    assert_allclose(final_loss_so_far(loss), expected, rtol=1e-9)


def test_what_counts_as_divergence():
    loss = np.array(
        [[1, 1e9, 1], [1, 1, 9], [1, 1, 11], [1, np.nan, 0], [1e-9, 1, 1], [-1, -9, -99]]
    )
    assert has_diverged(loss).tolist() == [False, False, True, True, False, False]


def test_long_curves_are_thinned_without_changing_their_mean():
    loss = np.random.default_rng(0).random((2, 1000))
    assert np.shape(thin_curves(loss)) == (2, 250)
    assert_allclose(np.mean(thin_curves(loss), 1), loss.mean(1), rtol=1e-6)


def test_the_table_holds_the_figures():
    training, held_out = findings.tables(example(), example().tasks[0])
    cells = {column.heading: column.cells for column in held_out + training}
    texts = {heading: [cell.text for cell in column] for heading, column in cells.items()}
    assert texts["Tuned rate"] == ["-", "1.0", "0.030", "0.10"]
    # Starts of 1 and 3, times a geometric series over 20 steps.
    assert texts["Mean loss"] == ["0.200", "0.0556", "0.494", "0.878"]
    assert cells["Mean loss"][0].error == "±0.100"
    assert texts["Test accuracy"] == ["0.850"] * 4
    # Each seed's mean loss less Adam's: -0.147 and -0.441 for the first row.
    assert texts["Paired difference"] == ["-0.29", "-", "-", "0.38"]
    assert cells["Paired difference"][0].error == "±0.15"
    # Adam ends at a mean of 0.8¹⁸ and 0.8¹⁹ = 0.0162 of its start, and 0.5⁶ is the first below.
    assert texts["Steps to target"] == ["7", "-", "20", "never"]
    assert texts["Time to target"] == ["1.8 s", "-", "20 ms", "-"]
    assert texts["Diverged"] == ["0/2", "1/2", "0/2", "0/2"]


def test_a_lucky_dip_of_a_noisy_curve_does_not_reach_the_target():
    steady, lucky = np.full((2, 40), 1.0), np.full((2, 40), 2.0)
    lucky[:, 2], lucky[:, 25:] = 0.5, 0.5
    relapsed = np.where(np.arange(40) < 30, 0.5, 2.0) * steady
    trials = [trial("Adam", steady, rate=0.1), trial("a", lucky), trial("b", relapsed)]
    results = summarise_task("task", trials, []).results
    # After 26 steps the last two average 1.25, and after 27 they average 0.5.
    assert [result.steps_to_target for result in results] == [1, 27, None]


def test_an_optimizer_that_diverged_on_any_seed_wins_nothing():
    comparison = example()
    (task,) = comparison.tasks
    assert not findings.tables(comparison, task)[0][2].cells[1].best
    assert findings.describe_findings(comparison, task) == [
        "mine: mean training loss 59.5% below that of tuned Adam (constant rate), which is within "
        "noise.",
        "mine: test loss equal to that of tuned SGD (constant rate).",
        "SGD diverged on 1 of 2 seeds; its losses are those of the rest.",
        "The target is Adam's final loss, 0.0324.",
    ]


@given(st.lists(st.integers(-40, 10), min_size=2, max_size=8).filter(lambda x: len(set(x)) > 1))
def test_a_win_is_what_a_paired_t_test_calls_one(differences):
    theirs = 100.0 * np.arange(1, len(differences) + 1)  # The seeds differ far more than that.
    ours = theirs + differences
    comparison = comparison_of(
        {"t": [trial("a", ours[:, None]), trial("b", theirs[:, None], rate=1.0)]}
    )
    is_clear = scipy.stats.ttest_rel(ours, theirs).pvalue < 0.05 or not sum(differences)
    sentence = findings.describe_findings(comparison, comparison.tasks[0])[0]
    assert ("within noise" not in sentence) == is_clear
    is_marked = findings.tables(comparison, comparison.tasks[0])[0][2].cells[0].best
    assert is_marked == (is_clear and sum(differences) < 0)


def test_the_reference_can_be_chosen():
    trials = [trial("Adam", falling(0.8), rate=0.1), trial("SGD", falling(0.9), rate=0.1)]
    task = summarise_task("task", trials, [], "SGD")
    assert (task.reference, [result.steps_to_target for result in task.results]) == (
        "SGD",
        [10, 20],
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [(1.5, 1, "50.0% above"), (30, 1, "30 times"), (1, 1, "equal to"), (-3, -1, "2.00 below")],
)
def test_the_gap_is_put_in_words(ours, theirs, words):
    comparison = comparison_of({"t": [trial("a", [[ours]]), trial("Adam", [[theirs]], rate=0.1)]})
    sentence = findings.describe_findings(comparison, comparison.tasks[0])[0]
    assert sentence.startswith(f"a: mean training loss {words} that of tuned Adam (constant rate)")


def test_wins_are_counted_over_tasks():
    starts = 1.0, 1.1, 1.2
    adam = trial("Adam", falling(0.8, starts), rate=0.1)
    tasks = {str(x): [trial("a", falling(x, starts)), adam] for x in (0.5, 0.7, 0.9, np.inf)}
    tasks["lucky"] = [trial("a", falling(0.8, (0.3, 1.2, 1.3))), adam]
    (sentence,) = findings.sum_up(comparison_of(tasks))
    assert sentence.endswith(
        "mean training loss than every baseline, beyond noise, on 2 of 5 tasks."
    )


@given(st.floats(allow_nan=False, min_value=-1e300, max_value=1e300, allow_subnormal=False))
def test_a_number_keeps_three_figures_in_ten_characters(value):
    text = table.format_number(value)
    assert float(text) == pytest.approx(value, rel=5.01e-3, abs=0)
    assert len(text) <= 10


@pytest.mark.parametrize("name", ["mine", "AdafactorMLPOptimizer", "x" * 200, "最適化" * 12])
@pytest.mark.parametrize("width", [80, 100, 200])
def test_no_figure_is_lost_to_a_narrow_terminal(name, width):
    comparison = example(name)
    text = printed(comparison, width)
    assert max(map(cell_len, text.splitlines())) <= width
    for column in [
        x for found in findings.tables(comparison, comparison.tasks[0]) for x in found[1:]
    ]:
        for cell in [] if column.optional else column.cells:
            assert cell.text in text
            assert cell.error in text
    assert "Warning: Mind the grid." in text
    assert "Tuned on other seeds for mean training loss" in re.sub(r"\s+", " ", text)


def test_names_are_neither_markup_nor_escape_codes():
    text = printed(example("[bold]:smile:\x1b[2J[/x]"), 200)
    assert "[bold]:smile:\N{REPLACEMENT CHARACTER}[2J[/x]" in text
    assert "\x1b" not in text


def test_an_ascii_terminal_gets_ascii():
    assert "+-0.100" in printed(example("é"), encoding="ascii")


def test_the_file_is_strict_json_and_reads_back(tmp_path):
    path = tmp_path / "evaluation.json"
    example().write_json(path)
    data = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert (data["format"], data["version"]) == ("lopt.evaluation", 2)
    assert data["tasks"][0]["results"][1]["mean_loss"][1] is None
    assert repr(Comparison.load(path)) == repr(example())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:100], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"mean_loss"', '"mean"'), "is damaged"),
        (lambda text: text.replace('"num_seeds": 2', '"num_seeds": 3'), "expected 3 numbers"),
        (lambda text: text.replace('"version": 2', '"version": 9'), "version 9, newer"),
        (lambda text: text.replace("lopt.evaluation", "other"), "its format is 'other'"),
    ],
)
def test_a_bad_file_is_named(tmp_path, damage, message):
    path = tmp_path / "evaluation.json"
    example().write_json(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(UserError, match=f"evaluation.json .*{message}"):
        Comparison.load(path)


def test_the_text_has_no_colours_although_a_notebook_forces_them(monkeypatch):
    plain = repr(example())
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert repr(example()) == plain and "\x1b" not in plain


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 3, 4, 7, 30, 999])
def test_students_t_is_scipys(degrees_of_freedom):
    for t in 0.0, 0.3, 2.1, 13.0, np.inf:
        exact = 1 - 2 * scipy.stats.t.sf(t, degrees_of_freedom)
        assert _probability_within(t, degrees_of_freedom) == pytest.approx(exact, abs=1e-12)
