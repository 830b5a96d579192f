"""The commands and their flags. Each parses, calls the library, and prints.

A command imports what needs JAX inside its body, so that `--help` and a mistyped name are answered
at once. Typer shows each command's docstring as its help.
"""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import lopt
from lopt._internal.checks import UserError
from lopt.cli.process import RunProcess, plain_errors, start_jax
from lopt.recipes.reading import bundled_recipes, read_grid, read_recipe
from lopt.storage.run_files import BEST, EVALUATION, MODEL, OPTIMIZER, PLOT, REPORT, check_is_free

app = typer.Typer(
    help="Meta-train optimizers, and compare them with hand-designed ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
recipes = typer.Typer(help="List, show, check, run and sweep recipes.", no_args_is_help=True)
app.add_typer(recipes, name="recipe")

_HOSTS = "Several hosts"
_RecipeArgument = Annotated[
    str, typer.Argument(metavar="NAME_OR_FILE", help="A bundled recipe's name, or a TOML file.")
]
_SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in meta.width=8."),
]
_DevicesOption = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="How many devices to use. By default, every core or GPU."),
]


def _print_version(is_asked: bool) -> bool:
    if is_asked:
        typer.echo(lopt.__version__)
        raise typer.Exit
    return is_asked  # Typer takes this as the flag's value.


@app.callback()
def common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print lopt's version.")
    ] = False,
) -> None:
    pass


@recipes.command("list")
def list_recipes() -> None:
    """List the bundled recipes."""
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold", no_wrap=True)
    for name in bundled_recipes():
        table.add_row(name, Text(read_recipe(name).table["description"]))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


@recipes.command()
def show(recipe: _RecipeArgument) -> None:
    """Print a recipe, to read it or to start your own from it."""
    with plain_errors():
        parsed = read_recipe(recipe)
    if sys.stdout.isatty():
        from rich.syntax import Syntax

        Console().print(Syntax(parsed.text.rstrip(), "toml", theme="ansi_dark", word_wrap=True))
    else:
        typer.echo(parsed.text, nl=False)
    if ".py:" in parsed.text:
        typer.echo(f"The Python files that it names are in {parsed.file.parent}.", err=True)


@recipes.command()
def check(recipe: _RecipeArgument, overrides: _SetOption = None) -> None:
    """Build a recipe and trace its step, validation and comparison, without training."""
    with plain_errors():
        parsed = read_recipe(recipe, overrides or ())
        start_jax()
        lopt.check_recipe(recipe, overrides=overrides)
    typer.echo(f"{parsed.file} is valid.")


@recipes.command()
def run(
    recipe: _RecipeArgument,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run's folder. By default, a new one under runs/."),
    ] = None,
    steps: Annotated[int | None, typer.Option(help="The step at which to end.")] = None,
    seed: Annotated[int | None, typer.Option(help="A seed in place of the recipe's.")] = None,
    devices: _DevicesOption = None,
    overrides: _SetOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Carry on from the folder's newest checkpoint.")
    ] = False,
    init: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Start from saved weights, another run's, or `pretrained` ones.",
        ),
    ] = None,
    coordinator: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where process 0 listens.", rich_help_panel=_HOSTS),
    ] = None,
    num_processes: Annotated[
        int | None,
        typer.Option(min=1, help="How many processes there are.", rich_help_panel=_HOSTS),
    ] = None,
    process_id: Annotated[
        int | None, typer.Option(min=0, help="Which one this is, from 0.", rich_help_panel=_HOSTS)
    ] = None,
    detect_cluster: Annotated[
        bool,
        typer.Option(
            "--detect-cluster",
            help="Let JAX find the three flags above, as under Slurm or Open MPI.",
            rich_help_panel=_HOSTS,
        ),
    ] = False,
) -> None:
    """Run a recipe: train, save the result, and compare it with tuned baselines."""
    with plain_errors():
        parsed = read_recipe(recipe, overrides or (), steps=steps, seed=seed)
        # Imported late, so that a mistyped recipe is refused without the wait for JAX.
        from lopt.reports.findings import print_comparison
        from lopt.runs.hosts import ClusterSettings

        cluster = ClusterSettings(coordinator, num_processes, process_id, detect_cluster)
    process = RunProcess(devices, cluster)

    def work() -> None:
        folder = process.choose_folder(out, parsed.file, resume)
        result = lopt.run_recipe(
            recipe,
            overrides=overrides,
            steps=steps,
            seed=seed,
            folder=folder,
            resume=resume,
            init=init,
            devices=None if cluster.is_requested else devices,  # Joining has chosen them.
        )
        if result.comparison is not None:
            print_comparison(result.comparison)
        if result.folder is not None:
            saved = [name for name in (OPTIMIZER, BEST, MODEL, REPORT) if (folder / name).exists()]
            with suppress(OSError):  # A reader that has gone away does not make the run a failure.
                typer.echo(f"Saved in {folder}: {', '.join(saved)}")

    raise typer.Exit(process.supervise(work))


@recipes.command()
def sweep(
    recipe: _RecipeArgument,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=V1,V2", help="Values to try, as in meta.width=8,16. Repeat it."),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds to run each point with.")] = 1,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The sweep's folder. By default, a new one under runs/."),
    ] = None,
    steps: Annotated[int | None, typer.Option(help="The step at which each run ends.")] = None,
    devices: _DevicesOption = None,
    overrides: _SetOption = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Make the runs that are left. Several processes can at once."
        ),
    ] = False,
    workers: Annotated[
        int | None,
        typer.Option(
            min=1, help="Make the runs in this many processes, on their own cores or GPU."
        ),
    ] = None,
    dask: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Make the runs on the Dask cluster of this scheduler."
        ),
    ] = None,
) -> None:
    """Run a recipe with every combination of some values, and compare the results."""
    with plain_errors():
        parsed = read_recipe(recipe, overrides or (), steps=steps)
        read_grid(parsed, grid or [])
        from lopt.cli.workers import choose_executor
        from lopt.runs.hosts import ClusterSettings

    def work() -> None:
        with choose_executor(workers, dask, devices) as executor:
            results = lopt.sweep_recipe(
                recipe,
                grid or [],
                folder=process.choose_folder(out, Path(f"{parsed.name}-sweep.toml"), resume),
                seeds=seeds,
                overrides=overrides,
                steps=steps,
                resume=resume,
                devices=devices,
                executor=executor,
            )
        folder = results.folder
        results.print()
        typer.echo(f"Saved in {typer.format_filename(folder)}: {REPORT}, and a folder for each run")
        if all("message" in row for row in results.rows()):
            raise UserError("Every run failed or diverged.")

    process = RunProcess(devices, ClusterSettings())
    raise typer.Exit(process.supervise(work))


@app.command()
def evaluate(
    sources: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="RUN_OR_FILE",
            help="Run folders, saved optimizers, or `pretrained`. With none, the baselines alone.",
        ),
    ] = None,
    tasks: Annotated[
        str | None,
        typer.Option(
            metavar="RECIPE",
            help="The bundled recipe, TOML file or run with the tasks. By default, the first run.",
        ),
    ] = None,
    baselines: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="From sgd, adam, adamw, muon, soap, schedule-free, prodigy, kfac; or none. "
            "By default, the first four.",
        ),
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="The length of each run.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="How many runs of each.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Chooses other seeds.")] = None,
    measure: Annotated[
        Literal["mean", "final", "valid"] | None,
        typer.Option(help="Judge by the whole run's training loss, its end's, or held-out loss."),
    ] = None,
    speed_up: Annotated[
        bool, typer.Option("--speed-up", help="Measure the speed-up in steps. It takes more runs.")
    ] = False,
    rates: Annotated[
        str | None, typer.Option(metavar="X,Y,Z", help="A grid in place of each baseline's own.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the tasks' recipe."),
    ] = None,
    devices: _DevicesOption = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the results. By default, a new folder under runs/."),
    ] = None,
) -> None:
    """Compare saved optimizers with tuned baselines, on any tasks."""
    with plain_errors():
        from lopt.recipes.saved_runs import find_optimizers, find_tasks

        settings: dict[str, Any] = {
            "baselines": None if baselines is None else _parse_names(baselines),
            "num_steps": steps,
            "num_seeds": seeds,
            "seed": seed,
            "measure": measure,
            "speed_up": speed_up or None,
            "rates": None if rates is None else _parse_rates(rates),
        }
        settings = {name: value for name, value in settings.items() if value is not None}
        files = find_optimizers(sources or [])
        recipe = find_tasks(tasks, list(files.values()), overrides or [], settings)
        if out is not None:
            check_is_free(out)
        # Started late, so that a mistyped name is refused without the wait for JAX.
        start_jax(devices)
        from lopt.recipes.evaluating import compare_saved
        from lopt.reports.findings import print_comparison
        from lopt.runs.folder import default_folder

        out = out or default_folder(Path("evaluation"), resume=False)
        compare_saved(files, recipe, devices, out, show=print_comparison)
    typer.echo(f"\nWrote {EVALUATION}, {PLOT} and {REPORT} in {typer.format_filename(out)}")


@app.command()
def report(
    runs: Annotated[
        list[Path],
        typer.Argument(metavar="RUN", help="Folders of runs or evaluations, or of a sweep."),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The page to write. By default report.html: in the run, or here for several.",
        ),
    ] = None,
) -> None:
    """Write one self-contained HTML page about one or several runs."""
    with plain_errors():
        from lopt.runs import reporting

        out = reporting.report(runs, out)
    typer.echo(f"Wrote {typer.format_filename(out)}")


def _parse_names(text: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    return [] if names == ["none"] else names


def _parse_rates(text: str) -> list[float]:
    try:
        return [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise UserError(f"--rates takes numbers, as in 0.001,0.01,0.1, got {text!r}.") from None
