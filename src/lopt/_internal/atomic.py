"""Writes that happen whole or not at all, whenever the process or the machine dies.

The data goes to a temporary file in the same folder, is synced, and is then renamed into place.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_FILE_PATTERN = ".*.partial"
"""The pattern of the temporary files that a killed writer leaves behind."""


def write_atomically(path: str | Path, data: bytes) -> None:
    """Replaces the file at `path`, which on return is on the disk. A failure leaves the old one."""
    with staged(Path(path), data) as temporary:
        move(temporary, Path(path))


@contextmanager
def staged(path: Path, data: bytes) -> Iterator[Path]:
    """Puts `data` on the disk beside `path`, in a file that is removed unless it gets moved."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with naming_path_in_errors(path), temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield temporary
    finally:
        with suppress(OSError):
            temporary.unlink()


def move(source: Path, target: Path) -> None:
    """Renames a file within its folder, and waits until the disk knows."""
    with naming_path_in_errors(target):
        source.replace(target)
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def naming_path_in_errors(path: Path) -> Iterator[None]:
    """Makes errors name `path`: a failed write names no file, or a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
