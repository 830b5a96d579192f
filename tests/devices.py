import jax
import pytest


def first_devices(count):
    """That many devices. The CPU is split into four, but there may be only one accelerator."""
    if jax.device_count() < count:
        pytest.skip(f"It needs {count} devices.")
    return jax.devices()[:count]
