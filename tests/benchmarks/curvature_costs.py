"""How K-FAC's inversions are shared among eight devices, and how `estimate` grows with the classes.

    python -m tests.benchmarks.curvature_costs

A device's arithmetic is read from the compiled step: n³ for each factorisation of a matrix of n
rows in the branch that it takes. The devices are CPUs.
"""

import functools
import re

import jax
import jax.random as jr
import numpy as np

import lopt
from tests.benchmarks import kfac_networks
from tests.benchmarks.timing import interleave, machine


def inversion_work(compiled):
    """Σ n³ over the Cholesky factorisations in each computation of a program that has any."""
    computations = re.split(r"^}$", compiled.as_text(), flags=re.M)
    sizes = (re.findall(r"= \(f\d+\[(\d+),\d+\].*potrf", text) for text in computations)
    return [sum(int(n) ** 3 for n in each) for each in sizes if each]


def inversions():
    kfac = lopt.KFAC(0.01, 0.9, 0.1)
    batch = kfac_networks.place(np.zeros((64, 784), np.float32), "batch")
    for name, network in kfac_networks.NETWORKS.items():

        def predict(params, x, key, name=name):
            return lopt.Normal(kfac_networks.forward(name, params, x))

        def update(params, state, batch, predict=predict):
            return kfac.update(params, state, params, predict=predict, batch=batch)

        params = kfac_networks.init(network)
        state = kfac.init(params, predict=predict, batch=batch)
        work = inversion_work(jax.jit(update).lower(params, state, batch).compile())
        print(f"{name}: the busiest device does {max(work) / sum(work):.3f} of the inversions")


def classes():
    x = jr.normal(jr.key(0), (64, 16))

    def predict(weight, x, key):
        return lopt.Categorical(x @ weight)

    estimate = functools.partial(lopt.kfac.estimate, predict=predict, batches=[x])
    weights = {count: jr.normal(jr.key(1), (16, count)) / 4 for count in (100, 1000)}
    seconds = interleave({k: functools.partial(estimate, x) for k, x in weights.items()}, 5, 1)
    print(
        f"1,000 classes take {seconds[1000]:.2f} s, {seconds[1000] / seconds[100]:.0f} times 100's"
    )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print(machine())
    classes()
    inversions()
