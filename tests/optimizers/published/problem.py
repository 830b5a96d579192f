"""The tensors, gradients and losses that both lopt and the authors' code are given."""

import numpy as np

NUM_STEPS = 40
LOSSES = np.float32([3.0, 2.0, 2.5, 1.2, 9.0, 2.2, 0.4])
SHAPES = {
    "bias": (5,),
    "embedding": (9, 3),
    "kernel": (3, 2, 4, 5),
    "scalar_bias": (),
    "square": (4, 4),
    "tall": (7, 3),
    "twin": (4, 4),
    "wide": (3, 7),
}


def draw(seed, scale):
    random = np.random.default_rng(seed)
    return {name: np.float32(scale * random.normal(size=x)) for name, x in SHAPES.items()}


def steps():
    """The parameters, gradient and loss of each step. They do not depend on the updates."""
    for step, loss in enumerate(LOSSES):
        grads = draw(step, 0.2)
        grads["wide"][0, 0] = 5000 if step == 5 else 0.1  # It is clipped.
        yield draw(100 + step, 0.3), grads, loss
