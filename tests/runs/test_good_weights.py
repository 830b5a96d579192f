"""A run that ends far worse than it has been keeps its good weights, and is no success."""

import jax.numpy as jnp
import jax.random as jr
import optax
import pytest

import lopt


class Bowl(lopt.AbstractUnroll):
    """The loss is 1 + (x - 1)², and a little noise. Past x = 50 it is NaN."""

    schedule: lopt.AbstractTruncationSchedule
    rise: float = 0.0

    def init(self, meta, problem, length, key):
        return self.rise * length.astype(jnp.float32)

    def step(self, meta, problem, offset, key):
        loss = 1 + (meta["x"] - 1) ** 2 + offset + 0.01 * jr.normal(key)
        return offset, jnp.where(meta["x"] < 50, loss, jnp.nan)


def thrown_to(place):
    """Gradient descent, which at step 61 jumps to `place` and stays there."""

    def update(grads, count, params):
        jump = place - params["x"]
        return {"x": jnp.where(count < 60, -0.1 * grads["x"], jump)}, count + 1

    return optax.GradientTransformation(lambda _: jnp.int32(0), update)


def run(outer_optimizer, steps, unroll=None, **options):
    estimator = lopt.FullBackprop(unroll or Bowl(lopt.ConstantSchedule(2)), num_tasks=4)
    trainer, meta = lopt.Trainer(estimator, outer_optimizer), {"x": jnp.float32(-2)}
    return lopt.run(trainer, meta, steps=steps, progress=False, **options)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("place", "steps", "last"), [(5.0, 65, "have a loss of 17"), (60.0, 999, "diverge")]
)
def test_the_error_holds_the_good_weights(place, steps, last):
    with pytest.raises(ValueError, match=f"ruined `meta`.*{last}") as raised:
        run(thrown_to(place), steps)
    assert raised.value.result.meta["x"] == pytest.approx(1, abs=0.05)


@pytest.mark.heavy
def test_the_folder_holds_them_however_often_the_run_is_resumed(tmp_path):
    outer, options = thrown_to(5.0), {"folder": tmp_path, "resume": True}
    run(outer, 60, folder=tmp_path)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"kept as .*optimizer\.eqx"):
            run(outer, 110, **options)
        kept = lopt.load(tmp_path / "optimizer.eqx", like={"x": jnp.float32(0)})
        assert kept["x"] == pytest.approx(1, abs=0.05)


@pytest.mark.heavy
def test_a_loss_that_rises_with_a_curriculum_is_no_ruin():
    unroll = Bowl(lopt.CurriculumSchedule(1, 30, 100), rise=1.0)
    result = run(optax.sgd(0.1), 100, unroll)
    assert result.metrics["loss"][-1] > 2 * result.metrics["loss"].min()
    assert result.meta["x"] == pytest.approx(1, abs=1e-3)


@pytest.mark.heavy
def test_a_run_with_no_gradient_at_all_is_no_success():
    class Flat(Bowl):
        def step(self, meta, problem, state, key):
            return state, 0 * meta["x"]

    with pytest.raises(ValueError, match="exactly zero on all of the first 100 steps"):
        run(None, 500, Flat(lopt.ConstantSchedule(2)))
