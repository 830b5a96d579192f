"""Finds what is public, for the reference and for the tests of the docstrings."""

import ast
import dataclasses
import inspect
from pathlib import Path

import lopt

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
        if not name.startswith("_") and name not in fields and name not in ("meta_every", "reads")
    }


TORCH_CLASSES = {
    "Pretrained": ("pretrained.py", "cool_down", "metrics", "summary"),
    "FromJax": ("from_jax.py", "step", "metrics"),
    "TrainerCallback": ("trainer_callback.py",),
}


def torch_class(name):
    """The call and the docstring of one of `TORCH_CLASSES`, and then those of its own methods.

    They are read from its source, so that they are known whether or not PyTorch is installed.
    """
    file, *methods = TORCH_CLASSES[name]
    source = ast.parse((Path(lopt.__file__).with_name("torch") / file).read_text("utf-8"))
    [cls] = [node for node in source.body if getattr(node, "name", "") == name]
    functions = {node.name: node for node in cls.body if isinstance(node, ast.FunctionDef)}

    def call(method):
        if method not in functions:
            return "()"
        given = functions[method].args
        for argument in given.args + given.kwonlyargs:
            argument.annotation = None
        return f"({ast.unparse(given).removeprefix('self').removeprefix(', ')})"

    yield f"lopt.torch.{name}{call('__init__')}", ast.get_docstring(cls)
    for method in methods:
        yield method + call(method), ast.get_docstring(functions[method])


def is_built(cls):
    return not cls.__name__.startswith("Abstract") and cls is not lopt.kfac.Curvature


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    kept = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return str(inspect.Signature(kept))
