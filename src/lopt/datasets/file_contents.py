"""Reads a file's bytes and characters, within limits on its size and on memory.

The readers' messages speak of the file as "It", and `naming_file` puts its path in front of them.
"""

import contextlib
import gzip
import hashlib
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from lopt._internal.checks import suggest
from lopt._internal.memory import host_memory
from lopt._internal.text import decode_text, tidy_text

MAX_BYTES = 2**30


@contextlib.contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """Puts the file's name in front of any `ValueError` about its contents."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_bytes(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    """A file's contents, unpacked if it is gzipped."""
    check_is_file(path)
    check_size(path.stat().st_size, max_bytes)
    content = path.read_bytes()
    if not content.startswith(b"\x1f\x8b"):
        return content
    packed = gzip.GzipFile(fileobj=io.BytesIO(content))
    unpacked = io.BytesIO()
    try:
        # Unpack 16 MiB at a time, so that a file that is too large is refused early.
        while unpacked.write(packed.read(2**24)):
            check_size(unpacked.tell(), max_bytes)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"The gzip file is damaged or cut short ({error}).") from None
    return unpacked.getvalue()


def file_checksum(path: Path) -> str:
    """A file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_size(size: int, max_bytes: int) -> None:
    """Refuses a file, or what it unpacks to, of more than `max_bytes`."""
    if size > max_bytes:
        raise ValueError(
            f"It holds at least {size:,} bytes, and the limit is {max_bytes:,}. It would be kept "
            "in memory: use a part of it, raise `max_bytes`, or read it as it is needed with "
            "`from_source` or `from_tokens`."
        )


def check_memory(size: int, advice: str) -> None:
    """Refuses to make a data set of `size` bytes if it and its copy on the device cannot fit."""
    if 2 * size > host_memory():
        raise ValueError(
            f"Loading the data would take {2 * size / 2**30:,.1f} GiB of memory, and this "
            f"machine has {host_memory() / 2**30:,.1f} GiB. {advice}"
        )


def decode(content: bytes, encoding: str | None, *others: str) -> str:
    """Decodes a file's bytes, and converts each line end to LF.

    Without an `encoding`, the text must be in UTF-8, UTF-16, UTF-32 or one of the `others`.
    """
    try:
        if encoding:
            text = tidy_text(content.decode(encoding))
        else:
            text = decode_text(content, ["utf_8", "utf_16", "utf_32", *others])
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"`encoding` must name the file's encoding ({error}).") from None
    if text is None or "\0" in text:
        raise ValueError(
            "It has zero bytes, or others that are not text in UTF-8. Save it as plain UTF-8, or "
            "pass the `encoding` that it was saved in."
        )
    return text


def check_is_file(path: Path) -> None:
    """Refuses a folder, a pipe, or a path that leads nowhere."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, not a file.")
    if not path.exists():
        names = [entry.name for entry in path.parent.glob("*")]
        hint = suggest(path.name, names)
        hint = f" {hint}" if hint.startswith("Did you mean") else ""
        raise FileNotFoundError(f"There is no file {path}.{hint}")
    if not path.is_file():
        raise OSError(f"{path} is a pipe or a device. Save its contents to a file first.")
