"""Lists the public interface. `python -m tests.interface` adds what is new to `interface.txt`.

That file only gains lines. A signature that has gained an argument stands there in both forms.
"""

import ast
import dataclasses
import inspect
import pkgutil
from pathlib import Path

import typer.main

import lopt
from lopt.cli import app
from lopt.evaluation.comparison import Evaluation
from lopt.evaluation.validation import Validation
from lopt.recipes.reading import SECTIONS
from lopt.runs.checkpoints import CheckpointPolicy
from lopt.training.fitter import Fitter

PINNED = Path(__file__).with_name("interface.txt")
TABLES = {
    "checkpoints": CheckpointPolicy,
    "evaluation": Evaluation,
    "fit": Fitter,
    "validation": Validation,
}
# Classes that users are handed but never build.
RESULTS = [
    "curvature.layers.Layer",
    "estimators.bound_unroll.BoundUnroll",
    "estimators.estimate.Trace",
    "estimators.estimator.ProblemOutcome",
    "estimators.windows.WindowSteps",
    "evaluation.seeds.Curves",
    "evaluation.tuning.Tuned",
    "optimizers.kfac.state.KFACStats",
    "reports.results.Comparison",
    "reports.sweep_results.SweepResults",
    "runs.launch.RunResult",
    "training.learner.LearnerState",
    "training.trainer.TrainerState",
    "training.variance.GradientVariance",
]
# Their methods and properties that are public. The reference shows no others.
MEMBERS = {
    "BoundUnroll": ["noise", "pair", "sigma", "single"],
    "Comparison": ["rows", "save"],
    "RunResult": ["metrics"],
    "SweepResults": ["rows"],
    "WindowSteps": ["differences"],
}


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
            yield f"class {name}{arguments(value.__init__) if is_built(value) else ''}"
            for member, x in methods(value).items():
                yield f"    .{member}{'' if isinstance(x, property) else arguments(x)}"
        else:
            yield f"{name}{arguments(value)}"
    (constructor, _), (cool_down, _) = torch_optimizer()
    yield from (f"class lopt.torch.Pretrained{constructor}", f"    .cool_down{cool_down}")
    for name in RESULTS:
        cls = pkgutil.resolve_name(f"lopt.{name}")
        if fields := [field for field in _fields(cls) if not field.startswith("_")]:
            yield f"result {cls.__name__}: {', '.join(fields)}"
        for member in MEMBERS.get(cls.__name__, ()):
            is_method = inspect.isfunction(x := getattr(cls, member))
            yield f"result {cls.__name__}.{member}{arguments(x) if is_method else ''}"
    yield f"recipe: {', '.join(SECTIONS)}"
    for name, cls in TABLES.items():
        yield f"recipe [{name}]{arguments(cls.__init__)}"
    yield from _commands("lopt", typer.main.get_command(app))


def torch_optimizer():
    """The arguments and docstring of its class, and those of its one method of its own.

    They are read from its source, so that they are known whether or not PyTorch is installed.
    """
    source = ast.parse(Path(lopt.__file__).with_name("torch.py").read_text("utf-8"))
    [cls] = [node for node in source.body if getattr(node, "name", "") == "Pretrained"]
    functions = {node.name: node for node in cls.body if isinstance(node, ast.FunctionDef)}
    for name, described in ("__init__", cls), ("cool_down", functions["cool_down"]):
        given = functions[name].args
        for argument in given.args + given.kwonlyargs:
            argument.annotation = None
        yield f"({ast.unparse(given).removeprefix('self, ')})", ast.get_docstring(described)


def _fields(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return getattr(cls, "_fields", ())


def is_built(cls):
    return not cls.__name__.startswith("Abstract") and cls is not lopt.kfac.Curvature


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    kept = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return str(inspect.Signature(kept))


def _commands(name, command):
    if hasattr(command, "commands"):
        for word, inner in sorted(command.commands.items()):
            yield from _commands(f"{name} {word}", inner)
    else:
        yield " ".join([name, *(x.opts[0] for x in command.params)])


def qualified(lines):
    """The lines, with each member's class in front of it."""
    owner = ""
    for line in lines:
        owner = line.split("(")[0] if line.startswith("class ") else owner
        yield owner + line.strip() if line.startswith(" ") else line


def accepts(now, pinned):
    """Whether every use that the line `pinned` allowed is allowed by the line `now`."""
    name, bracket, _ = pinned.partition("(")
    if not bracket:  # A property, a base class, a command and its flags, or a list of fields.
        old, new = (line.replace(",", "").split() for line in (pinned, now))
        is_list = len(old) > 2 and old[:2] == new[:2] and set(old) <= set(new)
        return now == pinned or is_list
    if not now.startswith(name + bracket):
        return False
    old, new = (_parameters(line[len(name) :]) for line in (pinned, now))
    kept = all(
        name in new and new[name][0] == place and default in ("required", new[name][1])
        for name, (place, default) in old.items()
    )
    return kept and all(new[argument][1] != "required" for argument in new.keys() - old.keys())


def _parameters(signature):
    """By name, each parameter's position if it has one, and its default."""
    signature = signature.replace("<factory>", "factory")  # A dataclass's made default.
    given = ast.parse(f"def f{signature}: pass").body[0].args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    pairs = zip(given.args + given.kwonlyargs, defaults + given.kw_defaults, strict=True)
    found = {
        x.arg: (
            index if x in given.args else None,
            ast.unparse(default) if default else "required",
        )
        for index, (x, default) in enumerate(pairs)
    }
    return found | {f"*{x.arg}": (None, "any") for x in (given.vararg, given.kwarg) if x}


if __name__ == "__main__":
    lines, now, place = PINNED.read_text().splitlines(), list(listing()), 0
    for line, name in zip(now, qualified(now), strict=True):
        if name not in (known := list(qualified(lines))):
            lines.insert(place, line)
        place = known.index(name) + 1 if name in known else place + 1
    PINNED.write_text("\n".join(lines) + "\n")
