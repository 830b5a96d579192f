"""Times one update of a ten-million-parameter transformer by the pretrained optimizers.

    python -m tests.benchmarks.update_cost

A turn is forty updates in a row, so that it includes each refresh of the bases. Those are more
frequent in the first steps, so v3 and v2 are timed both in those and after them. There are two
models, since fusing attention's three projections leaves fewer square matrices, which cost most.
"""

import jax
import optax

import lopt
from tests.benchmarks.apply import MODELS, draw
from tests.benchmarks.timing import interleave, machine

_BLOCK = [*[(384, 384)] * 4, (1536, 384), (384, 1536), (1536,), *[(384,)] * 9]
TRANSFORMERS = {
    "448 wide, fused projections": MODELS["transformer"],
    "384 wide, separate projections": [(256, 384), *_BLOCK * 6],
}
TURN, SETTLING_STEPS = 40, 120


def make_turn(optimizer, shapes, updates_before=0):
    """A function that takes a turn's updates, and the numbers in the state for each parameter."""
    params, grads = draw(shapes, 0, 0.02), [draw(shapes, seed, 1e-3) for seed in (1, 2, 3)]
    carry = [(params, jax.jit(optimizer.init)(params))]

    def step(carry, grads):
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    step = jax.jit(step, donate_argnums=0)

    def turn():
        for index in range(TURN):
            carry[0] = jax.block_until_ready(step(carry[0], grads[index % len(grads)]))

    for _ in range(updates_before // TURN):
        turn()
    return turn, optax.tree.size(carry[0][1]) / optax.tree.size(params)


def main():
    optimizers = {name: lopt.to_optax(lopt.pretrained(name), 1000) for name in ("v3", "v2")}
    optimizers["adamw"] = optax.adamw(1e-3)
    for model, shapes in TRANSFORMERS.items():
        made = {name: make_turn(optimizer, shapes) for name, optimizer in optimizers.items()}
        for name in "v3", "v2":
            made[f"{name}, later"] = make_turn(optimizers[name], shapes, SETTLING_STEPS)
        seconds = interleave({name: turn for name, (turn, _) in made.items()}, 2, 1)
        print(f"\n{model}: {optax.tree.size(draw(shapes, 0, 1)):,} parameters")
        for name, taken in seconds.items():
            print(
                f"  {name:10}{1e3 * taken / TURN:7.0f} ms, {taken / seconds['v2']:.3f} of v2's; "
                f"{made[name][1]:.2f} numbers a parameter"
            )
    print(f"\n{machine()}")


if __name__ == "__main__":
    main()
