"""The executors of `lopt recipe sweep`: processes on this machine, or a Dask cluster."""

import importlib
import multiprocessing
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from lopt._internal.checks import UserError
from lopt.cli.process import plain_warnings, start_jax


@contextmanager
def choose_executor(
    workers: int | None, dask: str | None, devices: int | None
) -> Iterator[Executor | None]:
    """The executor that the flags ask for, or `None` if this process is to make the runs."""
    if workers and dask:
        raise UserError("Give --workers or --dask, but not both.")
    if dask:
        try:
            distributed = importlib.import_module("distributed")
        except ModuleNotFoundError:
            raise UserError("--dask needs Dask: install lopt with its `dask` extra.") from None
        try:
            client = distributed.Client(dask)
        except (OSError, ValueError) as error:
            raise UserError(f"Dask's scheduler at {dask} cannot be reached: {error}") from error
        with client:
            yield client.get_executor()
    elif workers:
        with LocalWorkers(workers, devices) as executor:
            yield executor
    else:
        yield None


class LocalWorkers(ThreadPoolExecutor):
    """Processes that each have their own share of the cores, and their own GPUs.

    Unlike a `ProcessPoolExecutor`, it replaces a process that dies. Each job is sent to a process
    by one of this executor's threads, which waits for the result.
    """

    def __init__(self, count: int, devices: int | None):
        super().__init__(count)
        self._count = count
        self._devices = devices
        self._processes = {}  # Each worker's process and pipe, by its index.
        self._start_lock = threading.Lock()
        self._is_closed = False
        self._idle = queue.SimpleQueue()  # The indices of the workers that have no job.
        for index in range(count):
            self._idle.put(index)

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future:  # pyright: ignore[reportIncompatibleMethodOverride]
        return super().submit(self._call, function, arguments)

    def __exit__(self, *exception: object) -> None:
        """Stops the workers, each of which first saves any run that it is making."""
        self.shutdown(wait=False, cancel_futures=True)
        with self._start_lock:
            self._is_closed = True
            for process, _ in self._processes.values():
                process.terminate()
        for process, _ in self._processes.values():
            process.join()

    def _call(self, function: Callable[..., Any], arguments: tuple) -> Any:
        index = self._idle.get()
        try:
            process, pipe = self._ensure_started(index)
            with suppress(EOFError, OSError):
                pipe.send((function, arguments))
                return pipe.recv()
            process.join()
            raise ChildProcessError(f"It ended with status {process.exitcode}.")
        finally:
            self._idle.put(index)

    def _ensure_started(self, index: int) -> tuple[Any, Any]:
        """The process and the pipe of worker `index`, which is started if it is not alive."""
        with self._start_lock:
            is_alive = index in self._processes and self._processes[index][0].is_alive()
            if not (is_alive or self._is_closed):
                if hasattr(os, "sched_setaffinity"):  # The process inherits this thread's cores.
                    cores = sorted(os.sched_getaffinity(os.getpid()))
                    os.sched_setaffinity(0, cores[index % len(cores) :: self._count])
                ours, theirs = multiprocessing.Pipe()
                context = multiprocessing.get_context("spawn")
                process = context.Process(target=_serve, args=(theirs, index, self._devices))
                process.start()
                theirs.close()
                self._processes[index] = process, ours
            return self._processes[index]


def _serve(pipe: Any, index: int, devices: int | None) -> None:
    """A worker's main loop. It exits when its parent does, so that it leaves no folder locked."""

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # pyright: ignore[reportOptionalMemberAccess]
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    with suppress(EOFError, KeyboardInterrupt), plain_warnings():
        import jax

        start_jax(devices)
        per_worker = devices or 1
        gpus = ",".join(str(index * per_worker + x) for x in range(per_worker))
        jax.config.update("jax_cuda_visible_devices", gpus)
        jax.config.update("jax_rocm_visible_devices", gpus)
        while True:
            function, arguments = pipe.recv()
            pipe.send(function(*arguments))
