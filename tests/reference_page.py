"""Writes docs/reference.md from the docstrings: `python -m tests.reference_page`."""

import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

from tests import interface

PAGE = Path(__file__).parents[1] / "docs/reference.md"
SECTIONS = {
    "The pretrained optimizers, and SOAP": """
        pretrained load_published AutoSoap soap to_optax
    """,
    "PyTorch": "torch.Pretrained torch.FromJax torch.TrainerCallback",
    "Optimizers": """
        AbstractOptimizer FromOptax Hyperparameters LearnableSGD LearnableMomentum LearnableAdam
        RateController
        AdamController MLPOptimizer AdafactorMLPOptimizer HierarchicalOptimizer CoordinateRNN
    """,
    "Parts of optimizers": """
        features.init_tensors features.update_tensors features.stack features.map_stacks
        features.unstack features.per_parameter features.Momenta features.FactoredMoments
        features.LossFeatures features.LSTM features.tensor_statistics features.time_features
        features.progress_features features.tensor_roles features.TensorRole features.by_path
    """,
    "K-FAC": """
        KFAC KFACController kfac.estimate kfac.Curvature kfac.ggn_product kfac.shard_state KFACStats
        Layer AbstractLikelihood Categorical Bernoulli Normal kfac.LearnableSchedule
        kfac.AbstractBlock kfac.Kronecker kfac.Diagonal kfac.Generic kfac.Tokens
    """,
    "Tasks": """
        AbstractTask AbstractTaskFamily tasks.Quadratics tasks.Rosenbrock
        tasks.LogisticRegression tasks.SoftmaxRegression tasks.ImageMLP tasks.ConvNet
        tasks.RegressionMLP tasks.Autoencoder tasks.GPT tasks.CharTransformer tasks.CharGRU
        tasks.FlaxTask tasks.SampledInitScale tasks.SampledActivation tasks.Rescaled tasks.MuP
    """,
    "Data": """
        datasets.Dataset datasets.load datasets.from_arrays datasets.from_file
        datasets.from_text datasets.from_tokens datasets.from_source
    """,
    "Unrolls and schedules": """
        AbstractUnroll InnerTraining AbstractTruncationSchedule ConstantSchedule
        LogUniformSchedule CurriculumSchedule EndlessSchedule
    """,
    "Estimators": """
        AbstractEstimator AbstractProblemEstimator AbstractWindowEstimator
        AbstractEpisodeEstimator BoundUnroll WindowSteps ProblemOutcome Estimate Trace PES NRES
        TruncatedES FullES TruncatedBackprop FullBackprop Mixture gradient_variance
        GradientVariance
    """,
    "Meta-training": """
        Trainer TrainerState Learner default_outer_optimizer LearnerState use_cpu_cores
    """,
    "Runs": """
        run run_recipe RunResult check_recipe sweep_recipe SweepResults read_runs Validation
        AbstractCallback TensorBoard report
    """,
    "Comparing": "compare Baseline Comparison evaluate Curves tune Tuned",
    "Files": "save load SoapController MuonController",
}
INTRODUCTION = """\
# API reference

A class whose name has no `lopt.` in front is one that lopt returns to you: read its attributes, but
do not import or build it. The page is written from the docstrings, so `help` shows the same text,
with the arguments' types.
"""


def entries():
    """By name, the text for everything that is public."""
    found = {}
    for name, value in interface.exports().items():
        if inspect.isclass(value):
            is_built = interface.is_built(value)
            signature = name + interface.arguments(value.__init__) if is_built else None
            found[name] = _entry(signature, value.__doc__, _members(interface.methods(value)))
        else:
            found[name] = _entry(name + interface.arguments(value), value.__doc__)
    for path in interface.RESULTS:
        cls = pkgutil.resolve_name(f"lopt.{path}")
        members = {name: getattr(cls, name) for name in interface.MEMBERS.get(cls.__name__, ())}
        found[cls.__name__] = _entry(None, cls.__doc__, _members(members))
    for name in interface.TORCH_CLASSES:
        (call, docstring), *methods = interface.torch_class(name)
        found[f"lopt.torch.{name}"] = _entry(call, docstring, methods)
    return found


def _members(members):
    return [
        (name + (interface.arguments(x) if callable(x) else ""), x.__doc__)
        for name, x in members.items()
    ]


def _entry(signature, docstring, members=()):
    parts = [f"```py\n{_wrap(signature)}\n```"] if signature else []
    parts.append(_text(docstring))
    for member, text in members:
        parts += [f"**`.{member}`**", textwrap.indent(_text(text), "> ", lambda line: True)]
    return re.sub(r" +$", "", "\n\n".join(parts), flags=re.M)


def _text(docstring):
    """Examples are marked `py`, since they are fragments and do not run as one script."""
    return inspect.cleandoc(docstring).replace("```python", "```py")


def _wrap(signature):
    if len(signature) <= 80:
        return signature
    name, _, arguments = signature[:-1].partition("(")
    lines = textwrap.wrap(arguments, 76, break_long_words=False, break_on_hyphens=False)
    return "\n    ".join([f"{name}(", *lines]) + "\n)"


def page():
    """The whole page. An export that is in no section, or in two, is an error."""
    remaining, contents, parts = entries(), [], []
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        links = []
        for short in names.split():
            name = short if short in remaining else f"lopt.{short}"
            parts += [f"### {name}", remaining.pop(name)]
            links.append(f"[{short}](#{name.replace('.', '').lower()})")
        contents.append(f"- **{title}:** {', '.join(links)}")
    assert not remaining, f"Add these to `SECTIONS`: {', '.join(remaining)}"
    return "\n\n".join([INTRODUCTION + "\n" + "\n".join(contents), *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
