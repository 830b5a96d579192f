"""Learned optimizers and K-FAC for JAX and Equinox."""

import os as _os

import lazy_loader as _lazy_loader

__version__ = "0.3.0"

# After a call of LAPACK, OpenBLAS's threads spin against XLA's, which slows a small step of K-FAC
# by a third. This lets them sleep at once. OpenBLAS reads it when it is loaded, at JAX's first such
# call.
_os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

if _os.environ.get("LOPT_TYPECHECK") == "1":
    from jaxtyping import install_import_hook as _install_import_hook

    _install_import_hook("lopt", "beartype.beartype")

# The exports are listed in `__init__.pyi` and load on first use, so that the command line can
# answer `--help` without importing JAX.
__getattr__, _, __all__ = _lazy_loader.attach_stub(__name__, __file__)
# PyTorch is optional, so nothing that goes through all the names may come upon this one.
__all__.remove("torch")  # pyright: ignore[reportUnsupportedDunderAll]


def __dir__() -> list[str]:
    return list(__all__)
