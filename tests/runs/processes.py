"""Runs `lopt` in real processes, forked from one that has already imported JAX."""

import functools
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

TOY = Path(__file__).parent / "toy"
DEADLINE = 240

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lopt.cli", "lopt.recipes.running"])


@functools.cache
def _compiled():
    return tempfile.TemporaryDirectory(prefix="lopt-compiled-")


def environment():
    """One compilation cache for every process, and no proxy between them."""
    kept = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    return kept | {"LOPT_CACHE_DIR": _compiled().name, "JAX_PLATFORMS": "cpu"}


def host_flags(count):
    """For each of `count` processes, the flags that join them on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = ["--coordinator", address, "--num-processes", count]
    return [[*flags, "--process-id", index] for index in range(count)]


class Run:
    """`lopt recipe run ARGUMENTS`, started at once, on one device unless they say otherwise.

    `prepare` is called first in the new process. Without `report`, the run draws no report.
    `command` replaces `run`.
    """

    def __init__(self, *arguments, cwd=None, prepare=None, report=False, command="run"):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        devices = [] if command == "check" else ["--devices", "1"]
        arguments = ["recipe", command, *devices, *map(str, arguments)]
        settings = (arguments, cwd or Path.cwd(), environment(), self._log.name, prepare, report)
        self.process = _CONTEXT.Process(target=_main, args=settings, daemon=True)
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait(self, status=0, seconds=DEADLINE):
        """Waits for the exit status, or with `None` for any failure. Returns what was printed."""
        self.process.join(seconds)
        found = self.process.exitcode
        self.kill()
        assert found is not None, f"Still running after {seconds} s:\n{self.output}"
        assert found != 0 if status is None else found == status, f"Exit {found}:\n{self.output}"
        return self.output

    def wait_until(self, condition, pause=0.01):
        deadline = time.monotonic() + DEADLINE
        while not condition():
            assert self.process.is_alive() and time.monotonic() < deadline, self.output
            time.sleep(pause)

    def kill(self):
        if self.process.is_alive():
            self.process.kill()
        self.process.join()

    def usage(self):
        return psutil.Process(self.process.pid)


def last_step(folder):
    """The last step in a run's metrics, read from their end."""
    try:
        with (folder / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 8192))
            line = file.read().split(b"\n")[-2]
    except (FileNotFoundError, IndexError):
        return 0
    return int(line.removeprefix(b'{"step": ').partition(b",")[0])


def results(folder):
    """The bytes of everything that must not depend on how often a run was stopped."""
    last = max((folder / "checkpoints").glob("step-*.eqx"))
    files = [last, last.with_suffix(".json"), folder / "metrics.jsonl"]
    files += [x for name in ("optimizer", "best", "model") for x in folder.glob(f"{name}.*")]
    return {file.name: file.read_bytes() for file in files}


def _main(arguments, cwd, variables, log, prepare, report):
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(cwd)
    with Path(log).open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if not report:
        mock.patch("lopt.runs.launch.write_report").start()
    if prepare is not None:
        prepare()
    sys.argv = ["lopt", *arguments]
    from lopt.cli import main

    main()
