"""Sweeps on an executor's workers, on loopback, of which some die and some can do nothing."""

import collections
import multiprocessing
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest

import lopt
from lopt.runs import dispatch
from tests.runs.processes import DEADLINE, TOY, Run, environment, last_step, results

SIGMA = "trainer.estimators.drift.sigma"
FLAGS = [TOY / "toy.toml", "--grid", f"{SIGMA}=0.1,0.2", "--seeds", 2, "--steps", 400]


def on_threads(work, jobs, count):
    """Each thread stands for a process."""
    with mock.patch("os.getpid", threading.get_ident), ThreadPoolExecutor(count) as executor:
        return {job: result for job, *result in dispatch.dispatch(work, jobs, executor)}


def test_a_worker_that_can_do_nothing_uses_up_no_job():
    broken, attempts, has_failed = {}, collections.Counter(), threading.Event()

    def work(job):
        if broken.setdefault("worker", threading.get_ident()) == threading.get_ident():
            time.sleep(0.01)
            has_failed.set()
            raise MemoryError("no room")
        has_failed.wait()
        time.sleep(0.02)
        attempts[job] += 1
        return "finished", str(1 // (job != 3))

    found = on_threads(work, range(12), 2)
    assert found.pop(3) == ["failed", "ZeroDivisionError: integer division or modulo by zero"]
    assert list(found.values()) == [["finished", "1"]] * 11


def test_jobs_that_fail_everywhere_end_with_their_errors():
    assert on_threads(lambda job: {}[job], [7], 1) == {7: ["failed", "KeyError: 7"]}


@pytest.fixture(scope="module")
def unbroken_sweep(tmp_path_factory):
    Run(*FLAGS, "--out", folder := tmp_path_factory.mktemp("sweep"), command="sweep").wait()
    return folder


def assert_same(folder, other):
    assert [row["status"] for row in lopt.read_runs(folder)] == ["finished"] * 4
    for row in lopt.read_runs(other):
        assert results(folder / row["run"]) == results(other / row["run"])


def kill_a_worker_in_mid_run(sweep, workers):
    def kill():
        for worker in workers():
            for file in (x.path for x in worker.open_files() if x.path.endswith("metrics.jsonl")):
                if 20 < last_step(Path(file).parent) < 300:
                    worker.send_signal(signal.SIGKILL)
                    return True

    sweep.wait_until(kill)


def allow_children():
    multiprocessing.current_process().daemon = False


@pytest.mark.slow
def test_a_local_worker_that_is_killed_is_replaced(tmp_path, unbroken_sweep):
    flags = [*FLAGS, "--out", tmp_path, "--workers", 2]
    with Run(*flags, command="sweep", prepare=allow_children) as sweep:
        kill_a_worker_in_mid_run(sweep, sweep.usage().children)
        sweep.wait()
    assert_same(tmp_path, unbroken_sweep)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_local_workers_end_with_the_command_and_it_resumes(tmp_path, unbroken_sweep, name):
    flags = [*FLAGS, "--out", tmp_path, "--workers", 2, "--resume"]
    with Run(*flags, command="sweep", prepare=allow_children) as sweep:
        sweep.wait_until(lambda: any(tmp_path.glob("*/checkpoints/*.json")))
        workers = sweep.usage().children()
        sweep.usage().send_signal(signal.Signals[name])
        sweep.wait(None)
    alive = psutil.wait_procs(workers, 10)[1]
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    Run(*flags, command="sweep", prepare=allow_children).wait()
    assert_same(tmp_path, unbroken_sweep)


@pytest.mark.slow
def test_a_dask_worker_that_is_killed_changes_no_result(tmp_path, unbroken_sweep):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, env=environment(), **options) as cluster:
        cluster.wait_for_workers(2, DEADLINE)
        workers = [psutil.Process(nanny.pid) for nanny in cluster.workers.values()]
        flags = [*FLAGS, "--out", tmp_path, "--dask", cluster.scheduler_address]
        with Run(*flags, command="sweep") as sweep:
            kill_a_worker_in_mid_run(sweep, lambda: workers)
            sweep.wait()
    assert_same(tmp_path, unbroken_sweep)
