"""Ranks on one machine, over gloo, train as one process does, and divide its state and its work."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lopt.torch import Pretrained
from tests.pytorch import ranks
from tests.pytorch.support import flat, network, train

DIVIDED = ["FSDP2", "FSDP2, gathered", "HSDP", "DDP, divided"]
DIVIDED += ["accelerate"] * bool(importlib.util.find_spec("accelerate"))
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def launch(count, folder, ways):
    """What each rank found."""
    environment = {x: y for x, y in os.environ.items() if x != "LOPT_TYPECHECK"} | LOOPBACK
    environment |= {
        "WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", ranks.__name__, rank, str(count), folder, *ways],
            cwd=Path(__file__).parents[2],
            env=environment | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in map(str, range(count))
    ]
    try:
        assert [worker.wait(400) for worker in workers] == [0] * count
    finally:
        for worker in workers:
            worker.kill()
    return [torch.load(folder / f"{rank} of {count}.pt") for rank in range(count)]


@pytest.mark.heavy
def test_ranks_train_as_one_process_does_and_another_number_of_them_resume(tmp_path):
    model, work = ranks.make_model(), ranks.Work()
    start, optimizer = flat(model), Pretrained(model, ranks.NUM_STEPS)
    ranks.train(model, optimizer, range(ranks.NUM_STEPS), work)
    whole_state, whole_work = (
        ranks.state_size(optimizer),
        [work.factorisations, work.multiplications],
    )

    for count, share in (4, 0.35), (2, 0.6):
        found = launch(count, tmp_path, [*DIVIDED, "DDP"])
        for way in found[0]:
            each = [x[way] for x in found]
            assert all(torch.equal(x["params"], each[0]["params"]) for x in each), way
            error = (each[0]["params"] - flat(model)).norm() / (flat(model) - start).norm()
            assert error < 1e-3, way
            if way not in DIVIDED:
                assert not any(x["refusal"] for x in each)
                continue
            assert max(x["state"] for x in each) < share * whole_state, way
            assert each[0]["refusal"] is None and "another rank's part" in each[1]["refusal"], way
            if count == 4:
                assert np.sum([x["work"] for x in each], 0).tolist() == whole_work, way


@pytest.fixture
def lone_rank(tmp_path, monkeypatch):
    monkeypatch.setenv(*next(iter(LOOPBACK.items())))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.heavy
def test_it_trains_and_resumes_inside_zero_redundancy_optimizer(lone_rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    plain, model = network(device="cpu"), network(device="cpu")
    train(plain, Pretrained(plain, 20), range(12))
    first, second = (
        ZeroRedundancyOptimizer(model.parameters(), Pretrained, num_steps=20) for _ in "12"
    )
    train(model, first, range(5))
    first.consolidate_state_dict()
    second.load_state_dict(first.state_dict())
    train(model, second, range(5, 12))
    assert torch.equal(flat(model), flat(plain))


@pytest.mark.heavy
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_flattened_parameters_are_refused(lone_rank, use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel

    options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
    with pytest.warns(UserWarning, match="NO_SHARD"):
        model = FullyShardedDataParallel(nn.Linear(4, 4), **options)
    with pytest.raises(ValueError, match="flattens the parameters"):
        Pretrained(model.parameters())
