"""A run resumes only as the run that it was, and what would fail at its end fails at its start."""

import argparse
import json
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import lopt
from lopt.runs import identity
from tests.estimators.support import linear_meta
from tests.evaluation.toys import Bowl
from tests.runs.processes import TOY
from tests.runs.test_from_python import make_trainer, one_device, run

pytestmark = [pytest.mark.usefixtures("standard_promotion"), pytest.mark.heavy]


def elsewhere():
    return mock.patch.object(identity, "_describe_libraries", return_value="newer libraries")


def with_rate(rate, later=None):
    options = argparse.Namespace(rate=rate, later=later or rate)
    return make_trainer(optax.adam(lambda step: jnp.where(step < 50, options.rate, options.later)))


def test_a_hidden_rate_is_seen_in_the_program_and_on_another_platform_in_the_first_step(tmp_path):
    run(tmp_path, trainer=with_rate(0.05))
    with pytest.raises(ValueError, match="the code of its trainer has changed"):
        run(tmp_path, trainer=with_rate(0.05, later=0.04), resume=True)
    with elsewhere():
        with pytest.raises(ValueError, match=r"update's length was 0.0866, and is now 0.1039"):
            run(tmp_path, trainer=with_rate(0.06), resume=True)
        assert run(tmp_path, 13, with_rate(0.05), resume=True).step == 13
        # From then on, the program that it has there is known too.
        with pytest.raises(ValueError, match="the code of its trainer has changed"):
            run(tmp_path, 14, with_rate(0.05, later=0.04), resume=True)


def test_a_comment_or_a_new_name_is_no_change_and_a_line_of_code_is(tmp_path):
    toy, options = shutil.copytree(TOY, tmp_path / "toy"), {"devices": 1, "resume": True}
    source, recipe = (toy / "toy.py").read_text(), toy / "toy.toml"
    lopt.run_recipe(recipe, steps=2, folder=tmp_path / "run", **options)
    (toy / "toy.py").write_text("# A comment.\n" + source.replace("state", "position"))
    jax.clear_caches()
    lopt.run_recipe(recipe, steps=3, folder=tmp_path / "run", **options)
    (toy / "toy.py").write_text(source.replace("** 2)", "** 2) * 1.000001"))
    with pytest.raises(
        ValueError, match=r"code of its trainer has changed.* choose another folder"
    ):
        lopt.run_recipe(recipe, steps=3, folder=tmp_path / "run", **options)


def test_a_programs_digest_ignores_its_functions_names_and_whether_they_are_merged():
    def digest(first, second, constant=1.0):
        table = np.full(1000, constant, np.float32)
        inner = jax.jit(lambda x: jax.lax.cond(x[0] > 0, lambda: x + table, lambda: x))
        program = jax.jit(lambda x: first(x) + second(inner(x))).trace(table)
        return identity.program_digest([program])

    def double(x):
        return 2 * x

    one, same, other = map(jax.jit, (double, lambda x: 2 * x, lambda x: 3 * x))
    assert digest(one, one) == digest(one, same) != digest(one, other) != digest(other, one)
    assert digest(one, one) != digest(one, one, 2.0)


def test_floats_may_be_rounded_otherwise_only_on_another_platform():
    def of(values):
        return identity.RunIdentity.of({"x": values}, {}, one_device(), identity.RunIdentity())

    values = np.random.default_rng(0).normal(size=1000).astype(np.float32)
    began, rounded = of(values), np.nextafter(values, np.float32(9))
    assert began.differences(of(rounded)) == ["the data in x has changed"]
    with elsewhere():
        assert not began.differences(of(rounded))
        assert began.differences(of(values + 0.01 * (np.arange(1000) == 7)))


def test_a_chaotic_first_step_may_come_out_otherwise():
    def step(loss):
        return identity.describe_first_step(float(loss), np.zeros(2), np.ones(2), 0.0)

    assert identity.first_step_differences(step(1), step(2), step(2.001))
    assert not identity.first_step_differences(step(1), step(2), step(1.5))


class Closed(lopt.AbstractTask):
    """It holds its data in a closure."""

    draw: object

    def init(self, key):
        return jnp.zeros(())

    def batch(self, key, split):
        return self.draw(key)

    def loss(self, model, batch, key):
        return jnp.mean((model - batch[0]) ** 2)


def test_one_changed_row_of_host_data_is_noticed_even_in_a_closure(tmp_path):
    def resume(rows):
        data = lopt.datasets.from_source(rows)
        task = Closed(lambda key: data.sample(key, 2, "train"))
        unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(2))
        trainer = lopt.Trainer(lopt.FullES(unroll, num_tasks=1), mesh=one_device())
        lopt.run(trainer, lopt.LearnableSGD(), steps=1, folder=tmp_path, resume=True)

    rows = [[float(index % 7)] for index in range(20_000)]
    resume(rows)
    resume(list(rows))
    with pytest.raises(ValueError, match=r"the data in closures.0 has changed"):
        resume([rows[0], [9.0], *rows[2:]])


def test_another_validation_is_refused(tmp_path):
    def resume(factor):
        validation = lopt.Validation(score=lambda meta, key: factor * (1 + meta["s0"] ** 2))
        run(tmp_path, validation=validation, resume=True)

    resume(1)
    with pytest.raises(ValueError, match="its first validation score was"):
        resume(2)


def test_a_run_that_never_saved_starts_again_as_it_is_now(tmp_path):
    run(tmp_path, trainer=with_rate(0.05))
    shutil.rmtree(tmp_path / "checkpoints")
    for file in tmp_path.glob("optimizer.*"):
        file.unlink()
    again = run(tmp_path, trainer=with_rate(0.01), resume=True)
    assert again.meta["s0"] == run(None, trainer=with_rate(0.01)).meta["s0"]
    assert run(tmp_path, 13, with_rate(0.01), resume=True).step == 13


def test_a_run_is_not_extended_past_the_end_of_its_schedule(tmp_path):
    trainer = make_trainer(optax.adam(optax.linear_schedule(0.05, 0, 12)))
    run(tmp_path, trainer=trainer)
    with pytest.raises(ValueError, match="takes no steps after step 12"):
        run(tmp_path, 20, trainer, resume=True)
    assert json.loads((tmp_path / "outcome.json").read_text())["steps"] == 12


def test_a_fit_that_has_converged_is_extended_and_one_whose_rate_is_zero_is_not(tmp_path):
    (recipe := tmp_path / "fit.toml").write_text(
        'meta = { type = "optax.sgd", learning_rate = 0.2 }\nfit.task.type = "Quadratics"'
    )
    for steps in 300, 310:
        result = lopt.run_recipe(recipe, steps=steps, folder=tmp_path / "a", resume=True)
    assert len(set(result.metrics["loss"][-20:])) == 1
    rate = {"type": "optax.cosine_decay_schedule", "init_value": 0.1, "decay_steps": 5}
    options = {"overrides": {"meta.learning_rate": rate}, "folder": tmp_path / "b", "resume": True}
    lopt.run_recipe(recipe, steps=5, **options)
    with pytest.raises(ValueError, match="cannot be extended"):
        lopt.run_recipe(recipe, steps=9, **options)


def test_the_last_step_is_validated_and_a_failure_there_keeps_the_weights(tmp_path):
    plain = run(None, validation=lopt.Validation(score=lambda meta, key: meta["s0"], every=5))
    assert np.isfinite(plain.metrics["validation/loss"]).nonzero()[0].tolist() == [4, 9, 11]
    score = mock.Mock(side_effect=[1.0, KeyError("a slip")] * 2)
    for folder in None, tmp_path:
        with pytest.raises(KeyError, match="a slip") as caught:
            run(folder, validation=lopt.Validation(score=score))
        assert caught.value.result.meta["s0"] == plain.meta["s0"]
    assert lopt.load(tmp_path / "optimizer.eqx", linear_meta())["s0"] == plain.meta["s0"]


def test_a_comparison_that_fails_after_all_hands_back_the_weights():
    failing = mock.patch("lopt.evaluation.comparison.Evaluation.compare", side_effect=MemoryError)
    with failing, pytest.raises(MemoryError) as caught:
        lopt.run_recipe(TOY / "validated.toml", overrides={"evaluation": True}, steps=2, devices=1)
    assert caught.value.result.step == 2


class Slip(Bowl):
    def loss(self, model, batch, key):
        return jnp.zeros(3) + jnp.zeros(4)


SLIP = [{"type": f"{__name__}:Slip"}]


@pytest.mark.parametrize("call", [lopt.check_recipe, lopt.run_recipe])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"evaluation": {"tasks": SLIP}}, r"evaluation.*incompatible shapes"),
        ({"validation.tasks": SLIP}, r"validation.*incompatible shapes"),
        ({"validation": {"score": "operator:truediv"}}, r"validation.*unsupported"),
        ({"trainer.estimators.quadratics.window": 10**9}, "One step needs at least"),
        ({"define.tasks.dim": 10**9}, "state needs at least"),
        ({"validation.tasks": [{"type": "Quadratics", "dim": 10**9}]}, "validation needs at least"),
    ],
)
def test_what_cannot_run_is_refused_before_any_training(call, overrides, message):
    small = mock.patch("lopt.runs.compiled.device_capacity", return_value=10**9)
    untrained = mock.patch("lopt.runs.launch.train", side_effect=AssertionError)
    with small, untrained, pytest.raises(ValueError, match=message):
        call(TOY / "validated.toml", overrides=overrides)


def test_an_estimator_cannot_take_the_name_of_the_runs_own_metric():
    trainer = lopt.Trainer({"validation": make_trainer().estimators[0]}, mesh=one_device())
    with pytest.raises(ValueError, match=r"A run logs 'validation/.*loss' itself"):
        run(None, trainer=trainer)
