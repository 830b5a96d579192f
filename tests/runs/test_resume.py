"""However a run is stopped, resuming it ends with the bytes of an unbroken one."""

import dataclasses
import errno
import os
import shlex
import shutil
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from lopt.storage.pairs import read_pair, write_pair
from lopt.storage.run_files import read_metrics
from tests.runs.processes import DEADLINE, TOY, Run, environment, last_step, results
from tests.runs.soaking import soak

RECIPE = TOY / "toy.toml"


def disturb(**settings):
    fields = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    return "--set", f"callbacks=[{{type='{TOY / 'toy.py'}:Disturb', {fields}}}]"


def checkpoints(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("checkpoints/step-*.eqx"))


@pytest.mark.heavy
def test_a_run_extended_with_more_steps_ends_as_an_unbroken_one(tmp_path, unbroken):
    assert "no run in" in Run(RECIPE, "--steps", 13, "--resume", cwd=tmp_path).wait()
    folder = tmp_path / "runs" / "toy"
    (folder / "evaluation.json").write_text("old")
    weights = (folder / "optimizer.eqx").read_bytes()
    assert "Resuming from step 13." in Run(RECIPE, "--resume", cwd=tmp_path).wait()
    assert results(folder) == results(unbroken)
    assert checkpoints(folder) == [20, 30, 40]
    assert (folder / "evaluation-step-13.json").read_text() == "old"
    assert read_pair(folder / "optimizer-step-13.eqx")[0] == weights
    assert not (folder / "evaluation.json").exists()


def contents(folder):
    return {x: x.read_bytes() for x in folder.rglob("[!.]*") if x.is_file()}


def test_a_run_whose_checkpoints_are_gone_does_not_start_again_over_its_results(finished):
    shutil.rmtree(finished / "checkpoints")
    before = contents(finished)
    output = Run(RECIPE, "--out", finished, "--resume", "--steps", 5).wait(1)
    assert "holds no checkpoint" in output and f"--init {finished}" in output
    assert contents(finished) == before


@pytest.mark.heavy
def test_a_run_that_goes_back_keeps_the_weights_and_metrics_that_it_had(finished, unbroken):
    for file in finished.glob("checkpoints/*[34]0.*"):
        file.unlink()
    output = Run(RECIPE, "--out", finished, "--resume", "--steps", 21).wait()
    assert "had reached step 40, and goes back to step 20" in output and last_step(finished) == 21
    for name in ("optimizer.eqx", "optimizer.json", "metrics.jsonl"):
        kept = finished / name.replace(".", "-step-40.")
        assert kept.read_bytes() == (unbroken / name).read_bytes()


def fit(folder, steps, counts_down=False):
    """Runs or resumes a fit whose loss is the sum of its updates; returns its output and those."""
    (recipe := folder / "fit.toml").write_text(
        f"meta = {{ type = '{TOY / 'toy.py'}:Planner', counts_down = {str(counts_down).lower()} }}"
        f"\nfit.task = {{ type = '{TOY / 'toy.py'}:Line' }}"
    )
    output = Run(recipe, "--out", folder / "run", "--resume", "--steps", steps).wait()
    return output, np.diff([row["loss"] for row in read_metrics(folder / "run/metrics.jsonl")])


@pytest.mark.heavy
def test_an_extended_fit_plans_for_its_new_length_and_says_so(tmp_path):
    assert "planned" not in fit(tmp_path, 2)[0]
    # A checkpoint need not note its plan.
    data, manifest = read_pair(path := tmp_path / "run/checkpoints/step-00000002.eqx")
    write_pair(path, data, dataclasses.replace(manifest, notes={"step": 2}))
    assert "planned for 2 steps until here, and plans for 4" in fit(tmp_path, 4)[0]
    output, updates = fit(tmp_path, 8)
    assert "planned for 4 steps until here, and plans for 8" in output
    np.testing.assert_allclose(updates, [1 / 2] * 2 + [1 / 4] * 2 + [1 / 8] * 3)
    assert np.load(tmp_path / "run/model-step-4.eqx") == 1.5


@pytest.mark.slow
def test_an_extended_fit_that_cannot_change_its_plan_says_so(tmp_path):
    fit(tmp_path, 2, counts_down=True)
    assert "goes on planning for 2 steps" in fit(tmp_path, 3, counts_down=True)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_and_prints_the_command_that_resumes(tmp_path, unbroken, name):
    flags = ["--out", "an été", "--set", "checkpoints.every=1000", *disturb(step=1, send=name)]
    output = Run(RECIPE, *flags, cwd=tmp_path).wait(128 + signal.Signals[name])
    assert f"Stopped by {name}. Step 1 is saved." in output
    command = shlex.split(output.splitlines()[-1])
    assert command[:3] == ["lopt", "recipe", "run"]
    if name == "SIGINT":
        command = [sys.executable, "-m", *command]
        subprocess.run(command, cwd="/", env=environment(), check=True, timeout=DEADLINE)
    else:
        Run(*command[3:], cwd="/").wait()
    assert results(tmp_path / "an été") == results(unbroken)


@pytest.mark.heavy
def test_rows_after_the_checkpoint_and_a_torn_line_are_dropped(halfway, unbroken):
    metrics = halfway / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-700])
    assert 30 < last_step(halfway) < 40
    assert "Warning" not in Run(RECIPE, "--out", halfway, "--resume").wait()
    assert results(halfway) == results(unbroken)


@pytest.mark.heavy
def test_a_run_killed_after_its_last_checkpoint_still_gets_its_weights(finished, unbroken):
    (finished / "optimizer.eqx").unlink()
    Run(finished / "recipe.toml", "--resume").wait()
    assert results(finished) == results(unbroken)


@pytest.mark.heavy
def test_checkpoints_are_taken_by_time(tmp_path):
    flags = ["--set", "checkpoints={every=1000000000, seconds=0.05, keep=1000}"]
    with Run(RECIPE, "--out", tmp_path, "--steps", 10**9, *flags) as run:
        run.wait_until(lambda: len(checkpoints(tmp_path)) >= 2)
    assert 0 < checkpoints(tmp_path)[0] < checkpoints(tmp_path)[1] <= last_step(tmp_path)


@pytest.mark.heavy
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(finished, unbroken):
    newest = finished / "checkpoints" / "step-00000040.eqx"
    newest.write_bytes(newest.read_bytes()[:100])
    output = Run(RECIPE, "--out", finished, "--resume").wait()
    assert f"{newest} is truncated" in output and "Resuming from step 30." in output
    assert results(finished) == results(unbroken)


def _fill_the_disk():
    sync = os.fsync

    def fsync(descriptor):
        if os.fstat(descriptor).st_size == len(os.environ["FULL_AT"]):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    mock.patch("os.fsync", fsync).start()


@pytest.mark.slow
def test_a_run_resumes_after_the_disk_fills_during_a_checkpoint(halfway, unbroken, monkeypatch):
    size = (halfway / "checkpoints" / "step-00000030.eqx").stat().st_size
    monkeypatch.setenv("FULL_AT", "x" * size)
    flags = ["--out", halfway, "--resume", "--set", "checkpoints.keep=1"]
    output = Run(RECIPE, *flags, prepare=_fill_the_disk).wait(1)
    assert "no room to write" in output and "step-00000040.eqx (No space left" in output
    assert "Step 30 is saved" in output and "Traceback" not in output
    assert checkpoints(halfway) == [20, 30] and not list(halfway.glob("checkpoints/.*"))
    Run(RECIPE, *flags).wait()
    assert results(halfway) == results(unbroken) and checkpoints(halfway) == [40]


@pytest.mark.heavy
def test_a_run_resumes_after_the_disk_fills_in_the_middle_of_a_line(halfway, unbroken):
    whole = (unbroken / "metrics.jsonl").read_bytes()
    limit = disturb(step=31, largest_file=len(whole) - 100)
    output = Run(RECIPE, "--out", halfway, "--resume", *limit).wait(1)
    assert f"no room to write {halfway / 'metrics.jsonl'}" in output
    kept = (halfway / "metrics.jsonl").read_bytes()
    assert kept.endswith(b"\n") and whole.startswith(kept)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--seed", 1], "seed was 0, and is now 1"),
        (["--steps", 35], "is at step 40, past the 35 asked for"),
    ],
)
def test_a_changed_recipe_is_refused(finished, unbroken, flags, reason):
    assert reason in Run(RECIPE, "--out", finished, "--resume", *flags).wait(1)
    assert results(finished) == results(unbroken)
    assert (finished / "recipe.toml").read_text() == (unbroken / "recipe.toml").read_text()


@pytest.mark.heavy
def test_files_may_move_but_their_data_may_not_change(halfway, unbroken, tmp_path):
    moved = shutil.copytree(TOY, tmp_path / "moved")
    Run(moved / "toy.toml", "--out", halfway, "--resume").wait()
    assert results(halfway) == results(unbroken)
    (moved / "targets.txt").write_text("1\n-2\n0.25\n")
    output = Run(moved / "toy.toml", "--out", halfway, "--resume", "--steps", 50).wait(1)
    assert "the data in trainer.estimators.0.unroll.targets has changed" in output


@pytest.mark.slow
def test_a_run_survives_being_killed_at_random_moments(tmp_path):
    differing, _, landed = soak(RECIPE, tmp_path, kills=6)
    assert not differing
    assert landed.total() == 6 > landed["before the first new step"]
