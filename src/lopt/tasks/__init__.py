"""The built-in tasks, and families that vary any task."""

from lopt.tasks.families import Rescaled, SampledActivation, SampledInitScale
from lopt.tasks.language import CharGRU, CharTransformer
from lopt.tasks.regression import Autoencoder, RegressionMLP
from lopt.tasks.supervised import ConvNet, ImageMLP, LogisticRegression, SoftmaxRegression
from lopt.tasks.synthetic import Quadratics, Rosenbrock

__all__ = [
    "Autoencoder",
    "CharGRU",
    "CharTransformer",
    "ConvNet",
    "ImageMLP",
    "LogisticRegression",
    "Quadratics",
    "RegressionMLP",
    "Rescaled",
    "Rosenbrock",
    "SampledActivation",
    "SampledInitScale",
    "SoftmaxRegression",
]
