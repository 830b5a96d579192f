"""How much memory this process may use."""

import os
import sys
from contextlib import suppress
from pathlib import Path

# Where versions 2 and 1 of Linux's control groups keep a container's limit.
_LIMIT_FILES = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def host_memory() -> int:
    """The machine's bytes of memory, or its container's. On Windows, no limit is known."""
    limits = [sys.maxsize]
    if sys.platform != "win32":
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in _LIMIT_FILES:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)
