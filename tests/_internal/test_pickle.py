"""Every built-in module survives `pickle`, as it must to reach a worker process."""

import inspect
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest
from flax import linen

import lopt
from lopt import features, tasks
from lopt.datasets.files import from_string
from lopt.storage.leaves import list_settings
from tests.estimators.support import ALL, flat, linear, linear_meta, make
from tests.fixtures.stored import small_optimizers
from tests.test_interface import find_exports


def mean_output(model, batch):
    return model(batch[0]).mean()


def one_of_each():
    images = lopt.datasets.from_arrays(np.zeros((40, 4, 4), np.float32), np.arange(40) % 2)
    values = lopt.datasets.from_arrays(np.zeros((40, 4), np.float32), np.linspace(0, 1, 40))
    text, mlp = from_string("abc" * 300), tasks.ImageMLP(images)
    classifiers = (
        tasks.Autoencoder,
        tasks.ConvNet,
        tasks.LogisticRegression,
        tasks.SoftmaxRegression,
    )
    all_tasks = [
        *(cls(images) for cls in classifiers),
        *(cls(text) for cls in (tasks.CharGRU, tasks.CharTransformer, tasks.GPT)),
        *(cls(mlp) for cls in (tasks.Rescaled, tasks.SampledActivation, tasks.SampledInitScale)),
        *(mlp, tasks.RegressionMLP(values), tasks.Quadratics(), tasks.Rosenbrock()),
    ]
    unroll, x = lopt.InnerTraining(mlp, lopt.ConstantSchedule(3)), np.zeros((2, 3), np.float32)
    estimators = [make(kind, unroll, num_tasks=2) for kind in ALL]
    return [
        *(*all_tasks, images, unroll, *estimators, *small_optimizers()),
        *(
            eqx.filter_eval_shape(lambda t=t: t.sample(jr.key(0)).init(jr.key(0)))
            for t in all_tasks
        ),
        *(unroll.schedule, lopt.EndlessSchedule(), lopt.LogUniformSchedule(1, 2)),
        *(lopt.CurriculumSchedule(1, 2, 3), lopt.kfac.LearnableSchedule(0.1, 9)),
        *(
            lopt.kfac.estimate(x.T, predict=lambda w, x, key: lopt.Normal(x @ w), batches=[x]),
            lopt.kfac.Diagonal(),
            lopt.kfac.Generic(),
            lopt.kfac.Kronecker(),
            lopt.kfac.Tokens(jnp.zeros((1, 2), int), 3, x.dtype),
        ),
        *(lopt.Normal(x, x), lopt.Bernoulli(x, x), lopt.Categorical(x, x)),
        *(features.Momenta([0.5]), features.FactoredMoments([0.5]), features.LossFeatures()),
        *(features.LSTM(1, 1, 1, key=jr.key(0)), lopt.Estimate(x, 1.0, 1.0)),
        *(lopt.FromOptax(optax.adam(0.1)), lopt.Learner(optax.adam(0.1))),
        *(lopt.Trainer(estimators, optax.adam(0.1)), lopt.Mixture(estimators)),
        tasks.MuP(mlp),
        tasks.FlaxTask(linen.Dense(1), mean_output, values),
    ]


@pytest.mark.heavy
def test_every_exported_module_comes_back_as_it_was(standard_promotion):
    modules = one_of_each()
    exported = {x for x in find_exports().values() if inspect.isclass(x)}
    concrete = {x for x in exported if issubclass(x, eqx.Module) and "Abstract" not in x.__name__}
    # Users are handed these, which hold nothing but arrays and plain settings.
    returned = (
        "State",
        "Stats",
        "History",
        "Trace",
        "Layer",
        "Curves",
        "Variance",
        "Tuned",
    )
    concrete = {x for x in concrete if not x.__name__.endswith(returned)}
    assert concrete <= {type(module) for module in modules}
    for module in modules:
        twin = pickle.loads(pickle.dumps(module))
        assert type(twin) is type(module) and list_settings(twin) == list_settings(module)
        for ours, theirs in zip(jax.tree.leaves(twin), jax.tree.leaves(module), strict=True):
            assert np.array_equal(ours, theirs) if eqx.is_array(theirs) else ours == theirs


@pytest.mark.slow
def test_a_pickled_trainer_takes_the_same_step(standard_promotion):
    trainer = lopt.Trainer(make(lopt.PES, linear(), num_tasks=4), optax.adam(0.1))
    state = trainer.init(linear_meta(), jr.key(0))
    twin, twin_state = pickle.loads(pickle.dumps((trainer, state)))
    assert jnp.array_equal(flat(twin.step(twin_state)[0].meta), flat(trainer.step(state)[0].meta))
