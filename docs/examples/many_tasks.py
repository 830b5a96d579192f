"""Meta-trains on four tasks, of which each outer step runs two.

Before that, it measures how noisy one task's estimate is, as you might to choose `sigma`.
"""

import jax.random as jr

import lopt


def on_quadratics(dim):
    unroll = lopt.InnerTraining(lopt.tasks.Quadratics(dim), lopt.ConstantSchedule(20))
    return lopt.NRES(unroll, num_tasks=4, window=10, sigma=0.1)


noise = lopt.gradient_variance(on_quadratics(10), lopt.LearnableSGD(0.01), key=jr.key(0))
print(noise.variance, noise.signal_to_noise, noise.diverged)

mixture = lopt.Mixture({f"dim{n}": on_quadratics(n) for n in (2, 4, 8, 16)}, per_step=2)
result = lopt.run(lopt.Trainer({"all": mixture}), lopt.LearnableSGD(0.01), steps=99)
assert result.meta.rate > 0.2 and "all/dim8/loss" in result.metrics
