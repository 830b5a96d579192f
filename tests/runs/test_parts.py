"""The parts of a run that need no process of their own."""

import errno
import math
import os
import signal
import tomllib
from unittest import mock

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from lopt._internal.checks import UserError
from lopt._internal.records import encode_record
from lopt.runs.checkpoints import CheckpointPolicy, Checkpoints
from lopt.runs.folder import RunFolder, default_folder, keep_copies, keep_replaced_results
from lopt.runs.loop import Stopped, StopRequest
from lopt.runs.plan import RunPlan, changed_settings
from lopt.runs.progress import ProgressDisplay
from lopt.storage.run_files import MetricsLog, read_metrics

STATE = {"x": np.arange(3.0)}


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in (9, 10, 11):
        checkpoints.save(step, {"x": STATE["x"] * step}, keep=2)
    assert checkpoints.steps() == [10, 11]
    return checkpoints


def _flip(path, index=-1):
    data = bytearray(path.read_bytes())
    data[index] ^= 2
    path.write_bytes(data)


@pytest.mark.parametrize("suffix", [".eqx", ".json"])
@pytest.mark.parametrize("damage", [_flip, os.unlink, lambda path: path.write_bytes(b"")])
def test_damage_to_either_file_falls_back_and_is_set_aside(checkpoints, suffix, damage):
    damaged, warnings = checkpoints.path(11).with_suffix(suffix), []
    damage(damaged)
    assert checkpoints.newest(STATE, warnings.append) == (10, checkpoints.path(10).read_bytes())
    assert len(warnings) == 1 and str(damaged) in warnings[0]
    assert checkpoints.steps() == [10] and list(checkpoints.folder.glob("*11*.damaged"))


def test_a_run_does_not_quietly_start_again_when_all_are_damaged(checkpoints):
    _flip(checkpoints.path(10))
    _flip(checkpoints.path(11))
    with pytest.raises(UserError, match="No checkpoint can be used"):
        checkpoints.newest(STATE, print)
    assert checkpoints.steps() == [10, 11]


def test_a_checkpoint_of_other_code_or_a_newer_lopt_is_not_taken_for_damaged(checkpoints):
    with pytest.raises(UserError, match=r"float64\[3\].*float64\[4\]"):
        checkpoints.newest({"x": np.zeros(4)}, print)
    checkpoints.path(11).with_suffix(".json").write_bytes(encode_record("lopt.module", 99, {}))
    with pytest.raises(UserError, match="Upgrade lopt"):
        checkpoints.newest(STATE, print)
    assert checkpoints.steps() == [10, 11]


def test_nothing_is_pruned_until_the_new_checkpoint_is_on_the_disk(checkpoints):
    with mock.patch("os.fsync", side_effect=OSError(errno.EIO, "")), pytest.raises(OSError):
        checkpoints.save(12, STATE, keep=1)
    assert checkpoints.steps() == [10, 11]


@pytest.mark.parametrize("wrong", [{"every": 0}, {"seconds": math.nan}, {"keep": 0}])
def test_a_policy_checks_its_arguments(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        CheckpointPolicy(**wrong)


@given(cut=st.integers(0, 150), step=st.integers(0, 6))
def test_a_log_cut_anywhere_keeps_its_whole_lines_up_to_the_step(tmp_path_factory, cut, step):
    path = tmp_path_factory.getbasetemp() / "metrics.jsonl"
    text = "".join(f'{{"step": {n}, "loss": 0.5}}\n' for n in range(1, 6))[:cut]
    path.write_text(text)
    assert len(read_metrics(path)) == text.count("\n")
    log = MetricsLog(path, step)
    log.append([{"step": step + 1, "loss": math.inf}])
    log.close()
    *old, new = read_metrics(path)
    assert log.found_step == min(step, text.count("\n"))
    assert old == [{"step": n + 1, "loss": 0.5} for n in range(log.found_step)]
    assert new["step"] == step + 1 and math.isnan(new["loss"])


@pytest.mark.parametrize("line", [b"\0\0", b"[1]", b'{"loss": 1}', b'{"step": 2, "loss": "x"}'])
def test_a_damaged_line_is_named(tmp_path, line):
    (tmp_path / "m").write_bytes(b'{"step": 1}\n' + line + b"\n")
    with pytest.raises(UserError, match="Line 2 of"):
        read_metrics(tmp_path / "m")


RECIPE = {
    "steps": 5,
    "define": {"a": {"ref": "b"}, "b": {"size": 8}, "held_out": {"size": 8}},
    "trainer": {"estimators": {"x": {"data": {"ref": "a"}}, "y": {"path": "/a/b.csv", "n": 1}}},
    "evaluation": {"tasks": [{"ref": "held_out"}]},
}


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("steps = 5", "steps = 50", None),
        ("n = 1", "n = 1.0", None),
        ("/a/b.csv", "/c/b.csv", None),
        ("held_out]\nsize = 8", "held_out]\nsize = 9", None),
        ("b]\nsize = 8", "b]\nsize = 9", "define.b.size was 8, and is now 9"),
        ("n = 1", "", "trainer.estimators.y.n was 1, and is now not set"),
        ("b.csv", "c.csv", "trainer.estimators.y.path was '/a/b.csv', and is now '/a/c.csv'"),
        ("steps = 5", "validation = false", None),
        (
            "[define.a]",
            "[trainer.estimators.y.more]\n[define.a]",
            "trainer.estimators were in the order ['x', 'y'], and are now in the order ['y', 'x']",
        ),
    ],
)
def test_only_a_change_that_affects_training_keeps_a_run_from_resuming(old, new, difference):
    text = tomli_w.dumps(RECIPE)
    assert old in text
    differences = changed_settings(RECIPE, tomllib.loads(text.replace(old, new)))
    assert differences[-1:] == ([difference] if difference else [])


def test_the_default_folder_is_the_next_number_or_on_resuming_the_last(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def both():
        return [default_folder(tmp_path / "a+b.toml", resume=x).name for x in (False, True)]

    assert both() == ["a+b", "a+b"]
    for name in ("a+b-2", "a+b-9", "a+b-10", "a+b-large"):
        (tmp_path / "runs" / name).mkdir(parents=True)
    assert both() == ["a+b-11", "a+b-10"]


def test_a_run_of_a_newer_lopt_is_refused_and_unlocked(tmp_path):
    plan = mock.Mock(RunPlan, is_recipe=True, table={})
    plan.name = "name"
    with RunFolder(tmp_path, resume=False) as folder:
        folder.begin(plan, {}, is_fresh=True)
    (tmp_path / "run.json").write_bytes(encode_record("lopt.run", 99, {}))
    for _ in range(2):
        with pytest.raises(UserError, match="format version 99"), RunFolder(tmp_path, resume=True):
            pass


def test_only_a_later_second_ctrl_c_breaks_into_a_deferred_stop():
    before = signal.getsignal(signal.SIGTERM)
    with mock.patch("time.monotonic", return_value=0.0) as clock, StopRequest() as stop:  # noqa: SIM117
        with stop.deferred():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            clock.return_value = 5.0
            signal.raise_signal(signal.SIGTERM)
            assert stop.signal_number == signal.SIGINT
            with pytest.raises(Stopped):
                signal.raise_signal(signal.SIGINT)
    with StopRequest(), pytest.raises(Stopped):
        signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_loss_rate_and_time_left(capsys, monkeypatch, terminal):
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    with (
        mock.patch("time.monotonic", return_value=0.0) as clock,
        (display := ProgressDisplay(8000)).showing(100),
    ):
        clock.return_value = 1.5
        display.show([{"step": 101 + n, "loss": x} for n, x in enumerate([1.0, math.nan, 2.0])])
    output = capsys.readouterr().out
    assert "step 103/8000  loss 1.500  2.0 steps/s  1:05:48 left" in output
    assert ("\x1b[" in output) == terminal


def test_a_copy_replaces_no_other_and_is_not_repeated(tmp_path):
    for text in ("first", "first", "second", "second"):
        (tmp_path / "a.json").write_text(text)
        keep_copies(tmp_path, ["a.json", "absent.png"], 7)
    copies = {file.name: file.read_text() for file in tmp_path.glob("*-step-*")}
    assert copies == {"a-step-7.json": "first", "a-step-7-2.json": "second"}


def test_a_run_with_no_checkpoint_keeps_its_metrics_when_it_starts_again(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(rows := '{"step": 1}\n{"step": 2}\n')
    keep_replaced_results(tmp_path, 0, 1, print)
    assert (tmp_path / "metrics-step-2.jsonl").read_text() == rows
