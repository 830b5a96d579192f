"""The `lopt` command. Nothing here imports JAX until a command needs it."""

import typer

from lopt.cli import evaluate, recipe, report, run

app = typer.Typer(
    help="Meta-train optimizers, and compare them with hand-designed ones.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
recipes = typer.Typer(help="List, show, check and run recipes.", no_args_is_help=True)
recipes.command("list")(recipe.list_recipes)
recipes.command("show")(recipe.show)
recipes.command("check")(recipe.check)
recipes.command("run")(run.run)
app.add_typer(recipes, name="recipe")
app.command("evaluate")(evaluate.evaluate)
app.command("report")(report.report)


def main() -> None:
    """Runs the command line."""
    app(prog_name="lopt")
