"""The validation suite and the test suite of the pretrained optimizer.

Every choice is made on `VALIDATION`. `TEST` is run once, for the final table. Each suite spans
widths of 16 to 1,024, depths to 24, batches of 2 to 2,048 and runs of 30 to 100,000 steps. Each has
unusual scales of weights and of targets, models that can overfit, and the three ways to fine-tune.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from pretraining import distorted_digits, teacher
from step_size_tasks import python_docs, rescaled, source_code, transposed
from trained_starts import Adapters, FineTuning, ascii_text, few_examples, trained

import lopt
from lopt import tasks
from tests.benchmarks.transfer import dictionary, unseen
from tests.benchmarks.transfer import held_out_kinds as kinds
from tests.benchmarks.transfer.unseen import Supervised


class Case(NamedTuple):
    """`make()` gives a task and its length. If it `can_overfit`, weight decay is tuned for it."""

    make: Callable[[], tuple[lopt.AbstractTask, int]]
    can_overfit: bool = False


_clothes = functools.partial(lopt.datasets.load, "fashion-mnist")
_digits = functools.partial(distorted_digits, seed=9)
_values = functools.partial(teacher, 16, 4, 0.05, seed=9)


def definitions():
    return ascii_text("\n".join(dictionary.paragraphs()[:60_000]))


def _gpt(text):
    return tasks.GPT(text, width=64, depth=2, heads=4, length=32, batch_size=8)


def _on_code(wrapper, *arguments, count=None):
    """A GPT that has read the dictionary, and now reads Python's source."""
    code = ascii_text(source_code())
    code = code if count is None else few_examples(code, count)
    return wrapper(_gpt(code), trained(_gpt(definitions()), 4000), *arguments)


def _from_clothes(data, new=None):
    """A convolutional network that has learned Fashion-MNIST, and now learns `data`."""
    network = functools.partial(tasks.ConvNet, channels=(16, 32, 32), batch_size=32)
    return FineTuning(network(data), trained(network(_clothes(14)), 4000), new)


# These are few enough rows that their models can learn them by heart.
_OVERFITTING = "Bag of words", "Convex softmax"

VALIDATION = {name: Case(make, name in _OVERFITTING) for name, make in unseen.TASKS.items()} | {
    "MLP, 1,024 wide": Case(lambda: (tasks.ImageMLP(_digits(), (1024, 1024), 128), 60)),
    "Transformer, 24 deep": Case(
        lambda: (tasks.GPT(definitions(), width=16, depth=24, length=16, batch_size=8), 500)
    ),
    "Batches of 2": Case(lambda: (tasks.ImageMLP(_digits(), (48, 48), 2), 10_000)),
    "Batches of 2,048": Case(lambda: (tasks.RegressionMLP(_values(), (64, 64), 2048), 300)),
    "30 steps": Case(lambda: (tasks.ImageMLP(_clothes(14), (128, 64), 256), 30)),
    "100,000 steps": Case(lambda: (tasks.RegressionMLP(_values(), (16, 16), 16), 100_000)),
    "Small weights": Case(lambda: (rescaled(tasks.ImageMLP(_digits(), (64, 64), 64), 0.02), 800)),
    "Large weights": Case(lambda: (rescaled(_gpt(definitions()), 50.0), 500)),
    "Large targets": Case(lambda: (tasks.RegressionMLP(_values(scale=1000.0), (48, 48), 64), 1500)),
    "Small targets": Case(lambda: (tasks.RegressionMLP(_values(scale=0.01), (48, 48), 64), 1500)),
    "Few images": Case(
        lambda: (tasks.ConvNet(few_examples(_digits(12), 1500), (16, 32), 32), 800), True
    ),
    "Little text": Case(lambda: (_gpt(few_examples(definitions(), 20_000)), 600), True),
    "GPT, fine-tuned": Case(lambda: (_on_code(FineTuning), 200)),
    "GPT, fine-tuned on little": Case(lambda: (_on_code(FineTuning, count=3000), 60), True),
    "GPT, adapters": Case(lambda: (_on_code(Adapters, "blocks"), 200)),
    "ConvNet, fine-tuned on little": Case(
        lambda: (_from_clothes(few_examples(_clothes(14), 200)), 100), True
    ),
    "ConvNet, new head": Case(
        lambda: (_from_clothes(few_examples(_digits(14), 2000), "head"), 200), True
    ),
}


def _outside(name, batch_size, num_steps, can_overfit=False):
    def make():
        from tests.benchmarks.transfer import outside  # It needs PyTorch.

        return outside.task(name, batch_size), num_steps

    return Case(make, can_overfit)


def _mixer(data):
    return Supervised(kinds.Mixer(), data, 32)


def _from_mixer(wrapper, data, *arguments):
    return wrapper(_mixer(data), trained(_mixer(_clothes()), 4000), *arguments)


def _gmlp(text):
    return Supervised(kinds.GatedMLP(), text, 8, 32)


def _gmlp_on_manual():
    manual = ascii_text(python_docs())
    return FineTuning(_gmlp(manual), trained(_gmlp(definitions()), 4000))


def _flow():
    data = kinds.principal_components(_clothes(14), 8)
    return Supervised(kinds.CouplingFlow(), data, 128, error=lambda losses, _: jnp.mean(losses))


TEST = {
    "MNIST-1D, MLP": _outside("MLP", 64, 1000, True),
    "MNIST-1D, plain RNN": _outside("RNN", 64, 1000, True),
    "MNIST-1D, depthwise convolutions": _outside("MobileNet", 32, 1000, True),
    "MNIST-1D, complex state space": _outside("SSM", 32, 800, True),
    "MNIST-1D, one layer repeated": _outside("RecurrentMLP", 64, 1000, True),
    "Segmenter": _outside("Segmenter", 32, 600),
    "Collinear, batches of 2": _outside("Collinear", 2, 5000),
    "Mixer": Case(lambda: (_mixer(_clothes()), 800)),
    "gMLP, small weights": Case(lambda: (rescaled(_gmlp(definitions()), 0.05), 600)),
    "Highway, 1,024 wide": Case(lambda: (Supervised(kinds.Highway(), _clothes(14), 128), 50)),
    "Flow, 24 deep": Case(lambda: (_flow(), 1000)),
    "Deep sets, large targets, batches of 2,048": Case(lambda: (kinds.DeepSets(), 400)),
    "Mixture density, 100,000 steps": Case(lambda: (kinds.MixtureDensity(), 100_000)),
    "Graph network": Case(lambda: (kinds.GraphNetwork(_clothes(14)), 200), True),
    "gMLP, fine-tuned for 30 steps": Case(lambda: (_gmlp_on_manual(), 30)),
    "Mixer, fine-tuned on little": Case(
        lambda: (_from_mixer(FineTuning, few_examples(transposed(_clothes()), 500)), 100), True
    ),
    "Mixer, adapters": Case(
        lambda: (_from_mixer(Adapters, transposed(_clothes()), "MixerBlock"), 300)
    ),
    "Mixer, new head": Case(
        lambda: (_from_mixer(FineTuning, few_examples(_digits(28, 10_000), 2000), "head"), 200),
        True,
    ),
}
