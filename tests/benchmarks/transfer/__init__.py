"""The benchmarks of the pretrained optimizer. They share tasks with the recipe that makes it."""

import sys
from pathlib import Path

# A recipe's files import their neighbours by name.
sys.path.append(str(Path(__file__).parents[3] / "recipes"))
