"""K-FAC: the optimizer, and a model's curvature as a matrix.

`algorithm.py` is the optimizer's step, and `controller.py` chooses its settings for
`lopt.pretrained("kfac")`. `finder/` finds a model's layers in its jaxpr. `curvature/` gives each
layer a block, estimates and inverts the blocks, and makes the `Curvature` of a whole data set.
"""

import lazy_loader as _lazy_loader

# The exports load on first use, so that `tasks.MuP` can import the finder without the rest.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
