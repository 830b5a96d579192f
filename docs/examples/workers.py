"""Splits the outer step between two worker processes, with different tasks, and one learner.

A worker keeps its problems' states to itself, and sends only a gradient and a few scalars. The
learner weighs each estimate by the number of problems that counted, and leaves out any that is not
finite. An executor pickles what it sends, which every built-in module allows.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax.random as jr

import lopt

worker = {}  # what this process keeps between calls


def start(task, meta, seed):
    unroll = lopt.InnerTraining(task, lopt.ConstantSchedule(20))
    worker["estimator"] = lopt.NRES(unroll, num_tasks=8, window=10, sigma=0.1)
    worker["state"] = worker["estimator"].init(meta, jr.key(seed))


def work(meta, step):
    estimate, worker["state"] = worker["estimator"].estimate(
        meta, worker["state"], step, jr.key(step)
    )
    return estimate


if __name__ == "__main__":
    tasks = [lopt.tasks.Quadratics(dim=5), lopt.tasks.Quadratics(dim=20, noise=0.1)]
    learner = lopt.Learner()
    state = learner.init(lopt.LearnableSGD(0.01))

    # One process for each worker, so that its state stays put. JAX cannot be forked.
    spawn = multiprocessing.get_context("spawn")
    pools = [
        ProcessPoolExecutor(1, spawn, start, (task, state.meta, seed))
        for seed, task in enumerate(tasks)
    ]
    for step in range(100):
        futures = [pool.submit(work, state.meta, step) for pool in pools]
        state = learner.update(state, [future.result() for future in futures])
    for pool in pools:
        pool.shutdown()
    assert 0.2 < state.meta.rate < 0.8  # the best rate is about 0.5
