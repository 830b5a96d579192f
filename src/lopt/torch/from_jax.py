"""Runs any of lopt's optimizers on PyTorch's tensors, which JAX reads through DLPack."""

import collections
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import torch
from jaxtyping import Array, PyTree
from torch import Tensor

from lopt._internal.trees import is_key
from lopt._pretrained.array_library import round_updates
from lopt.features.tensor_layout import TensorLayout
from lopt.optimizers.optax_bridge import as_optimizer
from lopt.storage.modules import load
from lopt.torch import sharding
from lopt.torch.base import Group, Optimizer, plain_names

_FORMAT = "FromJax 1"


class FromJax(Optimizer):
    """Any of lopt's optimizers, or of optax's, as a PyTorch optimizer. JAX computes its steps.

    The optimizer sees each weight as that of the like Equinox layer, in float32. It trains the
    parameters that require a gradient at the first step. If it reads the loss, as VeLO does, call
    `step(loss=loss)` or give `step` a closure.

    **Arguments:**

    - `params`: A module, its parameters with names or without, or groups of those. A group's
        `step_scale` multiplies its updates. Every other setting belongs to `optimizer`.
    - `optimizer`: An `AbstractOptimizer`, one of optax's, or the file of one that was saved. Load
        one of your own class with `lopt.load(file, like=...)`.
    - `num_steps`: The length of the run, for an optimizer that plans for it.
    - `seed`: Seeds the keys of an optimizer that draws random numbers.
    """

    def __init__(self, params: Any, optimizer: Any, num_steps: int | None = None, *, seed: int = 0):
        if isinstance(optimizer, str | Path):
            optimizer = load(Path(optimizer).expanduser())
        self.jax_optimizer = as_optimizer(optimizer)
        super().__init__(params, num_steps, {"step_scale": 1.0})
        self.param_groups[0] |= {"format": _FORMAT, "seed": seed, "step": 0}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"jax_optimizer": self.jax_optimizer}

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters, which must be before the first step."""
        if param_group.get("weight_decay"):
            raise ValueError("A group cannot set `weight_decay`. Give it to the JAX optimizer.")
        super().add_param_group(param_group)

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, *, loss: Any = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Makes one update. A parameter with no gradient counts as having zeros, and stays."""
        closure_loss = self._begin_step(closure)
        loss = closure_loss if loss is None else loss
        first, trained = self.param_groups[0], self._trained()
        if not any(p.grad is not None for _, p, _ in trained):
            return closure_loss
        params = self._as_tree(_to_jax)
        grads = self._as_tree(lambda p: _to_jax(torch.zeros_like(p) if p.grad is None else p.grad))
        state = self._jax_state(params) if self.state else self._init(params)
        inputs = {
            "loss": None if loss is None else _to_jax(torch.as_tensor(loss).reshape(())),
            "key": jr.fold_in(jr.key(first["seed"]), first["step"] + 1),
            "num_steps": self.num_steps,
        }
        updates, state = _update(self.jax_optimizer, grads, state, params, inputs)

        for (_, p, group), update in zip(trained, jax.tree.leaves(updates), strict=True):
            _add(p, float(group["step_scale"]) * torch.from_dlpack(update), self.state[p])
        _, first_param, _ = trained[0]
        for index, array in enumerate(jax.tree.leaves(eqx.filter(state, eqx.is_array))):
            array = jr.key_data(array) if is_key(array) else array
            self.state[first_param][f"jax_{index}"] = torch.from_dlpack(array)
        first["step"] += 1
        return closure_loss

    def metrics(self) -> dict[str, float]:
        """What the optimizer reports of its last step."""
        if not self.state:
            return {}
        state = self._jax_state(self._shapes())
        return {name: float(x) for name, x in self.jax_optimizer.metrics(state).items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state of the same parameters, in the same order."""
        groups = state_dict["param_groups"]
        if groups[0].get("format") != _FORMAT:
            raise ValueError("This is the state of another optimizer, or of a newer lopt's.")
        theirs, ours = plain_names(groups), plain_names(self.param_groups)
        if theirs != ours and sorted(theirs) == sorted(ours):
            raise ValueError("This state is of the same parameters, but in another order.")
        # PyTorch would cast every array to its parameter's type.
        super().load_state_dict({"state": {}, "param_groups": groups})
        keys = [key for group in groups for key in group["params"]]
        for key, (_, p, _) in zip(keys, self._named_parameters(), strict=True):
            state = state_dict["state"].get(key)
            if state is not None:
                self.state[p] = {name: x.to(p.device, copy=True) for name, x in state.items()}

    def _trained(self) -> list[tuple[str, Tensor, Group]]:
        """The name, tensor and group of each parameter to train. The first step fixes which."""
        named = [(name, p, group) for name, p, group in self._named_parameters() if p.numel()]
        if any(sharding.is_sharded(p) for _, p, _ in named):
            raise ValueError("`FromJax` takes no sharded parameters. `Pretrained` does.")
        if not self.state:
            return [
                (name, p, group)
                for name, p, group in named
                if p.requires_grad or p.grad is not None
            ]
        if any(p.grad is not None and p not in self.state for _, p, _ in named):
            raise ValueError(
                "A parameter was added or thawed after the first step, and a JAX optimizer's "
                "state cannot grow. Make a new `FromJax`."
            )
        return [(name, p, group) for name, p, group in named if p in self.state]

    def _as_tree(self, convert: Callable[[Tensor], Any]) -> PyTree:
        """One layer for each parameter, in order and under its name."""
        layouts = self._current_layouts()
        tree = collections.OrderedDict()
        for index, (name, p, _) in enumerate(self._trained()):
            layer = _layer_for(layouts[p])
            name = name if name and name not in tree else f"{name}{index}"
            tree[name] = jax.tree.unflatten(layer, [convert(p)])
        return tree

    def _shapes(self) -> PyTree:
        return self._as_tree(lambda p: jax.ShapeDtypeStruct(p.shape, jnp.float32))

    def _init(self, params: PyTree) -> PyTree:
        key = jr.fold_in(jr.key(self.param_groups[0]["seed"]), 0)
        return _init(self.jax_optimizer, params, key, self.num_steps)

    def _jax_state(self, params: PyTree) -> PyTree:
        """The JAX optimizer's state. Its arrays are kept with the first parameter."""
        like = eqx.filter_eval_shape(self._init, params)
        shapes, rest = eqx.partition(like, lambda x: isinstance(x, jax.ShapeDtypeStruct))
        shapes, structure = jax.tree.flatten(shapes)
        _, first_param, _ = self._trained()[0]
        own = self.state[first_param]
        num_arrays = len(own.keys() - {"remainder"})
        arrays = [jnp.from_dlpack(own[f"jax_{i}"]) for i in range(num_arrays)]
        # The numbers of arrays may differ, which the check below reports.
        for index, shape in enumerate(shapes[:num_arrays]):
            if is_key(shape):
                arrays[index] = jr.wrap_key_data(arrays[index])
        if [x.shape for x in arrays] != [x.shape for x in shapes]:
            raise ValueError("The state was made by another optimizer, or for other parameters.")
        return eqx.combine(structure.unflatten(arrays), rest)


@eqx.filter_jit
def _init(optimizer: Any, params: PyTree, key: Array, num_steps: int | None) -> PyTree:
    state = optimizer.init(params, num_steps=num_steps, key=key)
    # Only arrays are kept from step to step, and a count may well start as a plain 0.
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, int | float) else x, state)


@eqx.filter_jit
def _update(optimizer: Any, grads: PyTree, state: PyTree, params: PyTree, inputs: dict) -> PyTree:
    return optimizer.update(grads, state, params, **inputs)


def _to_jax(tensor: Tensor) -> Array:
    """A copy, since the state may keep it, and PyTorch writes to its own in place."""
    copy = tensor.detach().to_dense().to(torch.float32, copy=True)
    return jnp.from_dlpack(copy.contiguous())


@functools.cache
def _layer_for(layout: TensorLayout) -> Any:
    """The tree structure of an Equinox layer whose only array has this layout.

    Equinox orders a weight's axes as PyTorch does, so the tensor needs no transposing.
    """
    shape, letters = layout.shape, layout.letters
    options = {"use_bias": False, "key": jr.key(0)}
    if layout.is_table:
        make = functools.partial(eqx.nn.Embedding, *shape, key=jr.key(0))
    elif "c" not in letters:
        make = functools.partial(eqx.nn.LayerNorm, shape, use_weight=False)
    elif letters == "rc" and layout.rows_are_outputs:
        outputs, inputs = shape
        make = functools.partial(eqx.nn.Linear, inputs, outputs, **options)
    elif letters[:3] == "rcc" and not layout.is_guess:
        outputs, inputs, window = shape[0], shape[1], shape[2:]
        make = functools.partial(eqx.nn.Conv, len(window), inputs, outputs, window, **options)
    else:
        return jax.tree.structure({"kernel" if letters == "rc" else "weight": 0})
    return jax.tree.structure(eqx.filter_eval_shape(make))


def _add(p: Tensor, update: Tensor, state: dict[str, Tensor]) -> None:
    """Updates `p` in place. In half precision, `state` keeps what was too small to add."""
    if p.grad is None:
        return
    if p.dtype.itemsize < 4:
        remainder = state.get("remainder", 0)
        update, state["remainder"] = round_updates(
            torch, lambda x: x.to(p.dtype).float(), p.float(), update, remainder
        )
    p.add_(update)
