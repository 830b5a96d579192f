"""Estimates a `Curvature` from a stream of batches, and multiplies by the exact curvature of one.

Only running means are kept, so memory does not grow with the number of batches. Each batch counts
by its examples, and in an input factor by its rows, so the result is that of one large batch. The
means are in float64, for the reason that `spectra.py` gives.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from lopt._internal.checks import check_choice
from lopt._internal.trees import all_finite
from lopt.kfac.curvature import estimation, inference
from lopt.kfac.curvature.blocks import PRECISION, Diagonal, Generic, Kronecker, Symmetric, Tokens
from lopt.kfac.curvature.estimation import Measurement
from lopt.kfac.curvature.heads import Head, find_heads
from lopt.kfac.curvature.layers import BlockChoices, Layer, check_choices, parts_of, plan_layers
from lopt.kfac.curvature.operator import Arrangement, Curvature, Spectrum
from lopt.kfac.curvature.parameters import ParameterLayout, TrainedParameters
from lopt.kfac.curvature.signals import PerUse, squared_gradients, tapped_uses
from lopt.kfac.curvature.spectra import decompose
from lopt.kfac.curvature.traced_model import TracedModel
from lopt.kfac.finder.parts import Remainder
from lopt.kfac.finder.products import NoBlockError
from lopt.kfac.shards import BatchShards
from lopt.likelihoods import MissingTargetsError


def estimate(
    model: PyTree,
    *,
    predict: Callable[..., Any],
    batches: Iterable[PyTree],
    key: PRNGKeyArray | None = None,
    mode: str = "fisher_exact",
    correct_eigenvalues: bool = False,
    only: str | Sequence[str] | None = None,
    blocks: BlockChoices = None,
    max_factor_size: int = 4096,
    strict: bool = False,
    sharing: str = "expand",
    training: bool = False,
) -> Curvature:
    """Estimates the curvature of a model's loss, as a mean over all the examples in `batches`.

    ```python
    curvature = lopt.kfac.estimate(model, predict=predict, batches=batches, key=key)
    newton_step = curvature.solve(grads, 0.01)
    ```

    The result approximates the Gauss-Newton matrix, with no prior or weight decay. An example whose
    weights are all zero is padding, and does not count in the mean.

    The input factors are summed and decomposed in float64, so inputs in any units need no scaling.
    If float32 cannot hold the inverse at some damping, as for raw timestamps, `solve`, `sample` and
    `log_det` refuse it.

    In an exact mode, EKFAC is never further from the true block than K-FAC is. A layer whose rows
    cannot be told apart by example, such as an embedding of `arange(length)`, keeps K-FAC's
    eigenvalues. For a Laplace approximation of `only` a part of the model, take the prior's size
    and norm, and every `vdot`, over that part alone.

    **Arguments:**

    - `model`: Any pytree. The curvature is in its floating-point arrays.
    - `predict`: `predict(model, batch, key)` returns a likelihood or a tuple of them.
    - `batches`: A list, a data loader or a generator. Each new shape of batch is compiled once. A
        batch that is not finite is an error.
    - `key`: Seeds the sampling, and gives `predict` a key for each batch.
    - `mode`: As for `KFAC`. The default makes a backward pass for each of an example's outputs; for
        a language model, use `"fisher_gradients"`, which makes one.
    - `correct_eigenvalues`: Whether to use EKFAC. It goes through `batches` a second time.
    - `only`: A path such as `"layers[2]"`, or several, in which `*` matches anything. The rest of
        the model is then held fixed.
    - `blocks`, `max_factor_size`, `strict`, `sharing`: As for `KFAC`, but only with `Kronecker`,
        `Diagonal` and `Generic` blocks. A generic block is the diagonal, and takes a backward pass
        for each example.
    - `training`: Whether to accept a model that draws random numbers, as dropout does, or that
        mixes a batch's examples, as BatchNorm does while it trains.

    **Returns:**

    A `Curvature`.
    """
    check_choice("mode", mode, estimation.MODES)
    check_choices(blocks)
    if correct_eigenvalues and iter(batches) is batches:
        raise ValueError(
            "`correct_eigenvalues=True` goes through `batches` twice, but an iterator can be read "
            "only once. Pass a list, or an object whose `__iter__` starts afresh."
        )
    layout = ParameterLayout.of(model, only)
    key = jr.key(0) if key is None else key
    plan = blocks, max_factor_size, strict, sharing
    job = _Job(layout.select(model), model, predict, mode, plan, training)
    layers, measured, count = _stream(job, batches, key, None)
    dtype = TrainedParameters(job.params).dtype
    spectra = [_decompose(found, dtype) for found in measured]
    if correct_eigenvalues:
        _, corrected, second_count = _stream(job, batches, key, spectra)
        if second_count != count:
            raise ValueError(
                f"`batches` gave {count} examples, but {second_count} when it was read again for "
                "`correct_eigenvalues=True`. It must give the same examples each time."
            )
        for index, (block, found) in enumerate(zip(spectra, corrected, strict=True)):
            if found:
                values = _to_device_array(found[0].passes, dtype)
                spectra[index] = Spectrum(values, block.left, block.right)
    return Curvature(
        jnp.asarray(count, jnp.int32), layout.paths, spectra, Arrangement(layout, layers)
    )


def ggn_product(
    model: PyTree,
    v: PyTree,
    *,
    predict: Callable[..., Any],
    batch: PyTree,
    key: PRNGKeyArray | None = None,
    only: str | Sequence[str] | None = None,
) -> PyTree:
    """Multiplies by the generalised Gauss-Newton matrix of one batch's `loss()`, with no factoring.

    It costs about as much as two gradients, and works under `jit`.

    **Arguments:**

    - `model`, `predict`, `only`: As for `estimate`.
    - `v`: The vector, shaped like the model.
    - `batch`, `key`: What `predict` is called with.

    **Returns:**

    Jᵀ H J v, shaped like `v`. J is the Jacobian of the outputs, and H the loss's Hessian in them.
    """
    layout = ParameterLayout.of(model, only)
    key = jr.key(0) if key is None else key
    product = _ggn_product(layout.select(model), model, predict, batch, key, layout.flatten(v))
    return layout.unflatten(product, like=v)


@eqx.filter_jit
def _ggn_product(
    params: PyTree, whole: PyTree, predict: Callable, batch: PyTree, key: Array, v: list[Array]
) -> list[Array]:
    model = TracedModel(params, predict, batch, key, None, BatchShards(), whole)
    outputs, likelihoods, jacobian = model.linearize()
    tangents = jacobian([x.astype(leaf.dtype) for x, leaf in zip(v, model.leaves, strict=True)])
    cotangents = []
    for likelihood, z, tangent in zip(likelihoods, outputs, tangents, strict=True):
        # H = S Sᵀ, and the pullback of the linear map S is Sᵀ.
        _, root_transpose = jax.vjp(likelihood.ggn_root, z)
        [whitened] = root_transpose(tangent)
        product = likelihood.ggn_root(whitened)
        cotangents.append(jax.tree.map(lambda x, z=z: x / model.batch_size_of(z), product))
    gradients, _ = model.tap([]).pullback(cotangents)
    return gradients


class _Job(eqx.Module):
    """The arguments of `estimate` that stay the same from batch to batch.

    `params` is the part of the `whole` model that the curvature covers. `plan` holds the arguments
    of `plan_layers` that follow the model.
    """

    params: PyTree
    whole: PyTree
    predict: Callable
    mode: str
    plan: tuple[BlockChoices, int, bool, str]
    training: bool


_Measured = list[list[Measurement]]

# A generic block's cost grows as the square of the batch's size.
_LARGEST_GENERIC_BATCH = 4096


class _Faults(NamedTuple):
    """What is wrong with a batch. Compiled code sets these flags, and `_stream` raises."""

    is_not_finite: Array
    couples_examples: Array | bool


def _stream(
    job: _Job, batches: Iterable[PyTree], key: PRNGKeyArray, spectra: list[Spectrum] | None
) -> tuple[tuple[Layer, ...], _Measured, int]:
    """The layers, their mean statistics, and the number of examples.

    Given `spectra`, the statistics are the squared gradients in their bases.
    """
    layers, total, count = None, None, 0
    for index, batch in enumerate(batches):
        try:
            found, measured, size, faults = _measure(job, batch, jr.fold_in(key, index), spectra)
        except Exception as error:
            error.add_note(
                f"It came from item {index} of `batches`. For a lone batch, pass `[batch]`."
            )
            raise
        if faults.couples_examples:
            raise ValueError(
                "One example's outputs depend on the others in its batch, as they do under "
                f"BatchNorm while it trains. {inference.ADVICE}"
            )
        if faults.is_not_finite:
            raise ValueError(
                f"Batch {index} gives a loss or a curvature that is not finite. Look for NaN or "
                "infinity in it and in the model, and for labels that are not classes."
            )
        layers = layers or found
        if [(x.block, parts_of(x)) for x in found] != [(x.block, parts_of(x)) for x in layers]:
            raise ValueError(
                f"`predict` uses the model differently on batch {index} than on the first. Give "
                "the leaves concerned the generic block; `KFAC.summary` lists each batch's layers."
            )
        count += int(size)
        with jax.enable_x64(True):
            measured = _summarise_in_float64(layers, measured)
            share = jnp.asarray(int(size) / max(count, 1))
            total = measured if total is None else _merge(total, measured, share)
    if layers is None or total is None or count == 0:
        problem = "is empty" if layers is None else "holds no example with a weight above zero"
        raise ValueError(f"`batches` {problem}. Was it an iterator that had been read already?")
    return layers, total, count


@eqx.filter_jit
def _measure(
    job: _Job, batch: PyTree, key: PRNGKeyArray, spectra: list[Spectrum] | None
) -> tuple[tuple[Layer, ...], _Measured, Array, _Faults]:
    """One batch's layers and statistics, its number of real examples, and what is wrong with it."""
    model = TracedModel(job.params, job.predict, batch, key, None, BatchShards(), job.whole)
    layers = plan_layers(model, *job.plan)
    sampling_key = jr.fold_in(key, 1)
    for layer in layers:
        if not isinstance(layer.block, Kronecker | Diagonal | Generic):
            name = type(layer.block).__name__
            raise ValueError(
                f"A `Curvature` takes only Kronecker, Diagonal and Generic blocks, not {name}."
            )
    if not job.training and model.is_random():
        raise ValueError(f"`predict` draws random numbers, as dropout does. {inference.ADVICE}")
    is_independent_and_exact = not job.training and "exact" in job.mode
    indices = find_heads(model, layers) if is_independent_and_exact else []
    heads = {index: Head(model, layers[index], job.mode) for index in indices}
    if spectra is None:
        measured = _measure_blocks(model, layers, heads, job.mode, sampling_key)
    else:
        measured = _measure_eigenvalues(model, layers, heads, job.mode, sampling_key, spectra)
    weighted = [jnp.any(x.reshape(len(x), -1) != 0, 1) for x in model.weights()]
    rows = max(map(len, weighted))
    # Likelihoods of different lengths share no examples, so each stays a mean over its own rows.
    is_aligned = all(len(x) == rows for x in weighted)
    size = jnp.any(jnp.stack(weighted), 0).sum() if is_aligned else jnp.asarray(rows)
    # The passes have divided by all the rows, of which some may be padding.
    correction = rows / jnp.maximum(size, 1).astype(model.dtype)
    measured = [
        [x._replace(passes=jax.tree.map(lambda y: correction * y, x.passes)) for x in found]
        for found in measured
    ]
    loss = None
    with contextlib.suppress(MissingTargetsError):
        loss = model.loss(model.likelihoods(model.leaves))
    is_coupled = not job.training and spectra is None and inference.couples_examples(model, layers)
    return layers, measured, size, _Faults(~all_finite((measured, loss)), is_coupled)


def _measure_blocks(
    model: TracedModel, layers: Sequence[Layer], heads: dict[int, Head], mode: str, key: Array
) -> _Measured:
    """Each block's statistics, with a layer's rows of inputs in place of their factor."""
    measured = estimation.measure(model, layers, mode, key, keep_rows=True, skip_passes=heads)
    for index, head in heads.items():
        measured[index] = [measured[index][0]._replace(passes=head.output_factor())]
    generic = {
        index: layer
        for index, layer in enumerate(layers)
        if isinstance(layer.block, Generic)
        and not isinstance(parts_of(layer)[0], Remainder)
        and any(map(model.reaches_outputs, layer.leaves))
    }
    if not generic:
        return measured
    size = max(map(len, model.weights()))
    if size > _LARGEST_GENERIC_BATCH:
        raise ValueError(
            f"`{next(iter(generic.values())).paths[0]}` has a generic block, which takes a pass "
            f"through the batch for each of its {size:,} examples. Pass batches of at most "
            f"{_LARGEST_GENERIC_BATCH:,}; the smaller they are, the sooner it ends."
        )
    diagonals = estimation.exact_diagonals(model, list(generic.values()), mode, key)
    for index, diagonal in zip(generic, diagonals, strict=True):
        measured[index] = [Measurement(None, diagonal)]
    return measured


@eqx.filter_jit
def _summarise_in_float64(layers: tuple[Layer, ...], measured: _Measured) -> _Measured:
    """The statistics in float64, with each layer's rows of inputs summed into their factor."""

    def widen(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.astype(float) if eqx.is_inexact_array(x) else x, tree)

    def summarise(layer: Layer, found: Measurement) -> Measurement:
        if isinstance(found.inputs, Tokens):
            return widen(found._replace(inputs=layer.block.input_statistics(found.inputs)))
        found = widen(found)
        if found.inputs is None:
            return found
        return found._replace(inputs=layer.block.input_statistics(found.inputs))

    pairs = zip(layers, measured, strict=True)
    return [[summarise(layer, x) for x in found] for layer, found in pairs]


def _measure_eigenvalues(
    model: TracedModel,
    layers: Sequence[Layer],
    heads: dict[int, Head],
    mode: str,
    key: Array,
    spectra: list[Spectrum],
) -> _Measured:
    """EKFAC's eigenvalues. A layer has none if its rows cannot be told apart by example."""
    heads = {index: head for index, head in heads.items() if head.has_one_position}

    def can_correct(layer: Layer) -> bool:
        with contextlib.suppress(NoBlockError):
            return layer.block.reads == "rows" and bool(model.find_batch(parts_of(layer)[0]))
        return False

    def rotation(basis: Array | None) -> Callable[[Array], Array]:
        if basis is None:
            return lambda rows: rows
        return lambda rows: jnp.einsum("bsri,sij->bsrj", rows, basis, precision=PRECISION)

    def summarise(records: PerUse, cotangents: PerUse, _: list[Array]) -> _Measured:
        def squares(layer: Layer, block: Spectrum) -> Array:
            sides = rotation(block.left), rotation(block.right)
            return squared_gradients(model, layer, records, cotangents, *sides)

        return [
            [Measurement(None, squares(layer, spectra[index]))] if index in from_passes else []
            for index, layer in enumerate(layers)
        ]

    from_passes = [i for i, layer in enumerate(layers) if can_correct(layer) and i not in heads]
    uses = tapped_uses(model, [layers[index] for index in from_passes])
    _, measured = estimation.sum_over_passes(model, uses, mode, key, summarise)
    for index, head in heads.items():
        left, right = spectra[index].left, spectra[index].right
        assert left is not None
        measured[index] = [Measurement(None, head.eigenvalues(left, right))]
    return measured


@jax.jit
def _merge(total: _Measured, batch: _Measured, share: Array) -> _Measured:
    """Moves each mean towards a batch that holds this `share` of the examples so far."""

    def move(old: PyTree, new: PyTree, share: Array) -> PyTree:
        def blend(old: Array, new: Array) -> Array:
            weight = jnp.expand_dims(share, range(share.ndim, old.ndim)).astype(old.dtype)
            return old + weight * (new - old)

        return jax.tree.map(blend, old, new)

    def merge(old: Measurement, new: Measurement) -> Measurement:
        passes = move(old.passes, new.passes, share)
        if old.num_rows is None or new.num_rows is None:
            return Measurement(None, passes)
        rows = old.num_rows + new.num_rows
        inputs = move(old.inputs, new.inputs, new.num_rows / jnp.maximum(rows, 1))
        return Measurement(inputs, passes, rows)

    return [list(map(merge, old, new)) for old, new in zip(total, batch, strict=True)]


def _decompose(measured: list[Measurement], dtype: jnp.dtype) -> Spectrum:
    """The eigenvalues and eigenvectors of one layer's block, as arrays of `dtype`."""
    with jax.enable_x64(True):
        factors = [
            np.asarray(factor.dense()) if isinstance(factor, Symmetric) else factor
            for factor in estimation.combine(measured)
        ]
    inputs, passes = jax.tree.map(np.asarray, factors)
    if inputs is None:
        return Spectrum(_to_device_array(passes, dtype))

    def eigh(factor: np.ndarray, summed_in: Any) -> tuple[np.ndarray, Array | None]:
        if factor.ndim == 2:
            return factor, None
        found = [decompose(matrix, float(np.finfo(summed_in).eps)) for matrix in factor]
        values, vectors = map(np.stack, zip(*found, strict=True))
        return values, _to_device_array(vectors, dtype)

    input_values, right = eigh(inputs, np.float64)
    pass_values, left = eigh(passes, dtype)
    values = pass_values[:, :, None] * input_values[:, None, :]
    return Spectrum(_to_device_array(values, dtype), left, right)


def _to_device_array(array: Any, dtype: jnp.dtype) -> Array:
    """Rounds a float64 array to `dtype` and puts it on the device. It raises on overflow."""
    largest = np.abs(np.asarray(array)).max(initial=0)
    if largest > np.finfo(dtype).max:
        raise ValueError(
            f"The curvature has an eigenvalue of {largest:.3g}, too large for {dtype}. Standardise "
            "the model's inputs and targets."
        )
    return jax.device_put(np.asarray(array).astype(dtype))
