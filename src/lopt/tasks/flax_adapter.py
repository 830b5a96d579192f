"""A Flax model and a loss as a task, for both of Flax's APIs.

An NNX module holds its own variables and changes them as it is called, and
`lopt._internal.models` keeps track of those changes. A Linen module holds none: its `params` are
the task's model, and its other collections are the task's state. Either way the user's loss is
given something that it can simply call.

Flax is imported only once a `FlaxTask` is made.
"""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Shaped

from lopt._internal.checks import check_count
from lopt._internal.models import for_inference
from lopt._internal.pickling import AbstractPicklable
from lopt.datasets.dataset import Dataset
from lopt.likelihoods import AbstractLikelihood
from lopt.tasks.task import AbstractTask

# The names by which Flax models are told their mode, and the value of each during training.
_MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


@final
class FlaxTask(AbstractTask, AbstractPicklable):
    """Trains a Flax NNX or Linen model as Flax's own loop would.

    Only the parameters go to the optimizer. BatchNorm's statistics are kept from step to step,
    dropout draws anew at each, and the model is scored in inference mode.

    ```python
    def loss(model, batch, train):
        images, labels = batch
        return lopt.Categorical(model(images, train=train), labels)

    task = lopt.tasks.FlaxTask(MyLinenModel(), loss, lopt.datasets.load("digits"))
    ```

    **Arguments:**

    - `model`: A Linen module; or an NNX class or function that makes a model from `rngs=`; or an
        NNX module, from whose weights every episode then starts.
    - `loss`: `loss(model, batch)` calls the model, a Linen one with its variables bound. It returns
        a scalar; or a likelihood or a tuple of them, which lets K-FAC train the task; or a pair of
        either and a dictionary of metrics. If it has a parameter `train`, that is false while the
        model is scored. If it has a parameter `key`, that is a random key.
    - `data`: A `Dataset`, or a pure function `data(key, split)` that draws a batch.
    - `batch_size`, `length`: As for the `Dataset`'s `sample`.
    - `streams`: For Linen, the random streams that are needed in inference too, such as a
        variational autoencoder's. Training is given every stream that it asks for.
    """

    model: "_NNXModel | _LinenModel"
    objective: Callable[..., Any]
    data: Dataset | Callable[..., Any]
    batch_size: int = eqx.field(static=True)
    length: int | None = eqx.field(static=True)
    gives_likelihood: bool = eqx.field(static=True)

    def __init__(
        self,
        model: Callable[..., Any] | Any,
        loss: Callable[..., Any],
        data: Dataset | Callable[..., Any],
        batch_size: int = 128,
        *,
        length: int | None = None,
        streams: Sequence[str] = (),
    ):
        check_count("batch_size", batch_size)
        if not callable(loss):
            raise ValueError(f"`loss` must be a function of a model and a batch, got {loss!r}.")
        if not (isinstance(data, Dataset) or callable(data)):
            raise ValueError(
                "`data` must be a Dataset, or a function of a key and a split, got a "
                f"{type(data).__name__}. `lopt.datasets` makes a Dataset of arrays or files."
            )
        streams = (streams,) if isinstance(streams, str) else tuple(streams)
        self.model = _wrap_model(model, streams)
        self.objective = loss
        self.data = data
        self.batch_size = batch_size
        self.length = length
        self.gives_likelihood = eqx.filter_eval_shape(self._check_loss)

    def init(self, key: PRNGKeyArray) -> PyTree:
        return self.model.init(lambda model: self._call_loss_for_init(model, key), key)

    def init_state(self, model: PyTree) -> PyTree:
        return self.model.init_state(lambda model: self._call_loss_for_init(model, jr.key(0)))

    def batch(self, key: PRNGKeyArray, split: str) -> PyTree:
        if isinstance(self.data, Dataset):
            return self.data.sample(key, self.batch_size, split, length=self.length)
        return self.data(key, split)

    def loss(self, model: PyTree, batch: PyTree, key: PRNGKeyArray) -> Float[Array, ""]:
        result, _, _ = self._apply(model, self.init_state(model), batch, key, train=True)
        return _as_scalar(result)

    def forward(
        self,
        model: PyTree,
        state: PyTree,
        batch: PyTree,
        key: PRNGKeyArray,
        *,
        step: Int[Array, ""],
        inference: bool,
    ) -> tuple[Float[Array, ""], PyTree, dict[str, Shaped[Array, ""]]]:
        result, state, metrics = self._apply(model, state, batch, key, train=not inference)
        return _as_scalar(result), state, metrics

    def predict(self, model: PyTree, batch: PyTree, key: PRNGKeyArray, state: PyTree = None) -> Any:
        if not self.gives_likelihood:
            raise ValueError(
                "`loss` must return a likelihood, such as `lopt.Categorical`, for this."
            )
        state = self.init_state(model) if state is None else state
        likelihood, _, _ = self._apply(model, state, batch, key, train=True)
        return likelihood

    def has_predict(self) -> bool:
        return self.gives_likelihood

    def _apply(
        self, model: PyTree, state: PyTree, batch: PyTree, key: PRNGKeyArray, train: bool
    ) -> tuple[Any, PyTree, dict[str, Any]]:
        """The loss or the likelihoods, the next state, and the metrics."""
        result, state = self.model.apply(
            lambda model: self._call_loss(model, batch, key, train), model, state, key, train
        )
        if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
            return result[0], state, dict(result[1])
        return result, state, {}

    def _call_loss(self, model: Any, batch: PyTree, key: PRNGKeyArray, train: bool) -> Any:
        """Calls the user's loss, passing `train` and `key` only if it has such parameters."""
        offered = {"train": train, "key": jr.fold_in(key, 1)}
        wanted = {name: x for name, x in offered.items() if name in _parameters(self.objective)}
        return self.objective(model, batch, **wanted)

    def _call_loss_for_init(self, model: Any, key: PRNGKeyArray) -> Any:
        """Calls the loss on a training batch, which is how Linen makes a model's variables."""
        return self._call_loss(model, self.batch(jr.fold_in(key, 2), "train"), key, train=True)

    def _check_loss(self) -> bool:
        """Runs the loss in training and in inference, so that a mistake in it shows at once.

        Returns whether the loss gives likelihoods. Call it under `eqx.filter_eval_shape`, so that
        nothing is computed.
        """
        key = jr.key(0)
        model, batch = self.init(key), self.batch(key, "train")
        flags = self.model.mode_arguments(model)
        if flags and "train" not in _parameters(self.objective):
            flag = flags[0]
            value = "train" if _MODE_FLAGS[flag] else "not train"
            raise ValueError(
                f"The model is told its mode by `{flag}`, so `loss` must pass that on. Write "
                f"it as `loss(model, batch, train)`, and call the model with `{flag}={value}`."
            )
        result, state, _ = self._apply(model, self.init_state(model), batch, key, train=True)
        _as_scalar(result)  # This raises if the loss returned something else.
        self._apply(model, state, batch, key, train=False)
        return bool(_likelihoods_in(result))


class _NNXModel(AbstractPicklable):
    """The source of a task's NNX models.

    Either `make` draws a new model from `rngs=`, or `structure` and `variables` are what
    `nnx.split` gave for the one model that every episode starts from.
    """

    make: Callable[..., Any] | None = None
    structure: Any = eqx.field(static=True, default=None)
    variables: PyTree = None

    def init(self, call_loss: Callable[[Any], Any], key: PRNGKeyArray) -> Any:
        nnx = _import_flax("nnx")
        if self.make is not None:
            model = self.make(rngs=nnx.Rngs(key))
            if not isinstance(model, nnx.Module):
                raise ValueError(f"`model` must make an NNX module, got a {type(model).__name__}.")
            return model
        model = nnx.merge(self.structure, jax.tree.map(jnp.asarray, self.variables))
        # Every episode starts from the same weights, but gets keys of its own for dropout.
        for index, (_, node) in enumerate(nnx.iter_graph(model)):
            if isinstance(node, nnx.RngKey):
                node[...] = jr.split(jr.fold_in(key, index), node.shape)
        return model

    def init_state(self, call_loss: Callable[[Any], Any]) -> None:
        return None

    def apply(
        self, call_loss: Callable[[Any], Any], model: Any, state: None, key: Array, train: bool
    ) -> tuple[Any, None]:
        return call_loss(model if train else for_inference(model)), None

    def mode_arguments(self, model: Any) -> list[str]:
        """The mode flags that the loss must pass when it calls the model.

        A flag whose default is `None` is not among them, since it follows the model's `eval()`.
        """
        parameters = _parameters(model)
        return [x for x in _MODE_FLAGS if x in parameters and parameters[x].default is not None]


class _LinenModel(AbstractPicklable):
    """A Linen module, and the random streams that it has in inference."""

    module: Any = eqx.field(static=True)
    streams: tuple[str, ...] = eqx.field(static=True)

    def init(self, call_loss: Callable[[Any], Any], key: PRNGKeyArray) -> PyTree:
        return self._init_variables(call_loss, key).get("params", {})

    def init_state(self, call_loss: Callable[[Any], Any]) -> dict[str, PyTree]:
        """The model's collections, other than `params` and those that `sow` appends to.

        A sown collection grows at each call, so a compiled loop could not carry it.
        """

        def is_sown(node: Any) -> bool:
            return type(node) is tuple

        return {
            name: collection
            for name, collection in self._init_variables(call_loss, jr.key(0)).items()
            if name != "params" and not any(map(is_sown, jax.tree.leaves(collection, is_sown)))
        }

    def apply(
        self,
        call_loss: Callable[[Any], Any],
        params: PyTree,
        state: PyTree,
        key: Array,
        train: bool,
    ) -> tuple[Any, PyTree]:
        """Calls the loss with the variables bound, and returns its result and the next state.

        In inference the state is immutable and there is no dropout stream, so Flax raises an error
        if the model is still in training mode.
        """
        linen, errors = _import_flax("linen"), _import_flax("errors")
        mutable = linen.DenyList(["params"] if train else ["params", *state])
        try:
            run = linen.apply(call_loss, self._in_mode(train), mutable=mutable)
            variables = {"params": params, **state}
            result, changed = run(variables, rngs=self._random_streams(key, train))
        except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
            if train:
                raise
            raise ValueError(
                f"The model stays in training mode when it is scored ({type(error).__name__}). "
                "Write `loss(model, batch, train)`, and pass `train` on to the model. If it needs "
                "random numbers in inference too, name their streams in `streams`."
            ) from error
        return result, {name: changed.get(name, state[name]) for name in state}

    def mode_arguments(self, params: PyTree) -> list[str]:
        """The mode flags that the loss must pass: those of the call that are not fields too."""
        return [
            x for x in _MODE_FLAGS if x in _parameters(self.module) and x not in self._mode_fields()
        ]

    def _init_variables(self, call_loss: Callable[[Any], Any], key: PRNGKeyArray) -> dict[str, Any]:
        streams = self._random_streams(jr.fold_in(key, 3), True) | {"params": key}
        initialise = _import_flax("linen").init(call_loss, self._in_mode(True))
        return dict(initialise(streams))

    def _random_streams(self, key: PRNGKeyArray, train: bool) -> dict[str, PRNGKeyArray]:
        """A key for each random stream that the model may draw from.

        Flax falls back on `params` for any stream that it is not given. So training gets a key for
        `params`, and inference does not, which makes a draw from any unlisted stream an error.
        """
        keys = {name: jr.fold_in(key, 5 + index) for index, name in enumerate(self.streams)}
        return keys | ({"dropout": key, "params": jr.fold_in(key, 4)} if train else {})

    def _in_mode(self, train: bool) -> Any:
        """A copy of the module, whose mode fields are set for training or for inference."""
        flags = {name: _MODE_FLAGS[name] == train for name in self._mode_fields()}
        return self.module.clone(**flags)

    def _mode_fields(self) -> list[str]:
        """The module's fields that are mode flags, except any that `None` leaves to the call."""
        names = [field.name for field in dataclasses.fields(self.module)]
        return [x for x in names if x in _MODE_FLAGS and isinstance(getattr(self.module, x), bool)]


def _wrap_model(model: Any, streams: tuple[str, ...]) -> _NNXModel | _LinenModel:
    linen, nnx = _import_flax("linen"), _import_flax("nnx")
    if isinstance(model, type) and issubclass(model, linen.Module):
        model = model()
    if isinstance(model, linen.Module):
        return _LinenModel(model, streams)
    if isinstance(model, nnx.Module):
        structure, variables = nnx.split(model)
        # Copied, so that the user may go on training the model itself.
        return _NNXModel(None, structure, jax.tree.map(jnp.asarray, variables))
    if not callable(model) or isinstance(model, eqx.Module):
        raise ValueError(
            "`model` must be a Linen module, an NNX module, or a function that makes one from "
            f"`rngs=`, got a {type(model).__name__}. For any other, subclass `lopt.AbstractTask`."
        )
    return _NNXModel(model)


def _import_flax(module: str) -> Any:
    return importlib.import_module(f"flax.{module}")


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters if callable(function) else {}


def _likelihoods_in(result: Any) -> list[Any]:
    """The likelihoods that a loss returned, or none if it returned anything else."""
    items = list(result) if isinstance(result, tuple | list) else [result]
    return items if all(isinstance(item, AbstractLikelihood) for item in items) else []


def _as_scalar(result: Any) -> Float[Array, ""]:
    """The scalar loss, from what the user's loss returned. Several likelihoods are summed."""
    likelihoods = _likelihoods_in(result)
    if likelihoods:
        return jnp.stack([likelihood.loss() for likelihood in likelihoods]).sum()
    if not eqx.is_array(result) or result.shape != ():
        raise ValueError(
            "`loss` must return a scalar or a likelihood, alone or with a dictionary of metrics, "
            f"got {eqx.tree_pformat(result)}."
        )
    return result
