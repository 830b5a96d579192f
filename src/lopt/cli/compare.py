"""`lopt evaluate`: its work."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import jax
import tomli_w
import typer
from rich.console import Console
from rich.text import Text

from lopt.atomic import write_atomically
from lopt.cli.common import announce_code
from lopt.cli.sources import recipe_of
from lopt.cli.tables import print_comparison
from lopt.errors import UserError
from lopt.optimizers.base import AbstractOptimizer
from lopt.recipes.comparing import build_evaluation, evaluation_keys
from lopt.recipes.jobs import META_KEYS, build_meta
from lopt.recipes.reading import Recipe, read_recipe
from lopt.runs.comparison import Progress
from lopt.runs.files import EVALUATION, PLOT, REPORT, TASKS
from lopt.runs.finish import save_comparison
from lopt.runs.folder import RunFolder, default_folder
from lopt.runs.report import write_report
from lopt.runs.table import printable
from lopt.storage.modules import load
from lopt.storage.pairs import read_pair


def compare(
    files: Mapping[str, Path], recipe: Recipe, devices: int | None, out: Path | None
) -> None:
    """Runs the recipe's evaluation on the saved optimizers, prints it, and saves it in `out`."""
    if devices is not None and devices > jax.local_device_count():
        raise UserError(f"--devices is {devices}, but there are {jax.local_device_count()}.")
    templates = {file: _template_recipe(file, recipe) for file in files.values()}
    out = out or default_folder(Path("evaluation"), resume=False)
    # The lock keeps a second command, begun while the folder is still empty, from writing there.
    with RunFolder(out, resume=False):
        typer.echo(f"Tasks from {printable(str(recipe.file))}", err=True)
        metas = [(source, META_KEYS) for source in templates.values() if source is not None]
        announce_code([*metas, (recipe, evaluation_keys(recipe))])
        optimizers = {name: _load(file, templates[file]) for name, file in files.items()}
        evaluation = build_evaluation(recipe)
        with _progress() as progress:
            comparison = evaluation.compare(optimizers, progress, jax.local_devices()[:devices])
        try:
            save_comparison(comparison, out)
        finally:
            print_comparison(comparison)
        write_atomically(out / TASKS, _describe_tasks(recipe).encode())
        write_report([out], out / REPORT)
    typer.echo(f"\nWrote {EVALUATION}, {PLOT} and {REPORT} in {typer.format_filename(out)}")


def _template_recipe(file: Path, tasks: Recipe) -> Recipe | None:
    """A user's own class needs a template: its run's `[meta]`, or else that of `tasks`."""
    manifest = read_pair(file)[1]
    if manifest is not None and manifest.arguments is not None:
        return None
    own = recipe_of(file)
    recipe = tasks if own is None else read_recipe(own)
    if "meta" not in recipe.table:
        raise UserError(
            f"{file} is not a built-in optimizer with its manifest, so it needs a template. "
            f"Describe it in a [meta] table in {recipe.file}."
        )
    return recipe


def _load(file: Path, template: Recipe | None) -> AbstractOptimizer:
    optimizer = load(file, None if template is None else build_meta(template))
    if not isinstance(optimizer, AbstractOptimizer):
        raise UserError(f"{file} holds a {type(optimizer).__name__}, which is not an optimizer.")
    return optimizer


def _describe_tasks(recipe: Recipe) -> str:
    own = "tasks" in recipe.table["evaluation"]
    names = ["evaluation", "define", *([] if own else ["trainer", "fit"])]
    table = {name: recipe.table[name] for name in names if name in recipe.table}
    return f"# From {printable(str(recipe.file))}\n\n{tomli_w.dumps(table)}"


@contextmanager
def _progress() -> Iterator[Progress]:
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("") as status:
            yield lambda text: status.update(Text(printable(text)))
    else:
        yield lambda text: typer.echo(printable(text), err=True)
