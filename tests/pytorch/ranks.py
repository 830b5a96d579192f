"""One rank of a distributed run: `python -m tests.pytorch.ranks RANK COUNT FOLDER WAY ...`.

For each way of spreading the model, it trains from the folder's checkpoint if there is one, and
otherwise saves one halfway. It writes down its last parameters, its state's size and its work.
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from lopt.torch import Pretrained

# A longer run is chaotic: the last bit of a weight changes the 16th step by a hundredth.
NUM_STEPS, HALFWAY = 8, 5
GATHERED = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)


def make_model():
    """Its sides do not divide among four ranks, and nor do its five layers of one shape."""
    torch.manual_seed(0)
    hidden = [x for _ in range(5) for x in (nn.Linear(38, 38), nn.LayerNorm(38), nn.Tanh())]
    first = nn.Embedding(23, 18), nn.Conv1d(3, 2, 3, padding=1), nn.Flatten(), nn.Linear(36, 38)
    return nn.Sequential(*first, *hidden, nn.Linear(38, 23))


class Work(TorchDispatchMode):
    """Counts the matrices that are factorised, and the multiplications in products of matrices."""

    factorisations = multiplications = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.linalg_qr.default:
            self.factorisations += args[0].shape[:-2].numel()
        if function is torch.ops.aten.bmm.default:
            self.multiplications += args[0].numel() * args[1].shape[-1]
        return function(*args, **(kwargs or {}))


def train(model, optimizer, steps, work):
    """All ranks have the same batch, so that their gradient is rounded as one process's is."""
    for step in steps:
        tokens = torch.randint(23, (256, 3), generator=torch.Generator().manual_seed(step))
        nn.functional.cross_entropy(model(tokens), tokens[:, 0]).backward()
        with work:
            optimizer.step()
        optimizer.zero_grad()


def state_size(optimizer):
    arrays = [x for state in optimizer.state.values() for x in state.values()]
    return sum(getattr(x, "_local_tensor", x).untyped_storage().nbytes() for x in arrays)


def spread(way, count):
    model = make_model()
    if way == "accelerate":
        import accelerate

        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
        accelerator = accelerate.Accelerator(cpu=True)
        # It takes FSDP only on accelerators, but nothing in its preparation needs one.
        accelerator.state.distributed_type = accelerate.DistributedType.FSDP
        accelerator.state.fsdp_plugin = plugin
        return accelerator.prepare(model, Pretrained(model, NUM_STEPS))
    if way.startswith("DDP"):
        model = nn.parallel.DistributedDataParallel(model)
        group = distributed.group.WORLD if way == "DDP, divided" else None
        return model, Pretrained(model, NUM_STEPS, process_group=group)
    shape = (2, count // 2) if way == "HSDP" else (count,)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for layer in model[4], model:
        fully_shard(layer, mesh=mesh)
    return model, Pretrained(model.parameters(), NUM_STEPS)


def state_of(model, optimizer, options=None):
    parts = states.get_state_dict(model, optimizer, options=options)
    return dict(zip(("model", "optimizer"), parts, strict=True))


def save(model, optimizer, checkpoint, rank):
    """A gathered checkpoint is one file, which the first rank writes and reads."""
    if "gathered" not in checkpoint.name:
        state = state_of(model, optimizer)
        dcp.save(state, checkpoint_id=checkpoint)
        return
    state = state_of(model, optimizer, GATHERED)
    if rank == 0:
        torch.save(state, checkpoint)


def load(model, optimizer, checkpoint, rank):
    if "gathered" in checkpoint.name:
        state = torch.load(checkpoint) if rank == 0 else {"model": {}, "optimizer": {}}
        options = GATHERED
    else:
        state, options = state_of(model, optimizer), None
        dcp.load(state, checkpoint_id=checkpoint)
    states.set_model_state_dict(model, state["model"], options=options)
    states.set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)


def run(way, rank, count, folder):
    (model, optimizer), work = spread(way, count), Work()
    inner, checkpoint = getattr(optimizer, "optimizer", optimizer), folder / way
    if is_resumed := checkpoint.exists():
        load(model, inner, checkpoint, rank)
    else:
        train(model, optimizer, range(HALFWAY), work)
        save(model, inner, checkpoint, rank)
    train(model, optimizer, range(HALFWAY, NUM_STEPS), work)
    params = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return {
        "params": nn.utils.parameters_to_vector(params).detach(),
        "state": state_size(inner),
        "work": None if is_resumed else [work.factorisations, work.multiplications],
        "refusal": load_first_ranks_state(inner, rank, folder),
    }


def load_first_ranks_state(optimizer, rank, folder):
    if rank == 0:
        torch.save(optimizer.state_dict(), folder / "first.pt")
    distributed.barrier()
    try:
        optimizer.load_state_dict(torch.load(folder / "first.pt", weights_only=False))
    except ValueError as error:
        return str(error)
    finally:
        distributed.barrier()


if __name__ == "__main__":
    rank, count, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/{count}", rank=rank, world_size=count)
    found = {way: run(way, rank, count, folder) for way in sys.argv[4:]}
    torch.save(found, folder / f"{rank} of {count}.pt")
    distributed.destroy_process_group()
    assert "jax" not in sys.modules
