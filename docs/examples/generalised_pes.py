"""An estimator of your own: generalised PES (Li et al. 2023).

It keeps each draw of noise for `reuse` windows, so with `reuse=1` it is PES. Like PES, it credits a
step's difference in loss to the sum of all the distinct draws that the step's episode has seen.

`bound` is the unroll together with the current `meta`, and `bound.pair(noise)` gives two copies of
the weights with opposite noise. For each step of the window, `advance` returns the `differences`
between their losses, and the number of `restarts` so far.

A recipe names the class as `type = "generalised_pes.py:GeneralisedPES"`.
"""

import jax.numpy as jnp
import jax.random as jr

import lopt


class GeneralisedPES(lopt.AbstractWindowEstimator):
    unroll: lopt.AbstractUnroll
    num_tasks: int
    window: int
    reuse: int
    sigma: float = 0.1

    def init_problem(self, bound):
        zeros = jnp.zeros_like(bound.weights)  # the trainable part of `meta`, as one vector
        return self.blank_episode(bound, num_particles=2), zeros, zeros, jnp.int32(0)

    def estimate_problem(self, bound, state, key):
        episode, noise, earlier_noise, calls = state
        noise_key, key = jr.split(key)
        renew = calls % self.reuse == 0
        earlier_noise = jnp.where(renew, earlier_noise + noise, earlier_noise)
        noise = jnp.where(renew, bound.noise(self.sigma, noise_key), noise)

        steps, episode = self.advance(bound, bound.pair(noise), episode, key)

        # An episode that began in this window has seen none of the earlier noise.
        continued = steps.restarts == 0
        grad = noise * jnp.mean(steps.differences)
        grad += earlier_noise * jnp.mean(jnp.where(continued, steps.differences, 0))
        earlier_noise = jnp.where(continued[-1], earlier_noise, 0)
        state = episode, noise, earlier_noise, calls + 1
        return grad / (2 * self.sigma**2), steps.outcome, state


if __name__ == "__main__":
    unroll = lopt.InnerTraining(lopt.tasks.Quadratics(dim=10), lopt.ConstantSchedule(20))
    trainer = lopt.Trainer(GeneralisedPES(unroll, num_tasks=8, window=5, reuse=2))
    assert lopt.run(trainer, lopt.LearnableSGD(0.01), steps=200).meta.rate > 0.2
