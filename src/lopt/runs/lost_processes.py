"""Turns the crash with which JAX answers a lost process into a message.

When a process stops sending heartbeats, JAX's runtime aborts the others from C++, with a stack
trace and no call to Python. So what native code prints goes through a small process of its own,
this file run as a script, which outlives the abort. Timing the others from Python would instead
mistake a process that is busy for one that is frozen.
"""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator

_FATAL_ERROR = re.compile(
    rb"(?:Use error polling to propagate the following error to all tasks"
    rb"|Terminating process because the JAX distributed service.*absl::Status): (.*)"
)
_LINE_BEFORE_FATAL_ERROR = b"Polled an error from coordination service"
# gRPC's server can lose a race with its last request while `jax.distributed.shutdown` stops it.
_SHUTDOWN_CRASH = b"Check failed: queue.Pop() == nullptr"


def explain_lost_processes() -> None:
    """Sends native code's standard error through this script. Python's own goes straight out."""
    reader, writer = os.pipe()
    subprocess.Popen([sys.executable, "-I", __file__], stdin=reader, stdout=2)
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(writer, 2)
    os.close(reader)
    os.close(writer)


def _reword_fatal_error(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Passes lines on, up to the runtime's fatal error. A message replaces that and the rest."""
    lines = iter(lines)
    for line in lines:
        if fatal := _FATAL_ERROR.search(line):
            reason = fatal[1].strip()
            if reason.endswith(b":"):  # The number of the process is on the next line.
                reason += b" " + next(lines, b"").strip()
            yield (
                b"Error: Another process has frozen, died or cannot be reached. JAX reports: %s\n"
                b"To carry on, end every process and repeat the command with --resume.\n" % reason
            )
            break
        if _SHUTDOWN_CRASH in line:
            yield (
                b"Error: JAX crashed as the processes parted. Every step is saved. To carry on, "
                b"repeat the command with --resume.\n"
            )
            break
        if _LINE_BEFORE_FATAL_ERROR not in line:
            yield line
    for _ in lines:  # The run would block if nothing read the rest.
        pass


if __name__ == "__main__":
    # These reach every process that a launcher started.
    # This one ends when the run closes the pipe.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    for text in _reword_fatal_error(sys.stdin.buffer):
        os.write(1, text)
