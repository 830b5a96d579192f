"""A task that cannot work is refused when it is made, by the name of the setting."""

import jaxtyping
import numpy as np
import pytest

from lopt import tasks
from lopt.datasets import from_arrays
from tests.tasks.suite import data, mlp

DATA = {
    "unlabelled": lambda: from_arrays(np.zeros((5, 2))),
    "one class": lambda: from_arrays(np.zeros((5, 2)), [0] * 5),
    "channels last": lambda: from_arrays(np.zeros((5, 8, 8, 3)), np.arange(5)),
}


@pytest.fixture
def untyped():
    """Turns off the run-time type checks that pytest adds, which users do not have."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


@pytest.mark.parametrize(
    ("make", "name", "options", "message"),
    [
        (tasks.ImageMLP, "digits", {"hidden": 32}, r"`hidden` must list one size per layer"),
        (tasks.ImageMLP, "digits", {"hidden": (8, 0)}, r"`hidden\[1\]`"),
        (tasks.ImageMLP, "digits", {"batch_size": 0}, "`batch_size`"),
        (tasks.ImageMLP, "digits", {"activation": "rleu"}, "Did you mean 'relu'"),
        (tasks.ImageMLP, "plane", {}, 'has no classes.*`kind="classes"`'),
        (tasks.ImageMLP, "one class", {}, "has one class"),
        (tasks.ImageMLP, "text", {}, "cannot learn from text"),
        (tasks.LogisticRegression, "wine", {}, "has 3. Use SoftmaxRegression"),
        (tasks.ConvNet, "wine", {}, r"needs images .* shape \(13,\)"),
        (tasks.ConvNet, "channels last", {}, r"\(channels, height, width\)"),
        (tasks.ConvNet, "digits", {"channels": ()}, "at least one layer"),
        (tasks.ConvNet, "digits", {"stride": 0}, "`stride`"),
        (tasks.RegressionMLP, "wine", {}, 'has 3 classes.*`kind="values"`'),
        (tasks.RegressionMLP, "unlabelled", {}, "needs targets"),
        (tasks.Autoencoder, "wine", {}, r'in \[0, 1\].*`likelihood="normal"`'),
        (tasks.Autoencoder, "text", {}, "cannot learn from text"),
        (tasks.Autoencoder, "digits", {"l2": -1}, "`l2`"),
        (tasks.CharGRU, "digits", {}, "needs text"),
        (tasks.CharGRU, "text", {"length": 100}, "`length` is 100, but a split .* only 76"),
        (tasks.CharGRU, "text", {"depth": 0}, "`depth`"),
        (tasks.CharTransformer, "text", {"heads": 3}, "`heads` must divide `width`"),
    ],
)
def test_settings_that_do_not_suit_the_data_are_refused(untyped, make, name, options, message):
    examples = DATA[name]() if name in DATA else data(name)
    with pytest.raises(ValueError, match=message):
        make(examples, **options)


@pytest.mark.parametrize("name", [name for name in tasks.__all__ if name != "FlaxTask"])
def test_a_string_in_place_of_the_first_argument_is_refused(untyped, name):
    with pytest.raises(ValueError, match=r"`(data|tasks?|dim)` must be"):
        getattr(tasks, name)("digits")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tasks.Quadratics(condition=0.5), "`condition` must be at least 1"),
        (lambda: tasks.Quadratics(condition=(100, 10)), r"a pair \(low, high\)"),
        (lambda: tasks.Quadratics(1, condition=2), "when `dim` is 1"),
        (lambda: tasks.Quadratics(noise=(0, 1)), "`noise` must be .* above zero"),
        (lambda: tasks.Rosenbrock(1), "at least 2"),
        (lambda: tasks.Rescaled(mlp(), (1, float("inf"))), "`scale` must be a finite"),
        (lambda: tasks.SampledActivation(mlp(), "relu"), "must list at least one name"),
        (lambda: tasks.SampledActivation(tasks.Quadratics()), "a field `activation`"),
    ],
)
def test_bad_settings_of_synthetic_tasks_and_families_are_refused(untyped, make, message):
    with pytest.raises(ValueError, match=message):
        make()
