"""The two MLP optimizers in their most obvious form: leaf by leaf, every feature at full size."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import lopt

TIME_SCALES = np.float32([1, 3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5])


class PlainMLPOptimizer(lopt.AbstractOptimizer):
    """Computes what `optimizer` should, from its weights, for a list of parameters."""

    optimizer: eqx.Module

    def init(self, params, **extra):
        return jnp.float32(0), [jnp.zeros((10, *p.shape)) for p in params]

    def update(self, grads, state, params, **extra):
        step, averages = state
        is_mlp = isinstance(self.optimizer, lopt.MLPOptimizer)
        describe = self.mlp_features if is_mlp else self.adafactor_features
        described = [describe(*leaf) for leaf in zip(grads, params, averages, strict=True)]
        updates = [self.network(features, step) for features, _ in described]
        return updates, (step + 1, [averages for _, averages in described])

    def network(self, features, step):
        x = features.reshape(len(features), -1).T
        x = x / jnp.sqrt(1e-5 + jnp.mean(x**2, axis=0, keepdims=True))
        time = jnp.tile(jnp.tanh(step / TIME_SCALES - 1)[None], (len(x), 1))
        direction, magnitude = jax.vmap(self.optimizer.mlp)(jnp.hstack([x, time])).T
        update = -self.optimizer.step_scale * direction
        return (update * jnp.exp(self.optimizer.exp_scale * magnitude)).reshape(features.shape[1:])

    def mlp_features(self, g, p, averages):
        m = average(np.float32([0.1, 0.5, 0.9, 0.99, 0.999, 0.9999]), averages[:6], g)
        return jnp.concatenate([g[None], p[None], m]), averages.at[:6].set(m)

    def adafactor_features(self, g, p, averages):
        def decays(initial, momenta):
            return jnp.clip(1 - (1 - np.float32(initial)) * jnp.exp(10 * momenta.offsets), 0, 1)

        def q(x):
            return jnp.maximum(x, 1e-9) ** -0.5

        optimizer, three = self.optimizer, [0.9, 0.99, 0.999]
        m, v, r, c = jnp.split(averages, [3, 4, 7])
        m = average(decays(three, optimizer.momenta), m, g)
        v = average(decays([0.999], optimizer.second_moment), v, g**2)
        factored, square = decays(three, optimizer.factored.averages), g**2 + 1e-30
        if g.ndim >= 2:
            b, a = (int(axis) for axis in np.argsort(g.shape, kind="stable")[-2:])
            r = average(factored, r, square.mean(a, keepdims=True))
            c = average(factored, c, square.mean(b, keepdims=True))
            for_g = for_m = q(r / (r.mean(1 + b, keepdims=True) + 1e-9)) * q(c)
        else:
            r = c = average(factored, r, square)
            for_g, for_m = q(r + 1e-9), (r + 1e-6) ** -0.5
        features = [g[None], p[None], m, v, m * (v + 1e-6) ** -0.5, (v + 1e-6) ** -0.5]
        features += [g[None] * for_g, r, c, (r + 1e-8) ** -0.5, (c + 1e-8) ** -0.5, m * for_m]
        return jnp.concatenate(features), jnp.concatenate([m, v, r, c])


def average(decays, averages, value):
    decays = decays.reshape(-1, *[1] * value.ndim)
    return decays * averages + (1 - decays) * value[None]
