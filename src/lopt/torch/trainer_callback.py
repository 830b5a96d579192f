"""Joins the pretrained optimizer to Hugging Face's `Trainer`."""

from typing import Any

import transformers

from lopt.torch.pretrained import Pretrained


class TrainerCallback(transformers.TrainerCallback):
    """Tells a `Pretrained` how long the Trainer's run is, and has the Trainer log its real rate.

    A `num_steps` that the optimizer was given holds instead.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = _unwrap(kwargs["optimizer"])
        optimizer.warns_of_rates = False  # The Trainer always makes a scheduler.
        if optimizer.num_steps is None and state.max_steps > state.global_step:
            optimizer.cool_down(state.max_steps - state.global_step)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The Trainer logs what its scheduler last gave, and other loggers run before `on_log`.
        rate = _unwrap(kwargs["optimizer"]).param_groups[0]["totals"]["rate"]
        kwargs["lr_scheduler"]._last_lr = [rate]


def _unwrap(optimizer: Any) -> Pretrained:
    optimizer = getattr(optimizer, "optimizer", optimizer)
    if not isinstance(optimizer, Pretrained):
        raise ValueError(
            f"This callback is for `lopt.torch.Pretrained`, but the Trainer has a "
            f"{type(optimizer).__name__}. Pass `optimizers=(lopt.torch.Pretrained(model), None)`."
        )
    return optimizer
