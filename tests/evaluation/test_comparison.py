import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lopt
from lopt._internal.checks import UserError
from lopt.evaluation import comparison
from lopt.evaluation.comparison import Evaluation, name_tasks
from lopt.evaluation.validation import Validation
from tests.evaluation.toys import Bowl, Bowls, Descent, Shrink


def heavy_ball(rate, num_steps=20):
    """The loss of SGD with momentum on the bowl, as a share of the first."""
    x, velocity, losses = 1.0, 0.0, []
    for _ in range(num_steps):
        losses.append(x**2)
        velocity = 0.9 * velocity + 2 * x
        x -= rate * velocity
    return np.array(losses)


def compare(optimizers=None, task=None, **settings):
    evaluation = Evaluation([task or Bowl()], 20, 3, **{"baselines": ["sgd"]} | settings)
    return evaluation.compare(optimizers or {}).tasks[0]


def test_every_figure_matches_the_closed_form():
    task = compare({"mine": Descent(0.2)})
    mine, sgd = task.results
    first = np.array(mine.curves)[:, 0]
    ours, theirs = 0.36 ** np.arange(21), heavy_ball(sgd.tuning.rate)
    assert_allclose(mine.mean_loss, first * ours[:20].mean(), rtol=1e-4)
    assert_allclose(mine.final_loss, first * ours[18:20].mean(), rtol=1e-4)
    assert_allclose(mine.test["loss"], first * ours[20] + 2, rtol=1e-5)
    assert_allclose(sgd.curves, np.outer(first, theirs), rtol=1e-3, atol=1e-6)
    assert (task.reference, task.warnings) == ("SGD", [])
    assert task.target == pytest.approx(first.mean() * theirs[18:].mean(), rel=1e-3)
    assert mine.steps_to_target == 1 + np.argmax(ours <= theirs[18:].mean())
    assert mine.diverged == sgd.diverged == [False] * 3


def test_the_default_search_comes_close_to_the_best_rate_there_is():
    tuning = compare().results[0].tuning
    best = min(heavy_ball(rate).mean() for rate in np.geomspace(1e-3, 3, 500))
    assert heavy_ball(tuning.rate).mean() < 1.02 * best
    index = tuning.rates.index(tuning.rate)
    assert_allclose(np.diff(np.log10(tuning.rates[index - 1 : index + 2])), 1 / 8)


def test_the_measure_that_is_asked_for_is_tuned():
    rates = [0.02, 0.03, 0.1, 0.2, 0.4, 0.8]
    by_mean = min(rates, key=lambda rate: heavy_ball(rate).mean())
    by_final = min(rates, key=lambda rate: heavy_ball(rate)[18:].mean())
    assert by_mean != by_final
    for measure, best in {"mean": by_mean, "final": by_final}.items():
        assert compare(rates=rates, refine=0, measure=measure).results[0].tuning.rate == best


def test_tuning_reporting_and_validation_share_no_seeds():
    # At a negligible rate, a score is the mean first loss of the seeds that it was taken on.
    result = compare(rates=[1e-12]).results[0]
    validation = Validation([Bowl()], 1, 20, num_seeds=3).score(Descent(0.0))
    other = np.mean(compare(rates=[1e-12], seed=1).results[0].mean_loss)
    scores = [result.tuning.scores[0], np.mean(result.mean_loss), validation, other]
    assert np.diff(np.sort(scores)).min() > 1e-3
    assert compare(rates=[1e-12]).results[0].mean_loss == result.mean_loss


@pytest.mark.parametrize(
    ("rates", "warning"),
    [
        ([1e-5, 1e-4], "best rate, 0.0001, is at the edge of its grid. A higher one"),
        ([1.7, 1.85], "best rate, 1.7, is at the edge of its grid. A lower one"),
        ([50, 100], "diverged on some seed at every rate"),
        ([0.1], "single rate"),
    ],
)
def test_a_baseline_that_may_not_be_tuned_comes_with_a_warning(rates, warning):
    (found,) = compare(rates=rates).warnings
    assert warning in found


def test_divergence_is_counted_whether_or_not_it_overflows():
    task = compare({"slowly": Descent(1.2), "at once": Descent(1e30)})
    for result in task.results[:2]:
        assert result.diverged == [True] * 3
        assert np.isnan(result.mean_loss + result.test["loss"]).all()
        assert result.steps_to_target is None


def test_time_is_per_step_of_one_device(monkeypatch):
    clock = iter(range(100))
    monkeypatch.setattr(comparison, "perf_counter", lambda: float(next(clock)))
    evaluation = Evaluation([Bowl()], 20, 7, [])
    (result,) = evaluation.compare({"mine": Descent(0.2)}).tasks[0].results
    # A second for seven seeds on four devices: two runs of 20 steps, one after the other.
    assert result.seconds_per_step == 1 / 40


def test_a_task_without_a_test_split_has_no_test_loss():
    task = compare({"mine": Descent(0.2)}, Bowl(splits=("train",)), baselines=[])
    assert (task.results[0].test, task.target) == ({}, None)


def test_an_optimizer_cannot_take_a_baselines_name():
    assert [r.name for r in compare({"SGD": Descent(0.2)}).results] == ["SGD (given)", "SGD"]


def test_an_optimizer_that_cannot_start_is_refused_before_any_work():
    heard = []
    with pytest.raises(UserError, match="second cannot train the task Bowl: KFAC needs `predict`"):
        optimizers = {"first": Descent(0.1), "second": lopt.KFAC(0.1, 0.9, 0.1)}
        Evaluation([Bowl()], 20).compare(optimizers, heard.append)
    assert heard == []


def test_tasks_are_named_by_class_and_numbered_if_they_clash():
    assert list(name_tasks([Bowl(), Bowls(), Bowl()])) == ["Bowl 1", "Bowls", "Bowl 2"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tasks": []}, "`tasks` must be one or more"),
        ({"num_steps": 0}, "`num_steps`"),
        ({"baselines": ["adamx"]}, "Did you mean 'adam"),
        ({"rates": []}, "`rates` is empty"),
        ({"rates": [0.1, -1.0]}, "`rates` must be"),
        ({"reference": "muon"}, "`reference`"),
    ],
)
def test_bad_settings_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        Evaluation(**{"tasks": [Bowl()], "num_steps": 5} | change)


def test_validation_averages_the_normalised_loss_of_fixed_seeds():
    def score(measure, factor, tasks=None):
        tasks = tasks or [Bowl(4.0)]
        return Validation(tasks, 1, 20, num_seeds=3, measure=measure).score(
            Shrink(jnp.array(factor))
        )

    first, fall = score("mean", 1.0), 0.81 ** np.arange(21)
    assert 1 < first < 4
    assert score("mean", 0.9) == pytest.approx(first * fall[:20].mean(), rel=1e-5)
    assert score("final", 0.9) == pytest.approx(first * fall[18:20].mean(), rel=1e-5)
    assert score("valid", 0.9) == pytest.approx(first * fall[20] + 1 / 4, rel=1e-5)
    assert score("mean", 1.0, [Bowl(4.0), Bowls()]) == pytest.approx(first, rel=1e-5)
    assert score("mean", 2.0) == score("mean", 1e30) == np.inf


def test_validation_refuses_a_missing_split():
    with pytest.raises(ValueError, match="'Bowl' has no such split"):
        Validation([Bowl(splits=("train",))], 1, 5, measure="valid")
