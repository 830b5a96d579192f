"""Times one update of ten million parameters, beside Adam and google/learned_optimization.

    python -m tests.benchmarks.apply [--peer CHECKOUT] [--models NAME ...] [--optimizers NAME ...]

Every side compiles one step that takes a gradient, and replaces donated parameters and state. The
peer's optimizers get the same weights as ours, and must move the parameters to the same place.
"""

import argparse

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
import optax

import lopt
from tests.benchmarks.peer import import_peer
from tests.benchmarks.timing import interleave, machine

_BLOCK = [(1344, 448), (448, 448), (1792, 448), (448, 1792), (1344,), (1792,), *[(448,)] * 6]
MODELS = {
    "transformer": [(1000, 448), *_BLOCK * 4],
    "mlp": [(2800, 784), (2800,), (2800, 2800), (2800,), (10, 2800), (10,)],
}
OPTIMIZERS = ["MLPOptimizer", "AdafactorMLPOptimizer"]


def draw(shapes, seed, scale):
    generator = np.random.default_rng(seed)
    return [jax.device_put(scale * generator.standard_normal(s, np.float32)) for s in shapes]


class Side:
    """A compiled `step(weights, carry, grads) -> carry`, whose carry starts with the parameters."""

    def __init__(self, step, weights, carry, grads):
        self.program = jax.jit(step, donate_argnums=1).lower(weights, carry, grads).compile()
        self.weights, self.carry, self.grads = weights, carry, grads

    def __call__(self):
        self.carry = self.program(self.weights, self.carry, self.grads)
        return self.carry

    def temporary_megabytes(self):
        return self.program.memory_analysis().temp_size_in_bytes / 1e6


def our_side(optimizer, shapes, grads):
    weights, settings = eqx.partition(optimizer, eqx.is_array)

    def step(weights, carry, grads):
        params, state = carry
        loss = grads[-1].ravel()[0]
        updates, state = eqx.combine(weights, settings).update(grads, state, params, loss=loss)
        return eqx.apply_updates(params, updates), state

    params = draw(shapes, 0, 0.05)
    state = jax.jit(lambda params: optimizer.init(params, num_steps=1000))(params)
    return Side(step, weights, (params, state), grads)


def peer_sides(optimizer, shapes, grads):
    from learned_optimization.learned_optimizers import adafac_mlp_lopt, mlp_lopt

    layers = [{"w": layer.weight.T, "b": layer.bias} for layer in optimizer.mlp.layers]
    if isinstance(optimizer, lopt.MLPOptimizer):
        forms = {"peer": mlp_lopt.MLPLOpt()}
        theta = {f"mlp/~/linear_{i}": layer for i, layer in enumerate(layers)}
    else:
        forms = {
            "peer": adafac_mlp_lopt.AdafacMLPLOpt(),
            "peer, concat_weights=False": adafac_mlp_lopt.AdafacMLPLOpt(concat_weights=False),
        }
        network = {f"{name}{i}": x for i, layer in enumerate(layers) for name, x in layer.items()}
        theta = {**forms["peer"].init(jr.PRNGKey(0)), "nn": {"~": network}}

    def side(form):
        def step(theta, state, grads):
            return form.opt_fn(theta).update(state, grads, loss=1.0)

        init = jax.jit(lambda params: form.opt_fn(theta).init(params, num_steps=1000))
        return Side(step, theta, init(draw(shapes, 0, 0.05)), grads)

    return {name: side(form) for name, form in forms.items()}


def check_agreement(ours, theirs, shapes):
    starts = draw(shapes, 0, 0.05)
    for start, one, other in zip(starts, ours.carry[0], theirs.carry.params, strict=True):
        start, one, other = (np.asarray(x) for x in (start, one, other))
        assert np.abs(one - other).max() <= 1e-3 * np.abs(other - start).max()


def compare(name, shapes, with_peer, rounds):
    optimizer, grads = getattr(lopt, name)(key=jr.key(0)), draw(shapes, 1, 0.01)
    peers = peer_sides(optimizer, shapes, grads) if with_peer else {}
    sides = {"lopt": our_side(optimizer, shapes, grads), **peers}
    sides["optax.adam"] = our_side(lopt.FromOptax(optax.adam(1e-3)), shapes, grads)
    seconds = interleave(sides, rounds, warm_up=1)
    for peer in peers.values():
        check_agreement(sides["lopt"], peer, shapes)
    for label, side in sides.items():
        print(
            f"  {label:28}{1e3 * seconds[label]:8.0f} ms{seconds[label] / seconds['lopt']:8.2f} x"
            f"{side.temporary_megabytes():9.1f} MB temporary",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", help="a checkout of google/learned_optimization")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if arguments.peer:
        import_peer(arguments.peer)
    print(machine())
    for model in arguments.models:
        sizes = [np.prod(shape) for shape in MODELS[model]]
        for name in arguments.optimizers:
            print(f"{name} on the {model}: {sum(sizes):,} parameters in {len(sizes)} tensors")
            compare(name, MODELS[model], bool(arguments.peer), arguments.rounds)


if __name__ == "__main__":
    main()
