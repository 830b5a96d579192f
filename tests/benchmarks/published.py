"""Checks and times Celo2, Celo and VeLO beside their authors' code, on ten million parameters.

    python -m tests.benchmarks.published --celo CHECKOUT --peer CHECKOUT [--weights FOLDER]

`--celo` is a checkout of amoudgl/celo, which needs `--peer`, one of google/learned_optimization.
`--weights` holds `celo.state` and `celo2.state`; any that it lacks, and VeLO's, are random.
`--write-reference` writes the tests' reference values instead, from small random weights.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import flax.serialization
import jax
import jax.random as jr
import numpy as np

import lopt
from tests.benchmarks.apply import MODELS, Side, draw, our_side
from tests.benchmarks.peer import import_peer
from tests.benchmarks.timing import interleave, machine
from tests.optimizers.published import problem


def authors_forms(small=False):
    """As their `factory.py` makes them. VeLO is `velo_4000`, or if small is like `velo_s`."""
    from celo.optimizers import celo, celo2, velo

    sizes = {"lstm_hidden_size": 512, "param_inits": 256, "ff_mult": 100.0}
    sizes = {"lstm_hidden_size": 6, "param_inits": 3} if small else sizes
    return {
        "celo2": celo2.Celo2(adam_b2=0.95, weight_decay=0.1 * small, step_mult=0.01),
        "celo": celo.Celo(lstm_hidden_size=6 if small else 64, param_inits=1, train_phase=2),
        "velo": velo.HyperV2(**sizes, use_bugged_loss_features=False),
    }


def write_random(form, path, noise):
    random = np.random.default_rng(0)
    theta = jax.tree.map(
        lambda x: np.float32(x + noise * random.normal(size=x.shape)), form.init(jr.PRNGKey(0))
    )
    path.write_bytes(flax.serialization.to_bytes(theta))


def read_weights(form, path):
    return flax.serialization.from_bytes(form.init(jr.PRNGKey(0)), path.read_bytes())


def authors_updates(form, path):
    """Their code returns new parameters. It runs in float64, so the difference loses nothing."""
    with jax.enable_x64(True):
        theta = jax.tree.map(np.float64, read_weights(form, path))
        optimizer, state = form.opt_fn(theta), None
        for params, grads, loss in problem.steps():
            params, grads = jax.tree.map(np.float64, (params, grads))
            state = state or optimizer.init(params, num_steps=problem.NUM_STEPS)
            state = optimizer.update(state.replace(params=params), grads, loss=loss)
            yield jax.tree.map(lambda new, old: np.float32(new - old), state.params, params)


def write_reference():
    folder = Path(__file__).parents[1] / "reference" / "published"
    for name, form in authors_forms(small=True).items():
        write_random(form, path := folder / f"{name}.state", 0.3)
        updates = jax.tree.map(lambda *x: np.stack(x), *authors_updates(form, path))
        np.savez(folder / f"{name}.npz", **updates)


def disagreement(optimizer, form, path):
    """The greatest difference in any update, and the same over that update's greatest element."""
    state, errors = optimizer.init(problem.draw(0, 1), num_steps=problem.NUM_STEPS), []
    for (params, grads, loss), theirs in zip(
        problem.steps(), list(authors_updates(form, path)), strict=True
    ):
        ours, state = optimizer.update(grads, state, params, loss=loss)
        errors += [
            np.abs(ours[key] - x).max() / np.array([1, np.abs(x).max()])
            for key, x in theirs.items()
        ]
    return np.max(errors, 0)


def their_side(form, path, shapes, grads):
    def named(tensors):
        return {f"{i:02}_{'weight' if x.ndim > 1 else 'bias'}": x for i, x in enumerate(tensors)}

    def step(theta, state, grads):
        return form.opt_fn(theta).update(state, grads, loss=1.0)

    theta = jax.device_put(read_weights(form, path))
    state = form.opt_fn(theta).init(named(draw(shapes, 0, 0.05)), num_steps=1000)
    return Side(step, theta, state, named(grads))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--celo", required=True)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--weights", type=Path, default=Path())
    parser.add_argument("--only", nargs="+", default=["celo2", "celo", "velo"])
    parser.add_argument("--write-reference", action="store_true")
    options = parser.parse_args()
    import_peer(options.peer)
    sys.path.insert(0, options.celo)
    if options.write_reference:
        return write_reference()
    print(machine())
    shapes, forms = MODELS["transformer"], authors_forms()
    grads = draw(shapes, 1, 0.01)
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            if not (path := options.weights / f"{name}.state").exists():
                write_random(forms[name], path := Path(folder) / path.name, 0.02)
            optimizer = lopt.load_published(
                name, path, **({"rate": 0.01} if name == "celo2" else {})
            )
            error, share = disagreement(optimizer, forms[name], path)
            print(f"{name}: the updates differ by {error:.1e}, or {share:.1e} of their size")
            sides = {"lopt": our_side(optimizer, shapes, grads)}
            sides["authors"] = their_side(forms[name], path, shapes, grads)
        for side, seconds in (times := interleave(sides, rounds=5, warm_up=1)).items():
            ratio, memory = seconds / times["lopt"], sides[side].temporary_megabytes()
            print(
                f"  {side:8}{1e3 * seconds:8.1f} ms{ratio:6.2f} x{memory:8.0f} MB temporary",
                flush=True,
            )


if __name__ == "__main__":
    main()
