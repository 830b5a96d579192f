"""`lopt evaluate`: its flags."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from lopt.cli.common import DevicesOption, plain_errors, start_jax
from lopt.errors import UserError
from lopt.runs.files import LOCK


def evaluate(
    sources: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="RUN_OR_FILE",
            help="Run folders, saved optimizers, or: pretrained. With none, the baselines alone.",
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
            help="From sgd, adam, adamw, muon, kfac; or none. By default, the first four.",
        ),
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="The length of each run.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="How many runs of each.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Chooses other seeds.")] = None,
    measure: Annotated[
        Literal["mean", "final"] | None,
        typer.Option(help="Tune for the loss over the whole run, or over its last tenth."),
    ] = None,
    rates: Annotated[
        str | None, typer.Option(metavar="X,Y,Z", help="A grid in place of each baseline's own.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the tasks' recipe."),
    ] = None,
    devices: DevicesOption = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the results. By default, a new folder under runs/."),
    ] = None,
) -> None:
    """Compare saved optimizers with tuned baselines, on any tasks."""
    with plain_errors():
        from lopt.cli.sources import find_optimizers, find_tasks

        settings: dict[str, Any] = {
            "baselines": None if baselines is None else _names(baselines),
            "num_steps": steps,
            "num_seeds": seeds,
            "seed": seed,
            "measure": measure,
            "rates": None if rates is None else _numbers(rates),
        }
        settings = {name: value for name, value in settings.items() if value is not None}
        files = find_optimizers(sources or [])
        recipe = find_tasks(tasks, list(files.values()), overrides or [], settings)
        if (
            out is not None
            and out.exists()
            and (not out.is_dir() or any(x.name != LOCK for x in out.iterdir()))
        ):
            raise UserError(f"{out} already exists. Choose a new or empty folder for --out.")
        # Only now, so that a mistyped name is refused without the wait for JAX.
        start_jax(devices)
        from lopt.cli.compare import compare

        compare(files, recipe, devices, out)


def _names(text: str) -> list[str]:
    names = text.lower().replace("-", "").replace(",", " ").split()
    return [] if names == ["none"] else names


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        raise UserError(f"--rates takes numbers, as in 0.001,0.01,0.1, got {text!r}.") from None
