"""The command's cache of compiled programs, in real processes."""

import functools
import os
from unittest import mock

import jax
import pytest

from tests.runs.processes import TOY, Run


def _use_cache(folder, size):
    def count(event, **_):
        if event.endswith(("cache_hits", "cache_misses")):
            print(event.rpartition("/")[2])

    os.environ["LOPT_CACHE_DIR"] = str(folder)
    mock.patch("lopt._internal.cache._COMPILED_BYTES", size).start()
    jax.monitoring.register_event_listener(count)


@pytest.mark.slow
def test_a_truncated_entry_is_replaced_and_old_ones_make_room(tmp_path):
    def run(size):
        prepare = functools.partial(_use_cache, tmp_path, size)
        return Run(TOY / "toy.toml", "--steps", 1, cwd=tmp_path, prepare=prepare).wait()

    run(10**9)
    compiled = tmp_path / "compiled"
    size = sum(entry.stat().st_size for entry in compiled.glob("*-cache")) + 10**5
    [entry] = compiled.glob("jit_init-*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    # As a cache with no bound leaves its entries: with no time of use beside them.
    (compiled / "jit_old-0-cache").write_bytes(bytes(10**6))

    output = run(size)
    assert output.count("cache_misses") == 1 and "Warning" not in output
    assert not (compiled / "jit_old-0-cache").exists()
    assert sum(entry.stat().st_size for entry in compiled.glob("*-cache")) <= size
    output = run(size)
    assert output.count("cache_hits") == 2 and "cache_misses" not in output
