"""What meta-training lowers is what the user meant, and its gradient is exact or refused."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest

import lopt

pytestmark = pytest.mark.usefixtures("standard_promotion")
SCHEDULE = lopt.ConstantSchedule(6)


def wine():
    return lopt.tasks.SoftmaxRegression(lopt.datasets.load("wine"), batch_size=8)


def test_the_direction_of_a_metric_is_never_guessed():
    with pytest.raises(ValueError, match="`maximise=True`"):
        lopt.InnerTraining(wine(), SCHEDULE, metric="accuracy")


@pytest.mark.parametrize("options", [{}, {"window": 2}], ids=["whole", "truncated"])
def test_backpropagation_refuses_an_objective_with_no_gradient(options):
    unroll = lopt.InnerTraining(wine(), SCHEDULE, metric="accuracy", maximise=True)
    estimator = (lopt.TruncatedBackprop if options else lopt.FullBackprop)(
        unroll, num_tasks=1, **options
    )
    trainer = lopt.Trainer(estimator)
    with pytest.raises(ValueError, match="no gradient in `meta`"):
        eqx.filter_eval_shape(lambda: trainer.step(trainer.init(lopt.LearnableSGD(), jr.key(0))))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_refused_where_it_would_be_trained(dtype):
    meta = {"narrow": jnp.ones(2, dtype), "wide": jnp.ones(2)}
    with pytest.raises(ValueError, match=rf"`meta\['narrow'\]` is {dtype.dtype}"):
        lopt.Learner().init(meta)
    lopt.Learner(trainable={"narrow": False, "wide": True}).init(meta)


X = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)


def predict(w, batch, key):
    return lopt.Normal(jnp.tanh(batch @ w), jnp.sin(X[:, ::-1]))


class Adapt(lopt.AbstractUnroll):
    """Trains a layer from the weights `meta`. The fourth batch is an outlier."""

    schedule: lopt.AbstractTruncationSchedule
    optimizer: lopt.AbstractOptimizer

    def init(self, meta, problem, length, key):
        return meta, self.optimizer.init(meta, num_steps=6, predict=predict, batch=X), 0

    def step(self, meta, problem, state, key):
        w, inner, t = state
        size = jnp.where(t == 3, 60.0, 1.0)
        grad = size * jax.grad(lambda w: predict(w, X, None).loss())(w)
        update, inner = self.optimizer.update(grad, inner, w, predict=predict, batch=X)
        return (w + update, inner, t + 1), predict(w + update, X, None).loss()


OPTIMIZERS = {
    "v2": lambda: lopt.pretrained("v2"),
    "v3": lambda: lopt.pretrained("v3"),
    "SOAP": lambda: lopt.FromOptax(lopt.soap(0.05)),
    "K-FAC": lambda: lopt.KFAC(0.1, 0.5, 0.1, burn_in=0, mode="ggn_exact"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_backpropagation_through_an_optimizer_equals_central_differences(name):
    estimator = lopt.FullBackprop(Adapt(SCHEDULE, OPTIMIZERS[name]()), num_tasks=1)
    start = 0.5 * jr.normal(jr.key(1), (3, 3))
    state = estimator.init(start, jr.key(0))

    def at(change):
        return estimator.estimate(start + change, state, 0, jr.key(0))[0]

    changes = 1e-3 * np.eye(9, dtype=np.float32).reshape(9, 3, 3)
    expected = np.array([(at(x).loss - at(-x).loss) / 2e-3 for x in changes])
    error = np.linalg.norm(at(0 * changes[0]).grad.ravel() - expected)
    assert error < 0.01 * np.linalg.norm(expected)
