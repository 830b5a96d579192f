import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import lopt
from lopt._internal.checks import UserError
from lopt.evaluation import task_comparison
from lopt.evaluation.comparison import Evaluation, name_tasks
from lopt.evaluation.validation import Validation
from tests.evaluation.toys import Bowl, Bowls, Descent, Shrink


def heavy_ball(setting, first_losses, num_steps=20):
    """The losses of the baseline SGD on the bowl, for each seed."""
    x, velocity, losses = np.sqrt(first_losses), 0.0, []
    for step in range(num_steps):
        losses.append(x**2)
        velocity = 0.9 * velocity + np.clip(2 * x, -float(setting["clip"]), float(setting["clip"]))
        fall = (num_steps - step) / num_steps / setting["decay_share"]
        x = x - setting["rate"] * min(1, fall) * velocity
    return np.transpose(losses)


def compare(optimizers=None, task=None, **settings):
    evaluation = Evaluation([task or Bowl()], 20, 3, **{"baselines": ["sgd"]} | settings)
    return evaluation.compare(optimizers or {}).tasks[0]


@pytest.mark.heavy
def test_every_figure_matches_the_closed_form():
    task = compare({"mine": Descent(0.2)})
    mine, sgd = task.results
    first = np.array(mine.curves)[:, 0]
    ours, theirs = 0.36 ** np.arange(21), heavy_ball(sgd.tuning.setting, first)
    assert_allclose(mine.mean_loss, first * ours[:20].mean(), rtol=1e-4)
    assert_allclose(mine.final_loss, first * ours[18:20].mean(), rtol=1e-4)
    assert_allclose(mine.test["loss"], first * ours[20] + 2, rtol=1e-5)
    assert_allclose(sgd.curves, theirs, rtol=1e-3, atol=1e-6)
    assert (task.reference, task.warnings) == ("SGD", [])
    assert task.target == pytest.approx(theirs[:, 18:].mean(), rel=1e-3)
    assert mine.steps_to_target == 1 + np.argmax(first.mean() * ours <= theirs[:, 18:].mean())
    assert mine.diverged == sgd.diverged == [False] * 3


def test_the_search_comes_close_to_the_best_of_every_combination():
    sgd = compare(task=Bowl(splits=("train",))).results[0]
    grid = itertools.product(np.geomspace(1e-3, 3, 100), [1, np.inf], [1, 0.3])
    settings = [dict(zip(["rate", "clip", "decay_share"], x, strict=True)) for x in grid]
    best = min(heavy_ball(setting, np.array(sgd.curves)[:, 0]).mean() for setting in settings)
    assert np.mean(sgd.mean_loss) < 1.1 * best
    index = sgd.tuning.rates.index(sgd.tuning.rate)
    assert_allclose(np.diff(np.log10(sgd.tuning.rates[index - 1 : index + 2])), 1 / 8)


@pytest.mark.parametrize("scale", [1e-5, 1e5])
def test_the_rates_go_on_past_the_edge_of_a_baselines_own(scale):
    class Scaled(Bowl):
        def init(self, key):
            return scale * Bowl.init(self, key)

    task = compare(task=Scaled(splits=("train",)), baselines=["adam"])
    assert 0.01 < task.results[0].tuning.rate / scale < 3 and not task.warnings


@pytest.mark.heavy
def test_the_measure_that_is_asked_for_is_tuned():
    # A factor of 0.5 a step from the start, or of 0.1 after a wait.
    def make(waits, num_steps):
        return optax.sgd((lambda step: jnp.where(step < 5, 0, 0.45)) if waits else 0.25)

    for measure, waits in {"mean": "False", "final": "True"}.items():
        own = lopt.Baseline("own", make, [False, True])
        assert compare(baselines=[own], measure=measure).results[0].tuning.setting == {
            "setting": waits
        }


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
        ([3, 4], "best rate, 3, is at the edge of its grid. A lower one"),
        ([1e5, 1e6], "diverged on some seed at every rate"),
        ([0.1], "single rate"),
    ],
)
def test_a_baseline_that_may_not_be_tuned_comes_with_a_warning(rates, warning):
    (found,) = compare(task=Bowl(splits=("train",)), rates=rates).warnings
    assert warning in found


def test_divergence_is_counted_whether_or_not_it_overflows():
    task = compare({"slowly": Descent(1.2), "at once": Descent(1e30)})
    for result in task.results[:2]:
        assert result.diverged == [True] * 3
        assert np.isnan(result.mean_loss + result.test["loss"]).all()
        assert result.steps_to_target is None


def test_time_is_per_step_of_one_device(monkeypatch):
    clock = iter(range(100))
    monkeypatch.setattr(task_comparison, "perf_counter", lambda: float(next(clock)))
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


@pytest.mark.heavy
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
