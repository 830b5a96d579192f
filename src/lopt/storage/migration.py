"""Opens the states of training that were saved in version 1 of the format.

Nearly all of them fit as they are. The exceptions are runs whose inner state was then carried
wrongly: a leaf that first changes after the first step was left out, and the statistics of a Flax
NNX model were given to the optimizer as if they were parameters.
"""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from lopt.estimators.estimator import ProblemsState
from lopt.storage.leaves import StoredLeaf, encode_leaves, leaf_difference, list_leaves, read_array
from lopt.storage.manifest import Manifest
from lopt.training.fitter import FitterState


class _StateRepair(NamedTuple):
    """The paths of the leaves to drop, the arrays to add by path, and what to tell the user."""

    dropped: set[str]
    added: dict[str, Any]
    consequence: str


def migrate(
    path: Path,
    data: bytes,
    manifest: Manifest,
    like: PyTree,
    start: Callable[[], PyTree],
    warn: Callable[[str], None],
) -> bytes | None:
    """The file's leaves as `like` lays them out; `None` if no migration is needed, or would help.

    `like` may hold shapes in place of arrays. `start()` gives it as it is before the first step.
    """
    wanted = list_leaves(like)
    if manifest.version > 1 or not leaf_difference(manifest.leaves, wanted):
        return None
    if isinstance(like, FitterState):
        repair = _complete_fit(manifest.leaves, start())
    else:
        repair = _restart_episodes(manifest.leaves, like)
    kept = [leaf for leaf in manifest.leaves if leaf.path not in repair.dropped]
    if leaf_difference(kept, [leaf for leaf in wanted if leaf.path not in repair.added]):
        return None
    file = io.BytesIO(data)
    arrays = {leaf.path: read_array(path, file, leaf) for leaf in manifest.leaves} | repair.added
    warn(
        f"{path} is from a release of lopt that did not carry this run's inner state correctly, "
        f"or else the run's code has changed. {repair.consequence}"
    )
    return encode_leaves([arrays[leaf.path] for leaf in wanted])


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
    count, consequence = len(old), "It carries on with all of its state."
    if leaf_difference(old, new[:count]):
        count = first.num_model_arrays
        consequence = "The model is kept; the optimizer starts again."
    added = dict(zip([leaf.path for leaf in new[count:]], first.descent[count:], strict=True))
    return _StateRepair({leaf.path for leaf in old[count:]}, added, consequence)


def _leaves_under(prefix: str, leaves: Sequence[StoredLeaf]) -> list[StoredLeaf]:
    return [leaf for leaf in leaves if leaf.path.startswith(prefix)]
