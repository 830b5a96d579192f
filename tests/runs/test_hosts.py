"""Several real processes, on loopback."""

import functools
import shutil
import signal
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest

from lopt._internal.checks import UserError
from lopt.runs.compiled import CompiledTrainer
from lopt.runs.hosts import ClusterSettings
from lopt.storage.run_files import read_metrics
from tests.runs.processes import TOY, Run, host_flags, last_step, results

RECIPE = TOY / "toy.toml"


@contextmanager
def pair(folder, *flags, recipe=RECIPE, prepare=(None, None), second=()):
    """Process 1 is given a folder that it must neither need nor make."""
    outs = [["--out", folder], ["--out", folder.with_name("unseen"), *second]]
    with ExitStack() as stack:
        yield [
            stack.enter_context(Run(recipe, *flags, *out, *joining, prepare=first))
            for out, joining, first in zip(outs, host_flags(2), prepare, strict=True)
        ]
    assert not folder.with_name("unseen").exists()


def assert_close(folder, other):
    ours, theirs = (read_metrics(x / "metrics.jsonl") for x in (folder, other))
    for row, other_row in zip(ours, theirs, strict=True):
        assert row == pytest.approx(other_row, rel=1e-3)
    np.testing.assert_allclose(*(np.load(x / "optimizer.eqx") for x in (folder, other)), atol=1e-4)


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together") / "run"
    with pair(folder) as runs:
        return folder, [run.wait() for run in runs]


@pytest.mark.slow
def test_two_processes_give_the_result_of_one(together, unbroken):
    folder, (first, second) = together
    assert_close(folder, unbroken)
    assert "2 CPU devices in 2 processes" in first and "step 40/40" in first
    assert second == ""


@pytest.mark.slow
def test_a_checkpoint_of_one_process_resumes_on_two(halfway, unbroken):
    with pair(halfway, "--resume") as runs:
        assert "Resuming from step 30." in [run.wait() for run in runs][0]  # noqa: RUF015
    assert_close(halfway, unbroken)


@pytest.mark.slow
def test_a_checkpoint_of_two_processes_resumes_on_three_devices(together, unbroken, tmp_path):
    folder = shutil.copytree(together[0], tmp_path / "run")
    for file in folder.glob("checkpoints/*[34]0.*"):
        file.unlink()
    output = Run(RECIPE, "--out", folder, "--resume", "--devices", 3).wait()
    assert "3 CPU devices" in output and "Resuming from step 20." in output
    assert_close(folder, unbroken)


def _after_step_20(fault):
    advance = CompiledTrainer.advance

    def faulty(compiled, count):
        if compiled.step == 20:
            if fault == "raise":
                raise ZeroDivisionError("a fault of the user's")
            signal.raise_signal(signal.Signals[fault])
        return advance(compiled, count)

    mock.patch.object(CompiledTrainer, "advance", faulty).start()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("process", "fault"),
    [(0, "SIGKILL"), (1, "SIGKILL"), (1, "SIGTERM"), (0, "raise"), (1, "raise")],
)
def test_when_one_process_ends_all_do_and_the_run_resumes(together, tmp_path, process, fault):
    folder, prepare = tmp_path / "run", [None, None]
    prepare[process] = functools.partial(_after_step_20, fault)
    with pair(folder, prepare=prepare) as runs:
        status = {"SIGKILL": -9, "SIGTERM": 143, "raise": 1}[fault]
        failing_output = runs[process].wait(status)
        other = runs[1 - process].wait(143 if fault == "SIGTERM" else None, seconds=60)
    if fault == "raise":
        assert "ZeroDivisionError: a fault of the user's" in failing_output
    if fault == "SIGTERM":
        assert f"Step {last_step(folder)} is saved" in other and failing_output == ""
    with pair(folder, "--resume") as runs:
        for run in runs:
            run.wait()
    assert results(folder) == results(together[0])


def _freeze_after_step_20(frozen):
    mock.patch("lopt.runs.hosts._HEARTBEAT_SECONDS", 10).start()
    if frozen:
        _after_step_20("SIGSTOP")


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_process_ends_the_other(tmp_path, frozen):
    prepare = [functools.partial(_freeze_after_step_20, index == frozen) for index in (0, 1)]
    with pair(tmp_path / "run", prepare=prepare) as runs:
        output = runs[1 - frozen].wait(None)
    assert "detected fatal errors" in output


@pytest.mark.parametrize(
    ("cluster", "devices", "variables", "expected"),
    [
        (ClusterSettings("127.0.0.1:9", 2, 1), None, {}, None),
        (ClusterSettings("127.0.0.1:9", 2, 0), 2, {}, [0, 1]),
        (ClusterSettings("127.0.0.1:9", 2, 1), 2, {}, [2, 3]),
        (ClusterSettings("127.0.0.1:9", 2, 1), 2, {"CUDA_VISIBLE_DEVICES": "4,5"}, [0, 1]),
        (ClusterSettings("elsewhere:9", 2, 1), 2, {}, [0, 1]),
        (ClusterSettings("elsewhere:9", 2, 1), 2, {"JAX_LOCAL_DEVICE_IDS": "4,6,7"}, [4, 6]),
        (ClusterSettings(detect=True), 1, {}, None),
    ],
)
def test_a_process_asks_for_gpus_that_no_other_on_its_host_takes(
    cluster, devices, variables, expected
):
    with mock.patch.dict("os.environ", variables, clear=True):
        assert cluster.local_device_ids(devices) == expected


@pytest.mark.slow
def test_processes_with_different_recipes_refuse(tmp_path):
    with pair(tmp_path / "run", second=["--seed", 5]) as (first, second):
        assert "not process 0's: seed was 0, and is now 5" in second.wait(1)
        first.wait(None, seconds=60)


@pytest.mark.slow
def test_process_0_validates_and_compares_by_itself(tmp_path):
    evaluation = ["--set", "evaluation={baselines=[], num_seeds=1}", "--steps", 3]
    with pair(tmp_path / "run", *evaluation, recipe=TOY / "validated.toml") as runs:
        for run in runs:
            run.wait()
    assert (tmp_path / "run" / "best.eqx").exists()
    assert (tmp_path / "run" / "evaluation.json").exists()


def _mock_detection():
    def initialize(*addresses, **options):
        print(addresses, options["cluster_detection_method"], options["local_device_ids"])
        raise ValueError("coordinator_address should be defined.")

    mock.patch("jax.distributed.initialize", initialize).start()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--detect-cluster"], "(None, None, None) None None"),
        (
            ["--coordinator", "127.0.0.1:9", "--num-processes", 2, "--process-id", 1],
            "('127.0.0.1:9', 2, 1) deactivate [1]",
        ),
    ],
)
def test_only_its_flag_turns_on_cluster_detection(tmp_path, flags, expected):
    lines = Run(RECIPE, *flags, cwd=tmp_path, prepare=_mock_detection).wait(1).splitlines()
    assert expected in lines
    assert any(line.startswith("Error: Could not join the other processes") for line in lines)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("localhost:1",), "also needs --num-processes and --process-id"),
        ((None, 2, 0), "also needs --coordinator"),
        (("localhost", 2, 0), "must be HOST:PORT"),
        (("localhost:70000", 2, 0), "must be HOST:PORT"),
        (("localhost:1", 2, 2), "from 0 to 1, got 2"),
    ],
)
def test_flags_that_could_only_hang_are_refused(arguments, reason):
    with pytest.raises(UserError, match=reason):
        ClusterSettings(*arguments)
