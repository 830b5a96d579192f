"""Opens the states of training that were saved in earlier versions of the format.

In version 2, the default outer optimizer's state lacks its `control`, which starts from zeros.

Nearly all states of version 1 fit as they are. The exceptions are runs whose inner state was then
carried wrongly: a leaf that first changes after the first step was left out, and the statistics of
a Flax NNX model were given to the optimizer as if they were parameters. `kfac_states.py` deals with
K-FAC's layers that have gained a better block.
"""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from lopt.estimators.estimator import ProblemsState
from lopt.kfac.algorithm import KFAC
from lopt.storage.earlier import kfac_states
from lopt.storage.leaves import (
    StoredLeaf,
    encode_leaves,
    leaf_difference,
    list_leaves,
    read_array,
    read_unlabelled,
)
from lopt.storage.manifest import Manifest
from lopt.training.fitter import FitterState
from lopt.training.step_control import StepControl


class _StateRepair(NamedTuple):
    """The paths of the leaves to drop, the arrays to add by path, and what to tell the user."""

    dropped: set[str]
    added: dict[str, Any]
    consequence: str


def migrate(
    path: Path,
    data: bytes,
    manifest: Manifest | None,
    like: PyTree,
    start: Callable[[], PyTree],
    warn: Callable[[str], None],
) -> bytes | None:
    """The file's leaves as `like` lays them out; `None` if no migration is needed, or would help.

    `like` may hold shapes in place of arrays. `start()` gives it as it is before the first step.
    """
    wanted = list_leaves(like)
    if completed := _add_step_control(data, manifest, like):
        return completed
    other_blocks = f"{path} was saved when K-FAC gave this model other blocks."
    if manifest is None:
        leaves = kfac_states.renew_unlabelled(data, like)
        if leaves is None:
            return None
        warn(f"{other_blocks} It gathers the curvature anew, and keeps the rest of its state.")
        return encode_leaves(leaves)
    if manifest.version > 1 or not leaf_difference(manifest.leaves, wanted):
        return None
    file = io.BytesIO(data)
    saved = {leaf: read_array(path, file, leaf) for leaf in manifest.leaves}
    leaves = kfac_states.renew_layers(saved, like)
    if leaves is not None:
        warn(f"{other_blocks} Those layers gather their curvature anew; all else is kept.")
        return encode_leaves(leaves)
    if isinstance(like, FitterState) and isinstance(like.meta, KFAC):
        repair = _renew_curvature(saved, start())
    elif isinstance(like, FitterState):
        repair = _complete_fit(manifest.leaves, start())
    else:
        repair = _restart_episodes(manifest.leaves, like)
    kept = [leaf for leaf in manifest.leaves if leaf.path not in repair.dropped]
    if leaf_difference(kept, [leaf for leaf in wanted if leaf.path not in repair.added]):
        return None
    arrays = {leaf.path: array for leaf, array in saved.items()} | repair.added
    warn(
        f"{path} is from a release of lopt that kept this run's inner state in another form, or "
        f"else the run's code has changed. {repair.consequence}"
    )
    return encode_leaves([arrays[leaf.path] for leaf in wanted])


def _add_step_control(data: bytes, manifest: Manifest | None, like: PyTree) -> bytes | None:
    """The file's leaves with a new `StepControl` for each in `like`, if it lacks only those."""
    nodes = jax.tree.leaves_with_path(like, is_leaf=lambda node: isinstance(node, StepControl))
    prefixes = tuple(jax.tree_util.keystr(at) for at, x in nodes if isinstance(x, StepControl))
    if not prefixes or (manifest is not None and manifest.version > 2):
        return None
    wanted = list_leaves(like)
    kept = [leaf for leaf in wanted if not leaf.path.startswith(prefixes)]
    if manifest is not None and leaf_difference(manifest.leaves, kept):
        return None
    arrays = read_unlabelled(data) or []
    if [array.shape for array in arrays] != [leaf.shape for leaf in kept]:
        return None
    saved = dict(zip(kept, arrays, strict=True))
    return encode_leaves(
        [saved[leaf] if leaf in saved else np.zeros(leaf.shape, leaf.dtype) for leaf in wanted]
    )


def _restart_episodes(saved: Sequence[StoredLeaf], like: PyTree) -> _StateRepair:
    """Replaces with zeros the problems of each estimator whose saved leaves do not fit.

    A problem that is all zeros has no episode under way, and so starts one at its next step.
    """
    dropped, added = set(), {}
    nodes = jax.tree.leaves_with_path(like, is_leaf=lambda node: isinstance(node, ProblemsState))
    for where in (path for path, node in nodes if isinstance(node, ProblemsState)):
        prefix = f"{jax.tree_util.keystr(where)}.problems"
        old, new = _leaves_under(prefix, saved), _leaves_under(prefix, list_leaves(like))
        same_count = {leaf.shape[0] for leaf in old} == {leaf.shape[0] for leaf in new}
        if same_count and leaf_difference(old, new):
            dropped |= {leaf.path for leaf in old}
            added |= {leaf.path: np.zeros(leaf.shape, jax.numpy.dtype(leaf.dtype)) for leaf in new}
    return _StateRepair(
        dropped, added, "All that was learned is kept; the episodes under way restart."
    )


def _complete_fit(saved: Sequence[StoredLeaf], first: FitterState) -> _StateRepair:
    """Gives a `FitterState` the leaves that its file lacks, at their values in `first`.

    Those leaves come last, and the release that saved the file never changed them. If the others do
    not fit either, only the model is kept.
    """
    old, new = _leaves_under(".descent", saved), _leaves_under(".descent", list_leaves(first))
    count = len(old)
    consequence = "It carries on with all of its state."
    if leaf_difference(old, new[:count]):
        count = first.num_model_arrays
        consequence = "The model is kept; the optimizer starts again."
    added = dict(zip([leaf.path for leaf in new[count:]], first.descent[count:], strict=True))
    return _StateRepair({leaf.path for leaf in old[count:]}, added, consequence)


def _renew_curvature(saved: dict[StoredLeaf, np.ndarray], first: FitterState) -> _StateRepair:
    """Keeps the leaves at both ends of a fit with K-FAC, and takes those between from `first`.

    The fit's leaves have no names. Those between run from a changed layer's statistics to its
    inverse, so they include the average's weight, and the next batch replaces every statistic.
    """
    old, new = _leaves_under(".descent", list(saved)), _leaves_under(".descent", list_leaves(first))

    def count_matching(old: Sequence[StoredLeaf], new: Sequence[StoredLeaf]) -> int:
        """The number of leading leaves that have the same shape and dtype in both."""
        count = 0
        for a, b in zip(old, new, strict=False):
            if (a.shape, a.dtype) != (b.shape, b.dtype):
                break
            count += 1
        return count

    head = count_matching(old, new)
    tail = count_matching(old[head:][::-1], new[head:][::-1])
    if head <= first.num_model_arrays or not tail:
        return _complete_fit(list(saved), first)
    values = [*first.descent[head:-tail], *(saved[leaf] for leaf in old[-tail:])]
    added = dict(zip([leaf.path for leaf in new[head:]], values, strict=True))
    consequence = "K-FAC gathers its curvature anew, and all else is kept."
    return _StateRepair({leaf.path for leaf in old[head:]}, added, consequence)


def _leaves_under(prefix: str, leaves: Sequence[StoredLeaf]) -> list[StoredLeaf]:
    return [leaf for leaf in leaves if leaf.path.startswith(prefix)]
