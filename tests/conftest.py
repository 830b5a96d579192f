import gc
import os

import jax
import pytest
from hypothesis import settings
from typer.testing import CliRunner

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
# The tests spend their time tracing and compiling small programs, not running them. The processes
# that they start inherit these flags.
jax.config.update("jax_disable_most_optimizations", True)
CHEAP_FLAGS = [
    "--xla_backend_optimization_level=1",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_gpu_autotune_level=0",
]
# XLA aborts on a flag that it does not know, and that of JAX 0.12 lacks this one.
if jax.__version_info__ < (0, 11):
    CHEAP_FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*CHEAP_FLAGS, os.environ.get("XLA_FLAGS", "")])
# LAPACK's and PyTorch's spare threads spin after each small call, and take the other worker's core.
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# The workers share an accelerator, so none may reserve most of its memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
if jax.default_backend() != "cpu":
    # By default it rounds a product's operands to ten bits, which no exact answer would survive.
    jax.config.update("jax_default_matmul_precision", "highest")
# Tracing makes millions of objects that live on in JAX's caches, and each collection visits them.
gc.set_threshold(200_000, 20, 100)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_make_parametrize_id(val):
    """A file's contents make no name, and a timestamp in them would differ between workers."""
    return "bytes" if isinstance(val, bytes) else None


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps downloads and compiled programs out of the user's own cache."""
    os.environ["LOPT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def full_optimisation(monkeypatch):
    """For a test whose processes spend their time running, and so are compiled as users' are."""
    monkeypatch.delenv("XLA_FLAGS")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def standard_promotion():
    """For libraries and users' code that rely on JAX's default promotion rules."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs `lopt ARGUMENTS` in this process, whose JAX is set up already."""
    from lopt.cli import app

    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")
    monkeypatch.chdir(tmp_path)

    def command(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return command
