"""Groups a model's leaves into layers, and gives each layer its block."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array

from lopt._internal.checks import check_choice, suggest
from lopt.curvature.blocks import AbstractBlock, Diagonal, Generic, Kronecker
from lopt.curvature.jaxprs.products import NoBlockError, Product
from lopt.curvature.jaxprs.uses import View
from lopt.curvature.traced_model import TracedModel

WEIGHT_KINDS = ("dense", "convolution", "embedding")
KINDS = (*WEIGHT_KINDS, "scale", "shift", "other")

Choice = str | AbstractBlock


@dataclass(frozen=True)
class Layer:
    """The leaves that share a block: one, or a weight and then its bias.

    - `paths`: Where they are in the model.
    - `kind`: `"dense"`, `"convolution"`, `"embedding"`, `"scale"`, `"shift"` or `"other"`.
    - `block`: How their curvature is approximated.
    - `reason`: Why.
    - `leaves`, `views`: Their places among the model's arrays, and how the block sees each.
    """

    paths: tuple[str, ...]
    kind: str
    block: AbstractBlock
    reason: str
    leaves: tuple[int, ...]
    views: tuple[View, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """`(stack, out, in)` for a weight, counting the bias as an input; otherwise the leaf's."""
        shape = self.views[0].shape
        return shape if len(self.views) == 1 else (*shape[:-1], shape[-1] + 1)

    def join(self, arrays: Sequence[Array]) -> Array:
        """Makes the array that the block sees, from one array for each leaf of the model."""
        parts = [
            view.read(arrays[leaf]) for leaf, view in zip(self.leaves, self.views, strict=True)
        ]
        return jnp.concatenate(parts, -1) if parts[1:] else parts[0]

    def split(self, array: Array) -> dict[int, Array]:
        """Undoes `join`, leaving each leaf flat."""
        parts = [array[..., :-1], array[..., -1:]] if self.views[1:] else [array]
        return {
            leaf: view.write(part)
            for leaf, view, part in zip(self.leaves, self.views, parts, strict=True)
        }


def check_overrides(overrides: Mapping[str, Choice]) -> None:
    for pattern, choice in overrides.items():
        if not isinstance(choice, AbstractBlock):
            check_choice(f"blocks[{pattern!r}]", choice, ("kronecker", "diagonal", "generic"))


def plan_layers(
    model: TracedModel, overrides: Mapping[str, Choice], max_size: int, strict: bool
) -> tuple[Layer, ...]:
    """The model's layers, in the order of their leaves. Empty leaves belong to none."""
    named = {"kronecker": Kronecker(max_size), "diagonal": Diagonal(), "generic": Generic()}
    blocks = {key: named[c] if isinstance(c, str) else c for key, c in overrides.items()}
    by_path = _match_paths(model.paths, list(blocks))
    biases = {
        leaf: role.bias
        for leaf, role in enumerate(model.roles)
        if role.bias is not None and by_path[role.bias[0]] in (None, by_path[leaf])
    }
    merged = {bias for bias, _ in biases.values()}
    layers = []
    for leaf, role in enumerate(model.roles):
        if leaf in merged or model.leaves[leaf].size == 0:
            continue
        key = next((key for key in (by_path[leaf], role.kind, "*") if key in blocks), None)
        default = "kronecker" if role.kind in WEIGHT_KINDS else "diagonal"
        block = named[default] if key is None else blocks[key]
        reason = _describe(model, leaf) if key is None else f"chosen by `blocks[{key!r}]`"
        try:
            _check_fit(model, leaf, block)
        except NoBlockError as error:
            if strict or (key is not None and key == by_path[leaf]):
                raise ValueError(
                    f"`{model.paths[leaf]}` cannot have a {type(block).__name__} block: {error}. "
                    f"Change the model, or pass `blocks={{{model.paths[leaf]!r}: 'generic'}}`."
                ) from None
            block, reason = Generic(), str(error)
        site = role.sites[0] if role.sites else None
        view = site.weight if isinstance(site, Product) else View.of(model.leaves[leaf].shape)
        leaves, views = zip((leaf, view), *([biases[leaf]] if leaf in biases else []), strict=True)
        paths = tuple(model.paths[each] for each in leaves)
        layers.append(Layer(paths, role.kind, block, reason, leaves, views))
    return tuple(layers)


def tabulate_layers(layers: Sequence[Layer]) -> str:
    """One line for each leaf."""
    lines = [("leaf", "block", "shape", "why")]
    for layer in layers:
        name, reason = type(layer.block).__name__, layer.reason
        if isinstance(layer.block, Kronecker):
            sides = {"G": layer.shape[1], "A": 0 if layer.kind == "embedding" else layer.shape[2]}
            limit = layer.block.max_factor_size
            reason += "".join(
                f"; {side} is diagonal, being over {limit}"
                for side, size in sides.items()
                if size > limit
            )
        lines.append((layer.paths[0] or "(the array)", name, str(layer.shape), reason))
        lines += [(path, name, "", f"the bias of {layer.paths[0]}") for path in layer.paths[1:]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _match_paths(paths: list[str], keys: list[str]) -> list[str | None]:
    """For each path, the most specific key that matches it."""
    patterns = sorted(
        (key for key in keys if key not in (*KINDS, "*")), key=lambda key: len(key.replace("*", ""))
    )
    matches: list[str | None] = [None] * len(paths)
    for pattern in patterns:
        regex = ".*".join(map(re.escape, pattern.removeprefix(".").split("*")))
        # A path also stands for everything beneath it.
        found = [i for i, path in enumerate(paths) if re.fullmatch(rf"{regex}([.\[].*)?", path)]
        if not found:
            raise ValueError(
                f"`blocks` names {pattern!r}, which is neither a leaf nor a kind of layer. "
                + suggest(pattern, [*paths, *KINDS])
            )
        for leaf in found:
            matches[leaf] = pattern
    return matches


def _check_fit(model: TracedModel, leaf: int, block: AbstractBlock) -> None:
    role = model.roles[leaf]
    if block.reads != "gradient" and role.kind == "other":
        raise NoBlockError(role.reason)
    if block.reads == "rows" and role.kind not in WEIGHT_KINDS:
        raise NoBlockError(f"it is a {role.kind}, not a weight matrix")
    if block.reads == "squares":
        model.batch_axes(leaf)


def _describe(model: TracedModel, leaf: int) -> str:
    role = model.roles[leaf]
    return role.kind + (f", used {len(role.sites)} times" if len(role.sites) > 1 else "")
