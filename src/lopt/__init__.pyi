from . import datasets as datasets
from . import features as features
from . import tasks as tasks
from .optimizers.base import AbstractOptimizer as AbstractOptimizer
from .optimizers.optax_bridge import FromOptax as FromOptax
from .optimizers.optax_bridge import to_optax as to_optax
from .tasks.base import AbstractTask as AbstractTask
from .tasks.base import AbstractTaskFamily as AbstractTaskFamily
