"""How long it takes to trace and compile: the pretrained optimizer's update, and a `Mixture`.

python -m tests.benchmarks.compiling [optimizer] [mixture]
"""

import argparse
import time

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax

import lopt
from tests.benchmarks.real_size import compile_steps, on_task
from tests.benchmarks.timing import interleave, machine

_BLOCK = [(768, 256), (256, 256), (1024, 256), (256, 1024), (768,), (1024,), *[(256,)] * 6]
MODELS = {
    "40 tensors of different shapes": [
        shape for i in range(20) for shape in [(40 + 8 * i, 32 + 8 * i), (40 + 8 * i,)]
    ],
    "24 layers": [(1000, 256), *_BLOCK * 24],
}


def lower_update(optimizer, shapes):
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    state = jax.eval_shape(optimizer.init, params)
    return jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params)


def optimizer():
    sides = {name: lopt.to_optax(lopt.pretrained(name), 1000) for name in ("v2", "v3")}
    for model, shapes in MODELS.items():
        seconds = {}
        for name, side in (sides | {"AdamW": optax.adamw(1e-3)}).items():
            jax.clear_caches()
            start = time.perf_counter()
            lower_update(side, shapes).compile()
            seconds[name] = time.perf_counter() - start
            share = seconds[name] / seconds["v2"]
            print(f"{model}: {name} {seconds[name]:.1f} s, {share:.2f} of v2's", flush=True)


def make_members(count, are_alike):
    """Estimators of one cost, each with data of its own, whose size differs unless alike."""
    x, y = map(np.asarray, lopt.datasets.load("digits").split("train"))
    rows = [slice(start, start + 1000 if are_alike else None) for start in range(count)]
    sets = [lopt.datasets.from_arrays(x[each], y[each]) for each in rows]
    return [on_task(lopt.tasks.ImageMLP(data, (32,), batch_size=64), 4) for data in sets]


def mixture():
    meta, steps = lopt.MLPOptimizer(width=16, key=jr.key(0)), {}
    for are_alike, count in (True, 4), (True, 16), (True, 64), (False, 16), (False, 64):
        jax.clear_caches()
        name = f"4 of {count} members of {'the same' if are_alike else 'different'} shapes"
        estimator = lopt.Mixture(make_members(count, are_alike), per_step=4)
        steps[name], seconds = compile_steps(estimator, meta)
        print(f"{name}: compiled in {seconds:.0f} s", flush=True)
    for name, seconds in interleave(steps, 5, 1).items():
        print(f"{name}: {100 * seconds:.1f} ms a step")


def main():
    parts = {"optimizer": optimizer, "mixture": mixture}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    lopt.use_cpu_cores()
    print(machine())
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
