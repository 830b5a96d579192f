"""Times one update of ten million parameters, beside Adam and google/learned_optimization.

    python -m tests.benchmarks.apply [--peer CHECKOUT] [--models NAME ...] [--optimizers NAME ...]

Every side compiles one step that takes a gradient, and replaces donated parameters and state, on
one device with every core. The peer's optimizers get the same weights as ours, and must move the
parameters to the same place. The peer is timed in the fastest of its forms.
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import lopt
from tests.benchmarks.peer import import_peer
from tests.benchmarks.timing import interleave, machine, time_at_best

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
        # Its one setting, `compute_summary`, costs tracing and adds nothing to the program.
        theta = {f"mlp/~/linear_{i}": layer for i, layer in enumerate(layers)}
        forms = {"its only form": (mlp_lopt.MLPLOpt(compute_summary=False), theta)}
    else:
        form = adafac_mlp_lopt.AdafacMLPLOpt
        whole = {f"{name}{i}": x for i, layer in enumerate(layers) for name, x in layer.items()}
        scalars = {
            "_".join([name, *map(str, index)]): jnp.asarray(value)
            for name, x in whole.items()
            for index, value in np.ndenumerate(x)
        }
        decays = form().init(jr.PRNGKey(0))
        whole, scalars = ({**decays, "nn": {"~": network}} for network in (whole, scalars))
        forms = {
            "concat_weights=True": (form(), whole),
            "concat_weights=False": (form(concat_weights=False), whole),
            "concat_weights=False, make_separate_weights=True": (
                form(concat_weights=False, make_separate_weights=True),
                scalars,
            ),
        }

    def side(form, theta):
        def step(theta, state, grads):
            return form.opt_fn(theta).update(state, grads, loss=1.0)

        init = jax.jit(lambda params: form.opt_fn(theta).init(params, num_steps=1000))
        return Side(step, theta, init(draw(shapes, 0, 0.05)), grads)

    return {("peer", setting): side(*pair) for setting, pair in forms.items()}


def check_agreement(ours, theirs, shapes):
    starts = draw(shapes, 0, 0.05)
    for start, one, other in zip(starts, ours.carry[0], theirs.carry.params, strict=True):
        start, one, other = (np.asarray(x) for x in (start, one, other))
        assert np.abs(one - other).max() <= 1e-3 * np.abs(other - start).max()


def compare(name, shapes, with_peer, rounds, search_rounds):
    peers_scales = {"step_scale": 1e-3, "exp_scale": 1e-3}
    optimizer, grads = getattr(lopt, name)(**peers_scales, key=jr.key(0)), draw(shapes, 1, 0.01)
    ours = our_side(optimizer, shapes, grads)
    peers = peer_sides(optimizer, shapes, grads) if with_peer else {}
    adam = our_side(lopt.FromOptax(optax.adam(1e-3)), shapes, grads)
    sides = {("lopt", ""): ours, **peers, ("optax.adam", ""): adam}
    interleave(sides, rounds=2, warm_up=0)  # Warms up, and gives the averages a past to agree on.
    for (_, setting), peer in peers.items():
        check_agreement(ours, peer, shapes)
        print(f"  The peer agrees, in {peer.temporary_megabytes():.1f} MB temporary: {setting}")
    best = time_at_best(sides, rounds, search_rounds)
    for side, (setting, seconds) in best.items():
        print(
            f"  {side:12}{1e3 * seconds:8.2f} ms{seconds / best['lopt'][1]:8.2f} x"
            f"{sides[side, setting].temporary_megabytes():9.1f} MB temporary  {setting}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", help="a checkout of google/learned_optimization")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--search-rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.peer:
        import_peer(arguments.peer)
    print(machine())
    for model in arguments.models:
        sizes = [np.prod(shape) for shape in MODELS[model]]
        for name in arguments.optimizers:
            print(f"{name} on the {model}: {sum(sizes):,} parameters in {len(sizes)} tensors")
            rounds = arguments.rounds, arguments.search_rounds
            compare(name, MODELS[model], bool(arguments.peer), *rounds)


if __name__ == "__main__":
    main()
