"""What a CPU can check of a step on an accelerator: its copies, operations and precision."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lopt.torch import Pretrained, operations
from tests.pytorch.support import loss_of, network


class Operations(TorchDispatchMode):
    """Lists the operations that are not views, and the precisions of the products among them."""

    def __init__(self):
        super().__init__()
        self.names, self.precisions = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names += [str(function)] * (not function.is_view)
        if "mm" in str(function):
            self.precisions.add((torch.get_float32_matmul_precision(), args[0].dtype))
        return function(*args, **(kwargs or {}))


def gpt2():
    def block(width):
        sides = (1, 3), (1, 1), (1, 4), (4, 1)
        linears = (nn.Linear(width * inputs, width * outputs) for inputs, outputs in sides)
        return nn.Sequential(nn.LayerNorm(width), nn.LayerNorm(width), *linears)

    tables = nn.Embedding(50257, 768), nn.Embedding(1024, 768)
    return nn.Sequential(*tables, *(block(768) for _ in range(12)), nn.LayerNorm(768))


@pytest.mark.heavy
def test_an_ordinary_step_of_gpt2_never_waits_for_the_host_and_makes_few_calls():
    """A tensor on the meta device has no values, so reading one on the host would be an error."""
    with torch.device("meta"):
        model = gpt2()
    for p in model.parameters():
        p.grad = torch.empty_like(p)
    (optimizer := Pretrained(model, 1000)).step()
    optimizer.param_groups[0]["timetable"]["step"] = 201
    copies = operations._constant.cache_info().misses
    with Operations() as seen:
        optimizer.step()
    assert operations._constant.cache_info().misses == copies
    assert not {"aten._to_copy.default", "aten.lift_fresh.default"} & set(seen.names)
    assert len(seen.names) <= 1143


@pytest.mark.skipif(torch.__version__ < "2.9", reason="It reads each backend's own precision.")
@pytest.mark.parametrize("way", ["general", "by backend"])
def test_its_products_are_spared_tf32_and_autocast_and_the_models_are_not(way, monkeypatch):
    model, matmul = network(device="cpu"), torch.backends.cuda.matmul
    loss_of(model).backward()
    try:
        if way == "general":
            torch.set_float32_matmul_precision("high")
        else:
            matmul.fp32_precision = "tf32"
        with torch.autocast("cpu", torch.bfloat16), Operations() as operations:
            Pretrained(model, 9).step()
        assert operations.precisions == {("highest", torch.float32)}
        assert matmul.fp32_precision == "tf32"
        assert way != "general" or torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.heavy
def test_a_compiled_training_step_is_not_compiled_again():
    model, graphs = network(device="cpu"), []
    pair = model, Pretrained(model, 20)
    twin = copy.deepcopy(pair)

    def step(model, optimizer, tokens):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens), tokens[:, 0]).backward()
        optimizer.step()

    compiled, counts = torch.compile(step, backend=lambda x, _: graphs.append(x) or x), []
    for tokens in torch.randint(11, (12, 32, 3)):
        compiled(*pair, tokens)
        step(*twin, tokens)
        counts.append(len(graphs))
    assert 0 < counts[1] == counts[-1] and torch.equal(model[3].weight, twin[0][3].weight)
