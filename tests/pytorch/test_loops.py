"""The PyTorch optimizer in ordinary loops: groups, schedulers, precision and mistakes."""

import io
import re

import numpy as np
import pytest
import torch
from torch import nn

from lopt._pretrained.shipped import shipped_optimizers
from lopt.torch import Pretrained
from tests.pytorch.support import DEVICE, flat, loss_of, network, train


def test_groups_scale_and_decay_their_own_parameters():
    start = torch.linspace(1, 2, 6)
    plain, scaled, decayed, spared = params = [nn.Parameter(start.clone()) for _ in range(4)]
    groups = [{"params": [plain], "weight_decay": 0}, {"params": [spared]}]
    optimizer = Pretrained([*groups, {"params": [scaled], "step_scale": 3}], 10, weight_decay=0.5)
    optimizer.add_param_group({"params": [decayed], "weight_decay": 0.5})
    for p in params:
        p.grad = torch.ones(6)
    optimizer.step()
    moves = torch.stack([start - p.detach() for p in params])
    factors = torch.stack([torch.ones(6), torch.full((6,), 3), 1 + start / 2, torch.ones(6)])
    torch.testing.assert_close(moves, moves[0] * factors, rtol=1e-4, atol=0)
    assert optimizer.metrics()["greatest_rate"] == pytest.approx(moves[1, 0].item(), rel=1e-4)


@pytest.mark.parametrize("kind", ["OneCycleLR", "LinearLR"])
def test_a_rate_and_a_scheduler_that_were_meant_for_adam_change_nothing_and_are_mentioned_once(
    kind,
):
    plain, scheduled = network(), network()
    train(plain, Pretrained(plain, 20), range(5))
    optimizer = Pretrained(scheduled.parameters(), 20, lr=3e-4)
    scheduler = getattr(torch.optim.lr_scheduler, kind)(optimizer, 3e-3, 1)
    with pytest.warns(UserWarning, match="has its own rates") as said:
        train(scheduled, optimizer, [0])
        scheduler.step()
        train(scheduled, optimizer, range(1, 5))
    assert len(said) == 1 and torch.equal(flat(scheduled), flat(plain))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_steps_below_a_half_precision_spacing_add_up_and_a_pruned_weight_stays_zero(dtype):
    torch.manual_seed(0)
    start, grad = (1 + torch.rand(6, 8)).to(dtype), torch.randn(6, 8).to(dtype)
    params = [nn.Parameter(start.to(x, copy=True)) for x in (dtype, torch.float32)]
    spacing = torch.finfo(dtype).eps
    scale = 0.02 * spacing
    for p in params:
        optimizer, p.grad = Pretrained([p], 200, step_scale=scale), grad.to(p.dtype, copy=True)
        for step in range(200):
            if step == 100:
                p.data[0, 0] = p.grad[0, 0] = 0
            before = p.detach().clone()
            optimizer.step()
            assert p.dtype == dtype or (p - before).abs().max() < spacing / 2
    half, exact = (p.detach().float() for p in params)
    assert (exact - start).flatten()[1:].abs().max() > 2 * spacing and half[0, 0] == 0
    assert (half - exact).abs().max() < 0.55 * spacing


def test_a_parameter_without_a_gradient_is_not_written():
    layers, x = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]), torch.ones(3, requires_grad=True)
    optimizer = Pretrained(layers, 9)
    (layers[0](x) + layers[1](x)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    version = layers[1].weight._version
    layers[0](x).sum().backward()
    optimizer.step()
    assert layers[1].weight._version == version


def test_pytorchs_own_bad_inputs_get_its_own_errors():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_optimizers import get_error_inputs_for_all_optims

    cases = get_error_inputs_for_all_optims("cpu", torch.float32)
    # The rate is not read, and groups with names may be mixed with groups that have none.
    cases = [x for x in cases if not re.search("lr|names", x.error_regex)]
    for case in cases:
        expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
        with expect(case.error_type, match=case.error_regex):
            Pretrained(case.optimizer_error_input.params, **case.optimizer_error_input.kwargs)
    assert len(cases) > 2


def test_hooks_run_around_a_step_and_around_saving_and_loading():
    model, calls = network(), []
    optimizer = Pretrained(model, 9)
    for moment in "pre", "post":
        for action in "step", "state_dict", "load_state_dict":
            register = getattr(optimizer, f"register_{action}_{moment}_hook")
            register(lambda *_, name=f"{moment} {action}": calls.append(name))
    train(model, optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    actions = "step", "state_dict", "load_state_dict"
    assert calls == [f"{moment} {action}" for action in actions for moment in ("pre", "post")]


def test_pruned_weights_and_a_padding_row_stay_zero():
    model = network()
    is_kept = torch.rand(24, 24, device=DEVICE) < 0.5
    model[3].weight.data *= is_kept
    model[3].weight.register_hook(lambda grad: grad * is_kept)
    model[0] = nn.Embedding(11, 8, padding_idx=7, device=DEVICE)
    train(model, Pretrained(model.parameters(), 20), range(20))
    assert torch.equal(model[3].weight != 0, is_kept) and not model[0].weight[7].any()


def test_biases_that_are_trained_alone_are_judged_by_the_frozen_matrices():
    def share_trained(low_rank):
        torch.manual_seed(0)
        layer = nn.Linear(32, 32)
        layer.weight.requires_grad_(False).add_(low_rank * torch.randn(32, 2) @ torch.randn(2, 32))
        layer.bias.grad, optimizer = torch.ones(32), Pretrained(layer, 10)
        optimizer.step()
        return optimizer.metrics()["trained"]

    assert (share_trained(0.0), share_trained(0.1)) == (0, 1)


def test_a_frozen_parameter_has_no_state_until_it_thaws():
    model = network()
    frozen, optimizer = (
        model[3].weight.requires_grad_(False),
        Pretrained(model, 40, weight_decay=0.1),
    )
    before = frozen.clone()
    train(model, optimizer, range(5))
    assert torch.equal(frozen, before) and frozen not in optimizer.state
    frozen.requires_grad_(True)
    train(model, optimizer, range(5, 10))
    assert [optimizer.state[model[i].weight]["num_used"] for i in (3, 5)] == [5, 10]


def test_a_gradient_scaler_and_sparse_gradients_change_nothing():
    plain, other = network(), network()
    train(plain, Pretrained(plain, 20), range(6))
    other[0].sparse, optimizer, scaler = True, Pretrained(other, 20), torch.amp.GradScaler(DEVICE)
    for step in 0, 1, 2, None, 3, 4, 5:
        optimizer.zero_grad()
        scaler.scale(loss_of(other, step or 0) * (np.inf if step is None else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(flat(other), flat(plain), rtol=0, atol=1e-4)


def readings(optimizer):
    """Each parameter's letters, and whether it is a table, as the summary gives them."""
    rows = [re.split(r"\s\s+", line) for line in optimizer.summary().splitlines()[1:-1]]
    return [(row[2], "table" in row[3]) for row in rows]


def test_embeddings_and_norms_are_known_by_their_layers_or_else_by_their_names():
    model, expected = network(), [("rc", True), ("rr", False), ("rr", False), ("rc", False)]
    assert readings(Pretrained(model))[:4] == expected
    assert readings(Pretrained([{"params": model.parameters()}]))[:4] == expected
    assert readings(Pretrained(model, axes={"3.weight": "sr"}))[3] == ("sr", False)
    names = ["model.embed_tokens.weight", "norm.weight", "norm.bias", "time_embed.0.weight"]
    loose = [nn.Parameter(p.detach()) for p in model.parameters()][:4]
    assert readings(Pretrained(zip(names, loose, strict=True))) == expected
    assert readings(Pretrained([{"params": loose, "param_names": names}])) == expected


def test_a_tied_embedding_and_layers_that_only_sound_special_are_read_rightly():
    model = nn.ModuleDict({"table": nn.Embedding(5, 4), "normal_head": nn.Linear(4, 5, False)})
    model["normal_head"].weight, model["ensemble"] = model["table"].weight, nn.Linear(4, 4, False)
    optimizer = Pretrained(model, np.int64(9), axes={"table": "rc"})
    optimizer.add_param_group({"params": nn.Parameter(torch.ones(8, 2, 3, 3))})
    optimizer.add_param_group({"params": [("normal_head.weight", nn.Parameter(torch.ones(3, 3)))]})
    assert readings(optimizer) == [("rc", True), ("rc", False), ("rccc", False), ("rc", False)]
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_mistakes_get_errors_that_name_them():
    model = network()
    for call, message in [
        (lambda: Pretrained(model, 0), "`num_steps` must be a whole number"),
        (lambda: Pretrained(nn.LazyLinear(2)), "unbuilt lazy layers"),
        (lambda: Pretrained(model, weights=shipped_optimizers()["v1"]), "holds a MuonController"),
        (lambda: Pretrained(model, 1e-3), "`num_steps` must be a whole number"),
        (lambda: Pretrained([{"params": [], "num_steps": 9}]), "a group cannot set it"),
        (lambda: Pretrained(model, weight_decay=-1), "`weight_decay` must be"),
        (lambda: Pretrained(model, axes={"9.weight": "rc"}), "`axes` names '9.weight'"),
        (
            lambda: Pretrained(model, axes={"3.weight": "src"}),
            "must give 3.weight 2 of the letters",
        ),
        (lambda: Pretrained([torch.ones(2, dtype=torch.complex64)]), "complex parameters"),
        (
            lambda: Pretrained(model).load_state_dict(
                torch.optim.Adam(model.parameters()).state_dict()
            ),
            "the state of another optimizer",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
