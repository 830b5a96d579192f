"""K-FAC's step: from the curvature and the gradient to an update."""

from lopt._internal import keep_path

layout = keep_path("lopt.optimizers.kfac.layout", "lopt.curvature.layers")
