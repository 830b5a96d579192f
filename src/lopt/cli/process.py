"""What only a process of its own may do: set JAX up, join other hosts, and exit with a message.

The library only raises errors, and changes no global setting. Whatever would interfere with a
user's own program is done here instead.
"""

import errno
import logging
import os
import shlex
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from lopt._internal.checks import UserError
from lopt.storage.run_files import RECIPE, RECORD

if TYPE_CHECKING:
    from lopt.runs.hosts import ClusterSettings

_ERROR = typer.style("Error:", fg="red", bold=True)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Ends the command with one message, and no traceback, if the fault is in what it was given."""
    try:
        yield
    except (UserError, OSError) as error:
        typer.echo(f"{_ERROR} {error}", err=True)
        raise typer.Exit(1) from error


def start_jax(devices: int | None = None) -> None:
    """Sets up one CPU device per core, without starting a backend."""
    import jax

    from lopt.parallel.backend import use_cpu_cores

    already_set = jax.config.values["jax_num_cpu_devices"] > 0
    if devices is not None or not already_set:
        use_cpu_cores(devices)


class RunProcess:
    """One process of `lopt recipe run` or `sweep`, which says how to resume a run that stops.

    **Attributes:**

    - `folder`: The run's folder, once the command has chosen it.
    """

    def __init__(self, devices: int | None, cluster: "ClusterSettings"):
        self._devices, self._cluster = devices, cluster
        self._on_several_hosts = cluster.is_requested
        self.folder: Path | None = None
        self._process_index = 0
        self._made_folders: list[Path] = []

    def supervise(self, work: Callable[[], None]) -> int:
        """Joins the other processes, calls `work`, and returns the exit status."""
        import jax

        from lopt.runs.loop import Stopped, StopRequest

        status = 1
        try:
            with plain_warnings(), StopRequest() as stop:
                start_jax(self._devices)
                if self._on_several_hosts:
                    with stop.fatal():
                        self._cluster.join(self._devices)
                    self._process_index = jax.process_index()
                work()
            return 0
        except Stopped as stopped:
            status = 128 + stopped.signal
            if self._process_index == 0:
                self._print_error(f"Stopped by {stopped.signal.name}.{self._how_to_resume()}")
        except (UserError, OSError) as error:
            self._print_error(f"{_ERROR} {self._describe_error(error)}")
        except Exception:
            if not jax.distributed.is_initialized():
                raise
            hint = "If another process failed first, its output has the cause."
            self._print_error(traceback.format_exc() + hint + self._how_to_resume())
        finally:
            with suppress(OSError):  # Only empty folders go, so they stay if the run began.
                for folder in reversed(self._made_folders):
                    folder.rmdir()
        if self._on_several_hosts and jax.distributed.is_initialized():
            _exit_at_once(status)
        return status

    def choose_folder(self, out: Path | None, recipe: Path, resume: bool) -> Path:
        """The run's folder. A new default is made at once, so that no other run chooses it."""
        from lopt.runs.folder import default_folder

        self.folder = out or default_folder(recipe, resume=resume)
        if out or resume or self._process_index != 0:
            return self.folder
        # If another run makes the folder first, try the next name.
        while self.folder not in self._made_folders:
            self.folder = default_folder(recipe, resume=False)
            for folder in self.folder.parent, self.folder:
                with suppress(FileExistsError):
                    folder.mkdir()
                    self._made_folders.append(folder)
        return self.folder

    def _print_error(self, message: str) -> None:
        prefix = f"Process {self._process_index}: " if self._process_index else ""
        typer.echo(prefix + message, err=True)

    def _describe_error(self, error: Exception) -> str:
        if not isinstance(error, OSError) or error.filename is None:
            return str(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return (
                f"There is no room to write {error.filename} ({error.strerror}). Free some space."
                f"{self._how_to_resume()}"
            )
        return f"{error.filename}: {error.strerror}."

    def _how_to_resume(self) -> str:
        """Advice to append to a message, with a leading space; or nothing, if no run has begun."""
        from lopt.runs.checkpoints import Checkpoints
        from lopt.storage.sweep_files import SWEEP

        if self._process_index or self.folder is None:
            return ""
        if not any((self.folder / name).exists() for name in (RECORD, SWEEP)):
            return ""
        recipe = self.folder.resolve() / RECIPE
        if not recipe.exists():
            return " To carry on, repeat the command with --resume."
        command = ["lopt", "recipe", "run", str(recipe), "--resume"]
        if self._devices:
            command += ["--devices", str(self._devices)]
        steps = Checkpoints(self.folder / "checkpoints").steps()
        saved = f"Step {steps[-1]} is saved" if steps else "There is no checkpoint yet"
        where = " on every process, with the flags that join them" if self._on_several_hosts else ""
        return f" {saved}. To carry on, run{where}:\n  {shlex.join(command)}"


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = typer.style("Warning:", fg="yellow", bold=True)
        with suppress(OSError):
            typer.echo(f"{label} {record.getMessage()}", err=True)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Prints the warnings that a run logs."""
    logger = logging.getLogger("lopt")
    printer = _WarningPrinter(logging.WARNING)
    logger.addHandler(printer)
    try:
        yield
    finally:
        logger.removeHandler(printer)


def _exit_at_once(status: int) -> None:
    """Ends this process. A normal exit would wait for the others, as they wait for this one."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
