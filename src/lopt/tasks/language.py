"""Language models, which predict each token of a passage from those before it.

Each is a classifier with one label for every position, so the loss, the accuracy and the likelihood
come from `AbstractClassifier`. What is added here is that a batch is made of passages, and the
checks that the data is text and is long enough for them. A token is a character of `from_text`, or
an id of `from_tokens`.
"""

from dataclasses import KW_ONLY
from typing import ClassVar, final

import equinox as eqx
from jaxtyping import PRNGKeyArray

from lopt._internal.checks import check_count, check_depth
from lopt.datasets.dataset import Dataset
from lopt.datasets.named import load
from lopt.tasks.networks import GRU, ActivationName, TiedTransformer, Transformer, check_activation
from lopt.tasks.supervised import AbstractClassifier, Batch, check_data, is_text


class AbstractLanguageModel(AbstractClassifier):
    """A task whose loss is the mean cross-entropy per token, in nats."""

    width: eqx.AbstractVar[int]
    depth: eqx.AbstractVar[int]
    length: eqx.AbstractVar[int]
    reads_text: ClassVar[bool] = True

    def __check_init__(self) -> None:
        check_depth(self.depth)
        for name in ("width", "length"):
            check_count(name, getattr(self, name))
        check_data(self.data)
        if not is_text(self.data):
            raise ValueError(
                f"{type(self).__name__} needs text. Make `data` with `lopt.datasets.from_text` or "
                "`from_tokens`."
            )
        shortest = min(size for size in self.data.sizes if size)
        if self.length > shortest:
            raise ValueError(
                f"`length` is {self.length}, but a split of `data` has only {shortest} tokens. "
                "Use a longer text or a shorter `length`."
            )

    def batch(self, key: PRNGKeyArray, split: str) -> Batch:
        return self.data.sample(key, self.batch_size, split, length=self.length)


@final
class GPT(AbstractLanguageModel):
    """GPT-2's architecture at any size: a causal transformer whose head is its embedding.

    Weights start as N(0, 0.02²), and smaller by √(2 `depth`) where they write to the residual
    stream, so the first loss is close to that of a uniform guess.

    ```python
    data = lopt.datasets.from_tokens("train.bin", dtype="uint16", vocabulary_size=50257)
    task = lopt.tasks.GPT(data, width=128, depth=4, heads=4, length=256)
    ```

    **Arguments:**

    - `data`: Tokens of any vocabulary, from `from_tokens` or `from_text`.
    - `width`, `depth`, `heads`, `length`, `batch_size`: As for `CharTransformer`.
    """

    data: Dataset
    _: KW_ONLY
    width: int = eqx.field(static=True, default=64)
    depth: int = eqx.field(static=True, default=2)
    heads: int = eqx.field(static=True, default=2)
    length: int = eqx.field(static=True, default=64)
    batch_size: int = eqx.field(static=True, default=16)

    def __check_init__(self) -> None:
        _check_heads(self.width, self.heads)

    def init(self, key: PRNGKeyArray) -> TiedTransformer:
        sizes = {"width": self.width, "depth": self.depth, "heads": self.heads}
        return TiedTransformer(self.data.num_classes, self.length, **sizes, key=key)


@final
class CharTransformer(AbstractLanguageModel):
    """A causal transformer with LayerNorm before each branch and learned positions.

    ```python
    task = lopt.tasks.CharTransformer(width=64, depth=2, heads=4)
    ```

    **Arguments:**

    - `data`: Text, from `from_text` or `from_tokens`. By default, `load("python-docs")`.
    - `width`: The size of the residual stream. The dense layers are four times as wide.
    - `depth`: The number of blocks.
    - `heads`: Attention heads per block. It must divide `width`.
    - `length`: Tokens per passage.
    - `batch_size`: Passages per step.
    - `activation`: The name of a function in `jax.nn`.
    """

    data: Dataset
    width: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    heads: int = eqx.field(static=True)
    length: int = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    activation: ActivationName = eqx.field(static=True)

    def __init__(
        self,
        data: Dataset | None = None,
        *,
        width: int = 32,
        depth: int = 1,
        heads: int = 2,
        length: int = 32,
        batch_size: int = 16,
        activation: ActivationName = "gelu",
    ):
        _check_heads(width, heads)
        check_activation("activation", activation)
        self.data = load("python-docs") if data is None else data
        self.width = width
        self.depth = depth
        self.heads = heads
        self.length = length
        self.batch_size = batch_size
        self.activation = activation

    def init(self, key: PRNGKeyArray) -> Transformer:
        return Transformer(
            self.data.num_classes,
            self.length,
            width=self.width,
            depth=self.depth,
            heads=self.heads,
            activation=self.activation,
            key=key,
        )


@final
class CharGRU(AbstractLanguageModel):
    """A language model of stacked gated recurrent units (GRUs).

    **Arguments:**

    - `data`: Text, from `from_text` or `from_tokens`. By default, `load("python-docs")`.
    - `width`: The size of the embedding and of each hidden state.
    - `depth`: The number of stacked GRUs.
    - `length`: Tokens per passage.
    - `batch_size`: Passages per step.
    """

    data: Dataset
    width: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    length: int = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)

    def __init__(
        self,
        data: Dataset | None = None,
        *,
        width: int = 32,
        depth: int = 1,
        length: int = 32,
        batch_size: int = 16,
    ):
        self.data = load("python-docs") if data is None else data
        self.width = width
        self.depth = depth
        self.length = length
        self.batch_size = batch_size

    def init(self, key: PRNGKeyArray) -> GRU:
        return GRU(self.data.num_classes, width=self.width, depth=self.depth, key=key)


def _check_heads(width: int, heads: int) -> None:
    check_count("width", width)
    check_count("heads", heads)
    if width % heads:
        raise ValueError(f"`heads` must divide `width`, got {heads} and {width}.")
