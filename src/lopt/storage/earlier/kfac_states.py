"""Opens a K-FAC state from the first release, whose model now gets better blocks than it had.

That release gave the generic block to tied embeddings, and to weights that are sliced or joined.
Their statistics cannot become Kronecker factors, so those layers start afresh. All else is kept.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from lopt.kfac.state import KFACState
from lopt.storage.leaves import StoredLeaf, leaf_difference, list_leaves, read_unlabelled

_LAYER = r"\.(?:average\.statistics|inverses)\[(\d+)\]"


def without_curvature(settings: Mapping[str, str]) -> dict[str, str]:
    """The settings without those of K-FAC's blocks, whose form the leaves describe as well."""
    return {path: text for path, text in settings.items() if not re.search(_LAYER, path)}


def renew_layers(saved: dict[StoredLeaf, np.ndarray], like: PyTree) -> list[np.ndarray] | None:
    """The saved arrays in the order of `like`, with new curvature for layers whose block changed.

    It returns `None` unless `like` has a K-FAC state, and all the leaves outside the layers fit it.

    A file does not say which of the model's weights a layer belongs to. But layers keep their
    order, so those of one shape are the same in both if there are equally many of them.
    """
    arrays = {leaf.path: array for leaf, array in saved.items()}
    wanted = list_leaves(like)
    prefixes = _state_paths(like)
    other_saved = [leaf for leaf in saved if not re.search(_LAYER, leaf.path)]
    other_wanted = [leaf for leaf in wanted if not re.search(_LAYER, leaf.path)]
    if not prefixes or leaf_difference(other_saved, other_wanted):
        return None
    for prefix in prefixes:
        old, new = _layers(prefix, list(saved)), _layers(prefix, wanted)
        for shapes, layers in new.items():
            is_unchanged = len(old[shapes]) == len(layers)
            for i, layer in enumerate(layers):
                if is_unchanged:
                    values = [saved[leaf] for leaf in old[shapes][i]]
                else:
                    values = [_reset_value(leaf) for leaf in layer]
                arrays.update(zip([leaf.path for leaf in layer], values, strict=True))
    return [arrays[leaf.path] for leaf in wanted]


def renew_unlabelled(data: bytes, like: PyTree) -> list[np.ndarray] | None:
    """The leaves of a file with no manifest, if all but one K-FAC state's curvature fits `like`.

    Nothing tells where one layer ends and the next begins, so all the curvature starts afresh.
    """
    prefixes, wanted = _state_paths(like), list_leaves(like)
    if len(prefixes) != 1:
        return None
    starts = f"{prefixes[0]}.average", f"{prefixes[0]}.inverses"
    inside = [i for i, leaf in enumerate(wanted) if leaf.path.startswith(starts)]
    before, after = wanted[: inside[0]], wanted[inside[-1] + 1 :]
    arrays = read_unlabelled(data)
    if arrays is None:
        return None

    def fit(arrays: list[np.ndarray], leaves: Sequence[StoredLeaf]) -> bool:
        return [x.shape for x in arrays] == [leaf.shape for leaf in leaves]

    first, rest = arrays[: len(before)], arrays[len(before) :]
    last = rest[-len(after) :]
    if fit(arrays, wanted) or not fit(first + last, before + after):
        return None
    curvature = [np.zeros(wanted[i].shape, wanted[i].dtype) for i in inside]
    return first + curvature + last


def _state_paths(like: PyTree) -> list[str]:
    nodes = jax.tree.leaves_with_path(like, is_leaf=lambda node: isinstance(node, KFACState))
    return [jax.tree_util.keystr(path) for path, node in nodes if isinstance(node, KFACState)]


def _layers(prefix: str, leaves: Sequence[StoredLeaf]) -> dict[Any, list[list[StoredLeaf]]]:
    """Each layer's statistics and inverse, in order, grouped by their shapes and dtypes."""
    by_number, by_shapes = defaultdict(list), defaultdict(list)
    for leaf in leaves:
        if match := re.match(re.escape(prefix) + _LAYER, leaf.path):
            by_number[match[1]].append(leaf)
    for layer in by_number.values():
        by_shapes[tuple((leaf.shape, leaf.dtype) for leaf in layer)].append(layer)
    return by_shapes


def _reset_value(leaf: StoredLeaf) -> np.ndarray:
    """NaN for statistics, which the next batch then replaces, and zeros for an inverse."""
    return np.full(leaf.shape, np.nan if ".average.statistics[" in leaf.path else 0, leaf.dtype)
