"""Two learned optimizers that are built from the parts in `lopt.features`.

The first applies an MLP to each parameter's gradient and momenta. The second keeps a hidden state
for each parameter, and scales its steps by the layer's role and width.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr

import lopt
from lopt import features


class NormalisedMLP(lopt.AbstractOptimizer):
    mlp: eqx.nn.MLP
    momenta: features.Momenta
    squares: features.Momenta

    def __init__(self, width: int = 8, *, key):
        self.momenta = features.Momenta([0.5, 0.9], learned=True)
        self.squares = features.Momenta([0.99])
        self.mlp = eqx.nn.MLP(3 + 11, 1, width, 1, key=key)  # three features, and the time

    def init(self, params):
        def rule(param):
            return self.momenta.init(param), self.squares.init(param)

        return jnp.zeros((), jnp.int32), features.init_tensors(rule, params)

    def update(self, grads, state, params):
        count, tensors = state

        def rule(grad, averages, param):
            momenta = self.momenta.update(averages[0], grad)
            squares = self.squares.update(averages[1], grad**2)
            update = features.per_parameter(
                self.mlp,
                lambda grad, momenta, squares: [grad, momenta * jax.lax.rsqrt(squares + 1e-8)],
                [grad, momenta, squares],
                context=features.time_features(count),
                head=lambda outputs: -0.01 * outputs[0],
            )
            return update, (momenta, squares)

        updates, tensors = features.update_tensors(rule, grads, tensors, params)
        return updates, (count + 1, tensors)


task = lopt.tasks.Quadratics(dim=5)
curves = lopt.evaluate(NormalisedMLP(key=jr.key(0)), task, num_steps=10, key=jr.key(1))
assert jnp.isfinite(curves.loss).all()


class Recurrent(lopt.AbstractOptimizer):
    mlp: eqx.nn.MLP

    def init(self, params):
        return features.init_tensors(lambda param: jnp.zeros((4, *param.shape)), params)

    def update(self, grads, state, params):
        def rule(grad, hidden, param, role):
            rate = 0.01 * jnp.where(role.is_hidden | role.is_output, 32 / role.fan_in, 1)
            return features.per_parameter(
                self.mlp,
                lambda grad: [grad],
                [grad],
                unnormalised=[hidden],
                context=jnp.stack([role.is_input, role.is_output]).astype(float),
                head=lambda outputs: (-rate * outputs[0], jnp.tanh(outputs[1:])),
            )

        return features.update_tensors(rule, grads, state, params, features.tensor_roles(params))


optimizer = Recurrent(eqx.nn.MLP(1 + 4 + 2, 1 + 4, 16, 1, key=jr.key(0)))
classifier = lopt.tasks.ImageMLP(lopt.datasets.load("digits"))
curves = lopt.evaluate(optimizer, classifier, num_steps=10, key=jr.key(0))
assert jnp.isfinite(curves.loss).all()
