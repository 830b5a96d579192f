"""The commands that look at recipes without running them."""

import sys

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lopt.cli.common import RecipeArgument, SetOption, announce_code, plain_errors, start_jax
from lopt.recipes.catalogue import bundled_recipes
from lopt.recipes.reading import read_recipe


def list_recipes() -> None:
    """List the bundled recipes."""
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    for name in bundled_recipes():
        table.add_row(name, Text(read_recipe(name).table["description"]))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def show(recipe: RecipeArgument) -> None:
    """Print a recipe, to read it or to start your own from it."""
    with plain_errors():
        read = read_recipe(recipe)
    if sys.stdout.isatty():
        from rich.syntax import Syntax

        syntax = Syntax(read.text.rstrip(), "toml", theme="ansi_dark", word_wrap=True)
        Console().print(syntax)
    else:
        typer.echo(read.text, nl=False)
    if ".py:" in read.text:
        typer.echo(f"The Python files that it names are in {read.file.parent}.", err=True)


def check(recipe: RecipeArgument, overrides: SetOption = None) -> None:
    """Build a recipe and trace one step of it, without compiling or training."""
    with plain_errors():
        read = read_recipe(recipe, overrides or ())
        start_jax()
        from lopt.recipes.jobs import build_job, check_job, job_keys

        announce_code([(read, job_keys(read))])
        job = build_job(read)
        check_job(read, job)
    typer.echo(f"{read.file} is valid: {type(job.meta).__name__}, {job.steps:,} steps.")
