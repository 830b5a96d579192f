"""`lopt recipe run`: its flags."""

from pathlib import Path
from typing import Annotated

import typer

from lopt.cli.common import DevicesOption, RecipeArgument, SetOption, plain_errors
from lopt.recipes.reading import read_recipe
from lopt.storage.shipped import resolve_weights

_HOSTS = "Several hosts"


def run(
    recipe: RecipeArgument,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run's folder. By default, a new one under runs/."),
    ] = None,
    steps: Annotated[int | None, typer.Option(help="The step at which to end.")] = None,
    seed: Annotated[int | None, typer.Option(help="A seed in place of the recipe's.")] = None,
    devices: DevicesOption = None,
    overrides: SetOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Carry on from the folder's newest checkpoint.")
    ] = False,
    init: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Start from saved weights, another run's, or: pretrained."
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
            help="Let JAX find those three, as it can under Slurm or Open MPI.",
            rich_help_panel=_HOSTS,
        ),
    ] = False,
) -> None:
    """Run a recipe: train, save the result, and compare it with tuned baselines."""
    with plain_errors():
        read = read_recipe(recipe, overrides or (), steps=steps, seed=seed)
        # Only now, so that a mistyped recipe is refused without the wait for JAX.
        from lopt.cli.launch import Launch
        from lopt.runs.hosts import Cluster

        cluster = Cluster(coordinator, num_processes, process_id, detect_cluster)
    weights = init and resolve_weights(init)
    raise typer.Exit(Launch(read, out, devices, resume, weights, cluster).run())
