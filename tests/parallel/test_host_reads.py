"""Data on the host, in compiled loops: the same numbers in few reads, and errors that arrive."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pytest

import lopt
from lopt.datasets import from_source
from lopt.parallel import read_ahead
from tests.datasets.test_sources import InBatches
from tests.estimators.support import ALL, make, run
from tests.marks import slow_except
from tests.runs.processes import Run, host_flags, results

VALUES = np.linspace(-1, 2, 50, dtype=np.float32)


class Counted(InBatches):
    """Counts its reads, and fails once it is told to."""

    def __init__(self, values=VALUES):
        super().__init__(self.row, len(values))
        self.values, self.reads, self.is_broken = values, 0, False

    def row(self, index):
        if self.is_broken:
            raise OSError("the disk has gone")
        return self.values[index]

    def __getitems__(self, indices):
        self.reads += 1
        return super().__getitems__(indices)


class Centre(lopt.AbstractTask):
    """Finds the mean of some numbers. Data that is hidden in a function is read step by step."""

    data: object

    def init(self, key):
        return jr.normal(key)

    def batch(self, key, split):
        return (self.data() if callable(self.data) else self.data).sample(key, 3, split)[0]

    def loss(self, model, batch, key):
        return jnp.mean((model - batch) ** 2)


def trainer_on(source, kind=lopt.PES):
    unroll = lopt.InnerTraining(Centre(from_source(source)), lopt.ConstantSchedule(6))
    return lopt.Trainer(make(kind, unroll, num_tasks=4), optax.adam(0.1))


@pytest.mark.heavy
@pytest.mark.parametrize("kind", slow_except([lopt.NRES, lopt.FullBackprop], ALL))
def test_reading_ahead_changes_no_estimate_and_takes_one_read_for_many_steps(kind):
    data = from_source(source := Counted())
    found, reads = [], []
    for task in Centre(data), Centre(lambda: data):
        unroll = lopt.InnerTraining(task, lopt.LogUniformSchedule(3, 8))
        source.reads = 0
        found.append(run(make(kind, unroll, num_tasks=2, window=8), lopt.LearnableSGD(0.2), 2))
        reads.append(source.reads)
    assert eqx.tree_equal(*found, rtol=1e-5) and abs(jax.tree.leaves(found[0][1].grad)[0]) > 1e-3
    assert reads[0] <= 4 and reads[1] >= 2 * reads[0]


@pytest.mark.heavy
def test_evaluate_reads_in_stretches_what_a_plain_loop_reads(monkeypatch):
    monkeypatch.setattr(read_ahead, "_MAX_CHUNK_STEPS", 16)
    task = Centre(from_source(source := Counted()))
    source.reads = 0
    curves = lopt.evaluate(optax.sgd(0.1), task, num_steps=37, num_seeds=1, key=jr.key(0))
    assert source.reads == 3
    _, start_key, step_key, _ = jr.split(jr.split(jr.key(0), 1)[0], 4)
    model, losses = float(task.init(jr.split(start_key, 3)[0])), []
    for key in jr.split(step_key, 37):
        batch = np.asarray(task.batch(key, "train"))
        losses.append(np.mean((model - batch) ** 2))
        model -= 0.2 * np.mean(model - batch)
    np.testing.assert_allclose(curves.loss[0], losses, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
def test_a_source_that_raises_stops_every_device_and_leaves_a_run_that_resumes_exactly(tmp_path):
    class Break(lopt.AbstractCallback):
        def log(self, step, metrics):
            source.is_broken = step >= 4

    def train(name, trainer, **options):
        options |= {"steps": 12, "checkpoint_every": 4, "progress": False, "resume": True}
        return lopt.run(trainer, lopt.LearnableSGD(0.2), folder=tmp_path / name, **options)

    trainer = trainer_on(source := Counted())
    state, message = trainer.init(lopt.LearnableSGD(0.2), jr.key(0)), "OSError: the disk has gone"
    train("whole", trainer)
    with pytest.raises(ValueError, match=message):
        train("broken", trainer, callbacks=[Break()])
    with pytest.raises(ValueError, match=message):
        trainer.step(state)
    task = trainer.estimators[0].unroll.tasks
    with pytest.raises(ValueError, match=message):
        lopt.evaluate(optax.sgd(0.1), task, num_steps=2, key=jr.key(0))
    assert max(tmp_path.glob("broken/checkpoints/*.eqx")).stem == "step-00000004"

    with pytest.raises(ValueError, match=r"the data in .*tasks\.data.* has changed"):
        train("broken", trainer_on(Counted(np.where(VALUES[20] == VALUES, 0, VALUES))))
    source.is_broken = False
    train("broken", trainer)
    assert results(tmp_path / "broken") == results(tmp_path / "whole")


RECIPE = """
steps = 6
evaluation = false
meta = { type = "LearnableAdam" }
checkpoints = { every = 3 }

[trainer]
outer_optimizer = { type = "optax.adam", learning_rate = 0.1 }
estimators = { type = "PES", num_tasks = 2, window = 3, unroll = { ref = "unroll" } }

[define.unroll]
type = "InnerTraining"
schedule = { type = "ConstantSchedule", length = 5 }
tasks.type = "CharGRU"
tasks.width = 4
tasks.length = 4
tasks.data = { type = "datasets.from_tokens", tokens = "train.bin", dtype = "uint16" }
"""


@pytest.mark.slow
def test_a_token_file_in_a_recipe_gives_two_hosts_the_result_of_one_and_resumes(tmp_path):
    np.random.RandomState(0).randint(50, size=5000).astype("uint16").tofile(tmp_path / "train.bin")
    (recipe := tmp_path / "tokens.toml").write_text(RECIPE)
    Run(recipe, "--out", tmp_path / "one").wait()
    for more in ["--steps", 3], ["--resume"]:
        runs = [Run(recipe, "--out", tmp_path / "two", *more, *flags) for flags in host_flags(2)]
        for process in runs:
            process.wait()
    one, two = (lopt.load(tmp_path / name / "optimizer.eqx") for name in ("one", "two"))
    assert eqx.tree_equal(one, two, rtol=1e-3) and not eqx.tree_equal(one, lopt.LearnableAdam())
