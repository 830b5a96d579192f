"""Compiled programs are kept on disk, and the caller's settings of JAX stay as they were."""

import os
import stat

import jax
import jax.random as jr
import optax
import pytest

import lopt
from lopt._internal import cache
from tests.runs.processes import TOY
from tests.runs.toy.toy import Drift, Push

TASK = lopt.tasks.Quadratics(2)
CALLS = {
    "run": lambda: lopt.run(
        lopt.Trainer(lopt.PES(Drift(TOY / "targets.txt"), num_tasks=4, window=2), optax.sgd(0.1)),
        Push(),
        steps=1,
        progress=False,
    ),
    "evaluate": lambda: lopt.evaluate(optax.sgd(0.1), TASK, num_steps=2, key=jr.key(0)),
    "tune": lambda: lopt.tune(optax.sgd, [0.1], TASK, num_steps=2, key=jr.key(0)),
    "compare": lambda: lopt.compare({"a": optax.sgd(0.1)}, TASK, num_steps=2, baselines=[]),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOPT_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    return tmp_path / "compiled"


@pytest.mark.heavy
@pytest.mark.parametrize("name", CALLS)
def test_a_second_call_compiles_nothing_and_no_setting_is_left_changed(name, folder):
    events, settings = [], dict(jax.config.values)

    def listen(event, **_):
        events.append(event.rpartition("/")[2])

    jax.clear_caches()
    CALLS[name]()
    jax.clear_caches()
    jax.monitoring.register_event_listener(listen)
    try:
        CALLS[name]()
    finally:
        jax.monitoring.unregister_event_listener(listen)
    assert "cache_hits" in events and "cache_misses" not in events
    assert jax.config.values == settings and stat.S_IMODE(folder.stat().st_mode) == 0o700

    files = set(folder.iterdir())
    jax.jit(lambda x: 7 * x + 11)(1.0)
    assert set(folder.iterdir()) == files


def test_a_user_who_has_chosen_no_cache_gets_none(folder, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    with cache.compilation_cache():
        jax.jit(lambda x: 5 * x + 13)(1.0)
    assert not folder.exists()


def test_a_cache_that_cannot_be_written_is_done_without(folder, recwarn):
    folder.write_text("")
    with cache.compilation_cache():
        assert jax.jit(lambda x: 3 * x + 17)(1.0) == 20
    assert not recwarn


def test_the_oldest_files_make_room(folder, monkeypatch):
    folder.mkdir()
    for age, name in enumerate("abc"):
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (1000 - age, 1000 - age))
    monkeypatch.setattr(cache, "_MAX_CACHE_BYTES", 250)
    with cache.compilation_cache():
        assert sorted(file.name for file in folder.iterdir()) == ["a", "b"]
