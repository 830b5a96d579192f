"""What a recipe minimises, measured on fresh problems and without the estimator's noise."""

import equinox as eqx
import jax.random as jr
import numpy as np

import lopt
from lopt.parallel.problems import use_mesh


def scorer(trainer, num_problems=16, divergence_loss=np.inf):
    """A function from `meta` to its mean loss over the trainer's unrolls, in whole episodes.

    Every call meets the same problems, which no run trains on. One that diverges scores
    `divergence_loss`.
    """
    estimators = [_whole_episodes(each, num_problems) for each in trainer.estimators]

    @eqx.filter_jit
    def losses(estimators, meta):
        key = jr.key(2**30)
        with use_mesh(trainer.mesh):
            found = [each.estimate(meta, each.init(meta, key), 0, key)[0] for each in estimators]
        return [(estimate.loss, estimate.metrics["diverged"]) for estimate in found]

    def score(meta):
        loss, diverged = np.array(losses(estimators, meta)).T
        share = diverged.mean() / num_problems
        return float((1 - share) * np.nan_to_num(loss).mean() + (share and share * divergence_loss))

    return score


def _whole_episodes(estimator, num_problems):
    """An episode that has no end is scored by its thousandth step."""
    unroll = estimator.unroll
    is_endless = unroll.schedule.max_length is None
    if is_endless:
        unroll = eqx.tree_at(lambda unroll: unroll.schedule, unroll, lopt.ConstantSchedule(1000))
    meta_loss = "final" if is_endless else getattr(estimator, "meta_loss", "mean")
    return lopt.FullES(unroll, num_tasks=num_problems, sigma=1e-9, meta_loss=meta_loss)
