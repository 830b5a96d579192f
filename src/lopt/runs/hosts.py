"""One run on several hosts: joining the processes, and the few exchanges outside the compiled step.

Every process runs the same loop. Process 0, the leader, alone prints and touches the run's folder.
An exchange waits for every process, so all must make the same exchanges in the same order. With one
process, nothing here touches the network.

Under Slurm, `--signal=TERM@120 --requeue` with `--resume --detect-cluster` should save a checkpoint
before the time limit, and carry on afterwards. That has not been tried.
"""

import json
import logging
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.random as jr
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from lopt._internal.checks import UserError
from lopt._internal.trees import is_key

# How long the others outlive a process that vanishes without closing its connections.
_HEARTBEAT_SECONDS = 30
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_joined_by_lopt = threading.Event()


@dataclass(frozen=True)
class ClusterSettings:
    """How this process finds the others. With `detect`, JAX fills in what is left as `None`."""

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    detect: bool = False

    def __post_init__(self) -> None:
        flags = {
            "--coordinator": self.coordinator,
            "--num-processes": self.num_processes,
            "--process-id": self.process_id,
        }
        missing = [flag for flag, value in flags.items() if value is None]
        if 0 < len(missing) < len(flags) and not self.detect:
            raise UserError(
                f"A run on several hosts also needs {' and '.join(missing)}, or --detect-cluster."
            )
        if self.coordinator is not None:
            host, _, port = self.coordinator.rpartition(":")
            if not (host and port.isdecimal() and 0 < int(port) < 2**16):
                raise UserError(f"--coordinator must be HOST:PORT, got {self.coordinator!r}.")
        if self.num_processes and (self.process_id or 0) >= self.num_processes:
            raise UserError(
                f"--process-id must be from 0 to {self.num_processes - 1}, got {self.process_id}."
            )

    @property
    def is_requested(self) -> bool:
        """Whether any flag asks for the distributed runtime."""
        return self.detect or self.coordinator is not None

    @property
    def on_one_host(self) -> bool:
        """Whether the coordinator's address shows that all the processes share this host."""
        return self.coordinator is not None and self.coordinator.rpartition(":")[0] in _LOOPBACK

    def local_device_ids(self, devices: int | None) -> list[int] | None:
        """Which of its host's GPUs this process takes for `--devices`; `None` leaves it to JAX.

        JAX counts these among the GPUs that the process can see, and does nothing to keep two
        processes off the same one. Left to itself it takes those in `JAX_LOCAL_DEVICE_IDS`; or else
        one for each process under a detected launcher; or else all. Other devices ignore the ids.
        """
        if devices is None:
            return None
        chosen = os.environ.get("JAX_LOCAL_DEVICE_IDS")
        if chosen:
            return [int(word) for word in chosen.split(",")][:devices]
        if self.detect:
            return None
        shared = self.on_one_host and not any(name in os.environ for name in _VISIBLE_GPUS)
        first = (self.process_id or 0) * devices if shared else 0
        return list(range(first, first + devices))

    def join(self, devices: int | None) -> None:
        """Waits for every process. This must come before JAX's first array.

        It changes JAX's settings and this process's streams, so only the command line calls it.
        """
        # That service would take SIGTERM for itself.
        jax.config.update("jax_enable_preemption_service", False)
        # Not even a cache of the user's own is safe: see `compilation_cache`.
        jax.config.update("jax_enable_compilation_cache", False)
        try:
            jax.distributed.initialize(
                self.coordinator,
                self.num_processes,
                self.process_id,
                local_device_ids=self.local_device_ids(devices),
                cluster_detection_method=None if self.detect else "deactivate",
                heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
                # By default the coordinator listens on every interface.
                coordinator_bind_address=self.coordinator if self.on_one_host else None,
            )
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"Could not join the other processes: {error} Give each of them --coordinator, "
                "--num-processes and --process-id."
            ) from error
        counts = {len(jax.local_devices(index)) for index in range(jax.process_count())}
        if len(counts) > 1:
            raise UserError(
                f"The processes have different numbers of devices, {sorted(counts)}. "
                f"Pass --devices {min(counts)} to each."
            )
        count = jax.local_device_count()
        if is_leader() and devices not in (None, count):
            logging.getLogger(__name__).warning(
                f"--devices is {devices}, but JAX gave each process {count}. To choose a process's "
                "GPUs, list them in JAX_LOCAL_DEVICE_IDS."
            )
        if not is_leader():
            # Silence the descriptor of standard output, which JAX's libraries also write to.
            # Standard error stays open.
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), 1)
        # Connecting times out if the processes reach their first exchange far apart.
        multihost_utils.sync_global_devices("lopt")
        _joined_by_lopt.set()


def disconnect() -> None:
    """Leaves the cluster, so that the other processes can end while the leader compares.

    It does nothing if the user's own code called `jax.distributed.initialize`.

    `jax.distributed.shutdown` would also stop the leader's server, which now and then aborts the
    process if a request is still arriving. So the server stays up until the process exits.
    """
    if _joined_by_lopt.is_set():
        from jax._src.distributed import global_state

        global_state.client.shutdown()  # pyright: ignore[reportOptionalMemberAccess]
        global_state.client = None


def is_multihost() -> bool:
    """Whether other processes take part."""
    return jax.distributed.is_initialized() and jax.process_count() > 1


def is_leader() -> bool:
    """Whether this is the process that writes and prints."""
    return not is_multihost() or jax.process_index() == 0


def max_over_hosts(*numbers: int) -> list[int]:
    """The largest value that any process has for each number. All must call it together."""
    if not is_multihost():
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(axis=0).tolist()


def broadcast_bytes(data: bytes) -> bytes:
    """The leader's `data`, in every process. All must call it together."""
    if not is_multihost():
        return data
    # The size is sent as bytes, since JAX would narrow a 64-bit integer.
    size_bytes = np.array([len(data)], np.int64).view(np.uint8)
    size_bytes = multihost_utils.broadcast_one_to_all(size_bytes)
    size = int(size_bytes.view(np.int64)[0])
    if size == 0:
        return b""
    buffer = np.frombuffer(data, np.uint8) if is_leader() else np.zeros(size, np.uint8)
    return multihost_utils.broadcast_one_to_all(buffer).tobytes()


def leader_and_local_values(value: Any) -> tuple[Any, Any]:
    """The leader's `value` and this process's, both as JSON data. All must call it together."""
    own = json.dumps(value, default=str).encode()
    return json.loads(broadcast_bytes(own)), json.loads(own)


def fetch_to_host(tree: PyTree) -> PyTree:
    """A copy of `tree` in this host's memory, whole. All processes must call it together."""

    def fetch_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        if is_key(leaf):
            return jr.wrap_key_data(fetch_leaf(jr.key_data(leaf)), impl=jr.key_impl(leaf))
        if leaf.is_fully_addressable or leaf.is_fully_replicated:
            # A view would keep the next step from reusing the buffer.
            return np.array(leaf)
        return multihost_utils.process_allgather(leaf, tiled=True)

    return jax.tree.map(fetch_leaf, tree)
