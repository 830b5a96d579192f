"""What the commands share: starting JAX, and ending with a message."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from lopt.cache import cache_dir
from lopt.errors import UserError

RecipeArgument = Annotated[
    str, typer.Argument(metavar="NAME_OR_FILE", help="A bundled recipe's name, or a TOML file.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in meta.width=8."),
]
DevicesOption = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="How many devices to use. By default, every core or GPU."),
]


@contextmanager
def plain_errors() -> Iterator[None]:
    """Ends the command with one message, and no traceback, if the fault is in what it was given."""
    try:
        yield
    except (UserError, OSError) as error:
        typer.echo(f"{typer.style('Error:', fg='red', bold=True)} {error}", err=True)
        raise typer.Exit(1) from error


def start_jax(devices: int | None = None) -> None:
    """Sets up one CPU device per core and the compilation cache, without starting a backend."""
    import jax

    from lopt.backend import use_cpu_cores

    already_set = jax.config.values["jax_num_cpu_devices"] > 0
    if devices is not None or not already_set:
        use_cpu_cores(devices)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
