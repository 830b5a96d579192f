from .from_jax import FromJax as FromJax
from .pretrained import Pretrained as Pretrained
from .trainer_callback import TrainerCallback as TrainerCallback
