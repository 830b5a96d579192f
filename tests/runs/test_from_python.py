"""`lopt.run` and `lopt.run_recipe`: a run's folder, resuming and callbacks, without the command."""

import inspect
import json
import signal
import subprocess
import sys
import threading
import types

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import lopt
from lopt.runs.plan import changed_settings, describe_settings
from tests.estimators.support import flat, linear, linear_meta
from tests.evaluation.toys import Bowl, Descent
from tests.runs.processes import TOY, environment, host_flags, results

pytestmark = pytest.mark.usefixtures("standard_promotion")
ADAM = optax.adam(0.05)


def one_device():
    return jax.sharding.Mesh(np.array(jax.devices()[:1]), "devices")


def make_trainer(outer_optimizer=ADAM, unroll=None, kind=lopt.PES, sigma=0.1, **settings):
    estimator = kind(unroll or linear(), num_tasks=2, window=3, sigma=sigma)
    return lopt.Trainer({"line": estimator}, outer_optimizer, one_device(), **settings)


def run(folder, steps=12, trainer=None, **settings):
    settings = {"checkpoint_every": 4, "progress": False} | settings
    return lopt.run(
        trainer or make_trainer(), linear_meta(), steps=steps, folder=folder, **settings
    )


class Interrupt(lopt.AbstractCallback):
    def __init__(self, step):
        self.step, self.calls = step, []

    def start(self, folder, step):
        self.calls.append((folder, step))

    def log(self, step, metrics):
        self.calls.append(metrics["loss"])
        if step == self.step:
            signal.raise_signal(signal.SIGINT)

    def close(self):
        self.calls.append("closed")


@pytest.mark.heavy
def test_with_no_folder_it_is_the_plain_loop_and_changes_nothing_else(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    trainer, callback, losses = make_trainer(), Interrupt(None), []
    before = (
        dict(jax.config.values),
        signal.getsignal(signal.SIGINT),
        signal.getsignal(signal.SIGTERM),
    )
    result = run(None, trainer=trainer, seed=3, callbacks=[callback])
    assert before == (jax.config.values, *map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    assert not list(tmp_path.iterdir()) and capsys.readouterr() == ("", "")

    state = trainer.init(linear_meta(), jr.key(3))
    for _ in range(12):
        state, metrics = trainer.step(state)
        losses.append(float(metrics["loss"]))
    assert_array_equal(flat(result.meta), flat(state.meta))
    assert result.metrics["loss"].tolist() == losses
    assert result.metrics["step"].tolist() == list(range(1, 13))
    assert callback.calls == [(None, 0), *losses, "closed"]


def test_an_interrupted_run_resumes_bit_for_bit(tmp_path):
    whole = run(tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt) as stopped:
        run(tmp_path / "broken", callbacks=[Interrupt(8)])
    assert stopped.value.result.step == 8
    # Objects that are built anew, as after a restart.
    resumed = run(tmp_path / "broken", trainer=make_trainer(optax.adam(0.05)), resume=True)
    assert results(tmp_path / "broken") == results(tmp_path / "whole")
    assert_array_equal(resumed.metrics["loss"], whole.metrics["loss"])
    assert len(stopped.value.result.metrics["loss"]) == 8

    with pytest.raises(ValueError, match=r"already holds a run.*`resume=True`"):
        run(tmp_path / "whole")
    with pytest.raises(ValueError, match=r"estimators.line.sigma was 0.1, and is now 0.2"):
        run(tmp_path / "whole", trainer=make_trainer(sigma=0.2), resume=True)
    with pytest.raises(ValueError, match="seed was 0, and is now 1"):
        run(tmp_path / "whole", seed=1, resume=True)
    with pytest.raises(ValueError, match=r"the data in .*unroll.a has changed"):
        run(tmp_path / "whole", trainer=make_trainer(unroll=linear(a=0.5)), resume=True)
    with pytest.raises(ValueError, match=r"begun from a recipe, and the other by `lopt.run`"):
        lopt.run_recipe(TOY / "toy.toml", folder=tmp_path / "whole", resume=True)
    assert results(tmp_path / "broken") == results(tmp_path / "whole")


def differences(before, after):
    tables = (describe_settings(x, linear_meta(), None) for x in (before, after))
    return "; ".join(changed_settings(*tables))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"kind": lopt.NRES}, "trainer.estimators.line was PES, and is now NRES"),
        ({"unroll": linear(schedule=lopt.ConstantSchedule(8))}, "length was 7, and is now 8"),
        ({"l2": 0.5}, "trainer.l2 was 0.0, and is now 0.5"),
        ({"trainable": {"s0": False, "w": True}}, "trainer.trainable"),
    ],
)
def test_a_change_to_a_plain_field_is_named(change, named):
    assert named in differences(make_trainer(), make_trainer(**change))


@pytest.mark.heavy
def test_validation_keeps_the_best_and_the_folder_serves_the_commands(tmp_path, command):
    unroll = lopt.InnerTraining(Bowl(), lopt.ConstantSchedule(4))
    trainer = lopt.Trainer(lopt.FullBackprop(unroll, num_tasks=1), optax.sgd(0.05), one_device())
    validation = lopt.Validation(Bowl(), every=2, num_steps=4, num_seeds=1)
    result = lopt.run(
        trainer, lopt.LearnableSGD(0.05), steps=6, folder="run", validation=validation
    )
    scores = result.metrics["validation/loss"]
    assert (
        np.isnan(scores[::2]).all()
        and validation.score(result.best, jax.devices()[:1]) == scores[1::2].min()
    )
    assert eqx.tree_equal(lopt.load("run/best.eqx"), result.best)

    command("report", "run")
    assert "Validation score" in (tmp_path / "run/report.html").read_text()
    assert "`lopt.run` made has no recipe" in command("evaluate", "run", status=1)
    tasks = '[evaluation]\nnum_steps = 4\ntasks.bowl.type = "tests.evaluation.toys:Bowl"'
    (tmp_path / "tasks.toml").write_text(tasks)
    command("evaluate", "run", "--tasks", "tasks.toml", "--baselines", "none", "--seeds", 1)
    [task] = json.loads((tmp_path / "runs/evaluation/evaluation.json").read_text())["tasks"]
    [row] = lopt.compare(result.meta, Bowl(), num_steps=4, num_seeds=1, baselines=()).rows()
    assert task["results"][0]["mean_loss"] == [row["mean_loss"]]


@pytest.mark.heavy
def test_it_runs_in_a_thread_and_shows_a_bar_in_a_notebook(monkeypatch):
    shown = []
    handle = types.SimpleNamespace(
        display=lambda *_, **__: None, update=lambda x, raw: shown.append(x)
    )
    monkeypatch.setitem(
        sys.modules, "IPython.display", types.SimpleNamespace(DisplayHandle=lambda: handle)
    )
    monkeypatch.setattr(
        "lopt.runs.progress.Console", lambda: types.SimpleNamespace(is_jupyter=True)
    )

    def work():
        with jax.numpy_dtype_promotion("standard"):
            run(None, progress=True)

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert '<progress value="12" max="12">' in shown[-1]["text/html"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"resume": True}, "`resume` needs the `folder`"),
        ({"steps": 0}, "`steps` must be"),
        ({"seed": 2**31}, "`seed` must be at most"),
        ({"callbacks": [print]}, "`callbacks` must be"),
        ({"validation": Bowl()}, "`validation` must be"),
        ({"trainer": ADAM}, "`trainer` must be"),
    ],
)
def test_a_bad_argument_is_named(settings, message):
    unchecked = inspect.unwrap(lopt.run)  # As users have it, without the tests' type checks.
    with pytest.raises(ValueError, match=message):
        unchecked(**{"trainer": make_trainer(), "meta": linear_meta(), "steps": 1} | settings)


@pytest.mark.slow
def test_run_recipe_writes_what_the_command_does(unbroken, tmp_path):
    # In a process of its own, to be compiled with the command's settings.
    call = f"import lopt; lopt.run_recipe({str(TOY / 'toy.toml')!r}, folder='run')"
    subprocess.run([sys.executable, "-c", call], cwd=tmp_path, env=environment(), check=True)
    assert results(tmp_path / "run") == results(unbroken)


@pytest.mark.heavy
def test_run_recipe_takes_python_values_and_needs_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'a "b".txt').write_text("1\n2\n")
    lopt.save("start.eqx", Descent(0.25))
    overrides = {
        "meta": {"type": "tests.evaluation.toys:Descent", "rate": np.float32(0.5)},
        "trainer.outer_optimizer": {"type": "optax.set_to_zero"},
        "trainer.estimators.drift.unroll": {
            "type": "InnerTraining",
            "tasks": {"type": "tests.evaluation.toys:Bowl"},
            "schedule": {"type": "ConstantSchedule", "length": 3},
        },
        "evaluation": {"baselines": (), "num_seeds": 1},
        "description": tmp_path / 'a "b".txt',
    }
    result = lopt.run_recipe(
        TOY / "toy.toml", overrides=overrides, steps=2, init="start.eqx", devices=1
    )
    assert (result.step, result.meta.rate, result.folder) == (2, 0.25, None)
    assert result.comparison.rows()[0]["optimizer"] == "Descent"
    assert {x.name for x in tmp_path.iterdir()} == {'a "b".txt', "start.eqx", "start.json"}
    with pytest.raises(ValueError, match="meta is given a Descent, which a recipe cannot hold"):
        lopt.check_recipe(TOY / "toy.toml", overrides={"meta": Descent(0.1)})


TWO_HOSTS = """
import sys, jax, optax, lopt
from tests.estimators.support import linear, linear_meta
_, address, index, folder, steps = sys.argv
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
)
trainer = lopt.Trainer(lopt.PES(linear(), num_tasks=4, window=3, sigma=0.1), optax.adam(0.05))
result = lopt.run(trainer, linear_meta(), steps=int(steps), folder=folder, resume=True)
print("learned", result.meta["w"].tolist(), result.metrics["loss"][-1], result.folder is None)
"""


@pytest.mark.slow
def test_two_hosts_resume_bit_for_bit(tmp_path):
    def both(folder, steps):
        address = host_flags(2)[0][1]
        command = [sys.executable, "-c", TWO_HOSTS, address]
        processes = [
            subprocess.Popen(
                [*command, str(i), tmp_path / folder, steps],
                env=environment(),
                stdout=subprocess.PIPE,
                text=True,
            )
            for i in range(2)
        ]
        try:
            return [
                x.communicate(timeout=200)[0].rpartition("learned")[2].split() for x in processes
            ]
        finally:
            for process in processes:
                process.kill()

    leader, follower = both("whole", "8")
    assert leader[:-1] == follower[:-1] and (leader[-1], follower[-1]) == ("False", "True")
    both("broken", "3")
    assert both("broken", "8")[0] == leader
    assert results(tmp_path / "broken") == results(tmp_path / "whole")


@pytest.mark.heavy
def test_a_run_resumes_with_its_first_weights_or_what_it_learned_and_no_others(tmp_path):
    first, settings = run(tmp_path), {"steps": 12, "resume": True, "folder": tmp_path}
    with pytest.raises(ValueError, match="other weights than the run began with"):
        lopt.run(make_trainer(), jax.tree.map(lambda x: x + 1, linear_meta()), **settings)
    for meta in first.meta, jax.tree.map(lambda x: x * (1 + 2e-7), linear_meta()):
        assert_array_equal(flat(lopt.run(make_trainer(), meta, **settings).meta), flat(first.meta))


@pytest.mark.heavy
def test_a_runs_own_recipe_names_the_folder_to_resume(finished):
    with pytest.raises(ValueError, match=r"Give the recipe in it, .*recipe\.toml"):
        lopt.run_recipe(finished, resume=True)
    result = lopt.run_recipe(finished / "recipe.toml", resume=True, steps=41, devices=1)
    assert (result.folder, len(result.metrics["loss"])) == (finished, 41)
