"""The outer step, and the plain training of one model. Neither reads or writes a file."""

from lopt._internal import keep_path

seeds = keep_path("lopt.training.seeds", "lopt.evaluation.seeds")
tuning = keep_path("lopt.training.tuning", "lopt.evaluation.tuning")
