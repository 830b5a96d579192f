"""Learns Adam's settings for a small GPT, and then trains the model with them.

The tokens are in a file that is laid out as nanoGPT writes one. It may be larger than memory.
"""

import this  # Some text to stand for yours.

import jax.random as jr
import numpy as np

import lopt

np.frombuffer(20 * this.s.encode(), np.uint8).astype(np.uint16).tofile("train.bin")

tokens = lopt.datasets.from_tokens("train.bin", dtype="uint16", vocabulary_size=128)
gpt = lopt.tasks.GPT(tokens, width=16, depth=1, length=16, batch_size=8)
unroll = lopt.InnerTraining(gpt, lopt.ConstantSchedule(30))
trainer = lopt.Trainer(lopt.NRES(unroll, num_tasks=4, window=10, sigma=0.1))
result = lopt.run(trainer, lopt.LearnableAdam(1e-3), steps=60)

curves = lopt.evaluate(result.meta, gpt, num_steps=30, num_seeds=1, key=jr.key(0))
assert curves.loss[0, -1] < 3.2  # A uniform guess has a loss of 4.85.
