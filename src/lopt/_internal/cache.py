"""Where lopt keeps what it can fetch or compute again, and JAX's compilation cache within it.

JAX is imported only by the function that needs it, so that finding the folder stays quick.
"""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs

_MAX_CACHE_BYTES = 500_000_000
_FOLDER_SETTING = "jax_compilation_cache_dir"
_MIN_SECONDS_SETTING = "jax_persistent_cache_min_compile_time_secs"

# JAX's settings belong to the process. The call that holds this lock has changed them.
_changing_settings = threading.Lock()


def cache_dir() -> Path:
    """`LOPT_CACHE_DIR` if it is set, or else the platform's cache folder for lopt."""
    return Path(os.environ.get("LOPT_CACHE_DIR") or platformdirs.user_cache_dir("lopt"))


@contextmanager
def compilation_cache() -> Iterator[None]:
    """Within this, compiled programs are kept on disk. JAX's settings are put back afterwards.

    It does nothing if the user has chosen a cache, or none, or if lopt's folder cannot be written.
    Nor does it on several hosts, where a cached program and a new one can wait for each other.
    """
    import jax

    settings = jax.config.values
    user_has_chosen = (
        settings[_FOLDER_SETTING] is not None or "JAX_COMPILATION_CACHE_DIR" in os.environ
    )
    folder = None
    if not user_has_chosen and not jax.distributed.is_initialized():
        folder = _prepare_folder(cache_dir() / "compiled")
    # If the lock is taken, another call has already turned the cache on.
    if folder is None or not _changing_settings.acquire(blocking=False):
        yield
        return

    before = {name: settings[name] for name in (_FOLDER_SETTING, _MIN_SECONDS_SETTING)}
    try:
        _change_settings({_FOLDER_SETTING: str(folder), _MIN_SECONDS_SETTING: 0.0})
        yield
    finally:
        _change_settings(before)
        _changing_settings.release()


def _change_settings(settings: dict[str, Any]) -> None:
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()  # JAX reads them only once.


@functools.cache
def _prepare_folder(folder: Path) -> Path | None:
    """Makes the folder, and deletes its oldest files if it has grown too large.

    A program can hold a copy of the user's data, so nobody else may read the folder.
    """
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        stats = {file: file.stat() for file in folder.iterdir() if file.is_file()}
        newest_first = sorted(stats, key=lambda file: -stats[file].st_mtime)
        total_bytes = 0
        for file in newest_first:
            total_bytes += stats[file].st_size
            if total_bytes > _MAX_CACHE_BYTES:
                file.unlink()
    return folder if folder.is_dir() and os.access(folder, os.W_OK) else None
