"""The built-in tasks, and families that vary any task.

A task is a model, its batches and its loss: what an optimizer is asked to train. It knows nothing
of optimizers. A family draws a new task for each episode of meta-training.
"""

from lopt.tasks.families import Rescaled, SampledActivation, SampledInitScale
from lopt.tasks.flax_adapter import FlaxTask
from lopt.tasks.language import GPT, CharGRU, CharTransformer
from lopt.tasks.mup import MuP
from lopt.tasks.regression import Autoencoder, RegressionMLP
from lopt.tasks.supervised import ConvNet, ImageMLP, LogisticRegression, SoftmaxRegression
from lopt.tasks.synthetic import Quadratics, Rosenbrock

__all__ = [
    "GPT",
    "Autoencoder",
    "CharGRU",
    "CharTransformer",
    "ConvNet",
    "FlaxTask",
    "ImageMLP",
    "LogisticRegression",
    "MuP",
    "Quadratics",
    "RegressionMLP",
    "Rescaled",
    "Rosenbrock",
    "SampledActivation",
    "SampledInitScale",
    "SoftmaxRegression",
]
