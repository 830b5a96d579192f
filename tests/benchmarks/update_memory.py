"""The temporary memory of one update of 1.7 billion parameters, by the compiled program's account.

    python -m tests.benchmarks.update_memory

Nothing is run, so it needs no such memory. The parameters and the state are donated.
"""

import jax
import jax.numpy as jnp
import optax

import lopt

WIDTH, DEPTH, VOCABULARY = 2048, 24, 49_152


def transformer(dtype):
    def shaped(*shape):
        return jax.ShapeDtypeStruct(shape, dtype)

    layer = {name: shaped(WIDTH, WIDTH) for name in ("query", "key", "value", "out")}
    layer |= {name: shaped(WIDTH, 4 * WIDTH) for name in ("gate", "up")}
    layer |= {"down": shaped(4 * WIDTH, WIDTH), "scale": shaped(WIDTH)}
    return {"embedding": shaped(VOCABULARY, WIDTH), "layers": [layer] * DEPTH}


def temporary_bytes(optimizer, params):
    def step(grads, state, params):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    arguments = params, jax.eval_shape(optimizer.init, params), params
    program = jax.jit(step, donate_argnums=(1, 2)).lower(*arguments).compile()
    return program.memory_analysis().temp_size_in_bytes


def main():
    optimizers = lopt.to_optax(lopt.pretrained(), 1000), optax.adamw(1e-3)
    for dtype in jnp.float32, jnp.bfloat16:
        ours, theirs = (temporary_bytes(x, transformer(dtype)) / 1e9 for x in optimizers)
        print(
            f"{dtype.__name__}: {ours:.1f} GB, and AdamW {theirs:.1f} GB: {ours / theirs:.2f} times"
        )


if __name__ == "__main__":
    main()
