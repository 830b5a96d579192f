"""What the commands share: naming the code they run, starting JAX, and ending with a message."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from lopt.cache import cache_compiled_programs
from lopt.errors import UserError
from lopt.recipes.code import named_code
from lopt.recipes.keys import Key
from lopt.recipes.reading import Recipe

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


def announce_code(parts: Iterable[tuple[Recipe, Iterable[Key]]]) -> None:
    """Lists the code that building these places in these recipes runs. Call it before building."""
    sources = dict.fromkeys(source for recipe, keys in parts for source in named_code(recipe, keys))
    for source in sources:
        # A file's name could hold the control characters that erase a line.
        shown = source if source.isprintable() else ascii(source)
        typer.echo(f"Running Python code from {shown}", err=True)


def start_jax(devices: int | None = None) -> None:
    """Sets up one CPU device per core and the compilation cache, without starting a backend."""
    import jax

    from lopt.backend import use_cpu_cores

    already_set = jax.config.values["jax_num_cpu_devices"] > 0
    if devices is not None or not already_set:
        use_cpu_cores(devices)
    cache_compiled_programs()
