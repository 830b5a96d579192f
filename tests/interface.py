"""Lists the public interface. `python -m tests.interface > tests/interface.txt` pins it.

What is pinned must keep working, so a new listing may only add lines, or arguments with defaults.
"""

import dataclasses
import inspect

import typer.main

import lopt
from lopt.cli import app
from lopt.recipes.reading import SECTIONS
from lopt.runs.checkpoints import CheckpointPolicy
from lopt.runs.comparison import Evaluation
from lopt.runs.validation import Validation
from lopt.training.fitter import Fitter

TABLES = {
    "checkpoints": CheckpointPolicy,
    "evaluation": Evaluation,
    "fit": Fitter,
    "validation": Validation,
}
# Classes that users are handed but never build.
RESULTS = [
    "estimators.estimate.Trace",
    "optimizers.kfac.layout.Layer",
    "optimizers.kfac.state.KFACStats",
    "training.learner.LearnerState",
    "training.seeds.Curves",
    "training.trainer.TrainerState",
    "training.tuning.Tuned",
    "training.variance.GradientVariance",
]


def exports(module=lopt):
    """Every exported class and function, by its full name."""
    found = {}
    for name in sorted(module.__all__):
        value = getattr(module, name)
        found |= exports(value) if inspect.ismodule(value) else {f"{module.__name__}.{name}": value}
    return found


def methods(cls):
    """The methods and properties that a class adds to those of its bases."""
    inherited = {name for base in cls.__mro__[1:] for name in dir(base)}
    own = {name: getattr(cls, name) for name in vars(cls) if name not in inherited}
    fields = (
        {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else ()
    )
    return {
        name: value
        for name, value in sorted(own.items())
        if not name.startswith("_") and name not in fields and name != "reads"
    }


def listing():
    for name, value in exports().items():
        if inspect.isclass(value):
            yield f"class {name}{_arguments(value.__init__) if _is_built(value) else ''}"
            for member, x in methods(value).items():
                yield f"    .{member}{'' if isinstance(x, property) else _arguments(x)}"
        else:
            yield f"{name}{_arguments(value)}"
    for name in RESULTS:
        module, _, cls = name.rpartition(".")
        fields = dataclasses.fields(getattr(__import__(f"lopt.{module}", fromlist=[cls]), cls))
        yield f"result {cls}: {', '.join(field.name for field in fields)}"
    yield f"recipe: {', '.join(SECTIONS)}"
    for name, cls in TABLES.items():
        yield f"recipe [{name}]{_arguments(cls.__init__)}"
    yield from _commands("lopt", typer.main.get_command(app))


def _is_built(cls):
    return not cls.__name__.startswith("Abstract")


def _arguments(function):
    parameters = inspect.signature(function).parameters.values()
    kept = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return str(inspect.Signature(kept))


def _commands(name, command):
    if hasattr(command, "commands"):
        for word, inner in sorted(command.commands.items()):
            yield from _commands(f"{name} {word}", inner)
    else:
        yield " ".join([name, *(x.opts[0] for x in command.params)])


if __name__ == "__main__":
    print(*listing(), sep="\n")
