"""The PyTorch optimizer's state: saving, moving, restoring and migrating it."""

import copy
import gc
import io
import weakref
from pathlib import Path

import jax
import pytest
import torch
from torch import nn

import lopt
from lopt.torch import Pretrained
from tests.pytorch.support import flat, network, train


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_it_trains_and_resumes_bit_for_bit_with_a_float32_state(dtype):
    model, file = network(dtype), io.BytesIO()
    optimizer = Pretrained(model, 40)
    train(model, optimizer, range(13))
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    assert train(model, optimizer, range(13, 40)) < 0.3

    file.seek(0)
    saved, again = torch.load(file, weights_only=True), network(dtype)
    resumed = Pretrained(again.parameters())
    again.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    train(again, resumed, range(13, 40))
    assert torch.equal(flat(again), flat(model))
    kept = {x.dtype for state in resumed.state.values() for x in state.values()}
    assert kept == {torch.float32}


def test_a_copy_of_model_and_optimizer_goes_on_as_the_original_does():
    model = network()
    train(model, optimizer := Pretrained(model, 20), range(5))
    twin = copy.deepcopy((model, optimizer))
    assert train(*twin, range(5, 12)) == train(model, optimizer, range(5, 12))


def test_the_state_can_be_moved_away_and_back_and_nothing_else_holds_it():
    plain, model = network(), network()
    train(plain, Pretrained(plain, 20), range(12))
    train(model, optimizer := Pretrained(model, 20), range(4))
    for state in optimizer.state.values():
        for x in state.values():
            x.data = x.data.clone()
    train(model, optimizer, range(4, 8))
    old = [weakref.ref(x) for state in optimizer.state.values() for x in state.values()]
    optimizer.state.update({p: copy.deepcopy(state) for p, state in optimizer.state.items()})
    del state, x
    gc.collect()
    assert not any(reference() is not None for reference in old)
    train(model, optimizer, range(8, 12))
    assert torch.equal(flat(model), flat(plain))
    assert {int(x["num_used"]) for x in optimizer.state_dict()["state"].values()} == {12}


def test_a_state_is_restored_by_name_and_a_larger_length_extends_the_run():
    def build(names, num_steps):
        torch.manual_seed(0)
        layers = nn.ModuleDict({name: nn.Linear(6, 6) for name in names})
        return layers, Pretrained(layers, num_steps)

    def advance(layers, optimizer):
        for x in torch.randn(10, 16, 6, generator=torch.Generator().manual_seed(0)):
            optimizer.zero_grad()
            (layers["outer"](layers["inner"](x).tanh()) - x).square().mean().backward()
            optimizer.step()
        return layers["inner"].weight

    advance(*(first := build(["inner", "outer"], 10)))
    runs = [build(["inner", "outer"], 50), build(["outer", "inner"], 50)]
    for run in runs:
        for part, saved in zip(run, first, strict=True):
            part.load_state_dict(saved.state_dict())
    torch.testing.assert_close(*(advance(*run) for run in runs), rtol=0, atol=1e-4)
    assert runs[1][1].param_groups[0]["timetable"]["end"] == 50


def test_names_are_matched_across_groups_and_wrappers_or_else_refused():
    def build(*groups):
        named = [[(x, nn.Parameter(torch.ones(3))) for x in names] for names in groups]
        return Pretrained([{"params": x} for x in named]), dict(named[0] + named[1])

    first, params = build(["module.a", "module.b"], ["module.c"])
    for count, p in enumerate(params.values()):
        p.grad = torch.full((3,), 10.0**count)
    first.step()
    second, params = build(["c"], ["b", "a"])
    second.load_state_dict(first.state_dict())
    assert [round(second.state[params[x]]["size"].item()) for x in "abc"] == [1, 10, 100]
    with pytest.raises(ValueError, match=r"another order, and has none for \['d'\]"):
        build(["b", "d"], ["c"])[0].load_state_dict(first.state_dict())


def test_a_setting_that_is_given_outlasts_a_loaded_state_and_the_others_are_loaded():
    saved = Pretrained(network(), step_scale=2, weight_decay=0.1).state_dict()
    (optimizer := Pretrained(network(), step_scale=0.5)).load_state_dict(saved)
    assert [optimizer.param_groups[0][x] for x in ("step_scale", "weight_decay")] == [0.5, 0.1]


def test_a_state_brings_the_names_and_the_axes_under_which_it_was_made():
    plain, model = network(), network()
    axes = {name: "sr" for name, p in model.named_parameters() if p.ndim == 2}
    train(plain, Pretrained(plain, 20, axes=axes), range(6))
    train(model, first := Pretrained(model, 20, axes=axes), range(3))
    (second := Pretrained(model.parameters())).load_state_dict(first.state_dict())
    train(model, second, range(3, 6))
    assert torch.equal(flat(model), flat(plain))


def test_the_state_of_other_shapes_is_refused_as_it_is_loaded():
    layer = nn.Linear(4, 6)
    layer(torch.ones(4)).sum().backward()
    (optimizer := Pretrained(layer)).step()
    with pytest.raises(ValueError, match=r"shape \(4, 6\) was made for another shape"):
        Pretrained(nn.Linear(6, 4)).load_state_dict(optimizer.state_dict())


def resume(version, **settings):
    """A model and its optimizer after five steps, and what was saved."""
    file = Path(__file__).parents[1] / "fixtures" / f"torch-v{version}.pt"
    saved, model = torch.load(file, weights_only=True), network(device="cpu")
    model.load_state_dict(saved["model"])
    (optimizer := Pretrained(model, **settings)).load_state_dict(saved["optimizer"])
    return model, optimizer, saved


def test_a_saved_state_goes_on_as_it_did():
    model, optimizer, saved = resume(2)
    assert train(model, optimizer, range(5, 8)) == pytest.approx(saved["loss"], rel=1e-3)


def test_a_state_of_the_first_format_keeps_its_place_and_its_moments_and_trains_on():
    model, optimizer, saved = resume(1)
    old, p = saved["optimizer"]["state"][3], model[3].weight
    new, old_left, old_right = optimizer.state[p], old["left basis"], old["right basis"]
    left, right = (new[f"{side}_basis"] for side in ("left", "right"))
    left, right = (torch.block_diag(*x.split(x.shape[1])) for x in (left, right))
    size = new["size"]
    torch.testing.assert_close(
        size * left @ optimizer.state[p]["momentum"] @ right.T,
        (old["peak"] * old_left @ old["mean"] @ old_right.mT)[0],
    )
    torch.testing.assert_close(
        size**2 * right * new["right_values"] @ right.T,
        (old["peak"] ** 2 * old_right @ old["right"] @ old_right.mT)[0],
    )
    was, now = (
        x["param_groups"][0]["timetable"] for x in (saved["optimizer"], optimizer.state_dict())
    )
    assert (now["step"], now["end"]) == (was["step"], was["end"])
    assert train(model, optimizer, range(5, was["end"])) < saved["loss"] / 2


def test_a_first_format_state_opens_where_a_parameter_is_now_read_in_another_way():
    model, optimizer, saved = resume(1, axes={"3.weight": "sr"})
    old, new = saved["optimizer"]["state"][3], optimizer.state[model[3].weight]
    expected = old["peak"] * old["left basis"] @ old["mean"] @ old["right basis"].mT
    torch.testing.assert_close(new["size"][:, None] * new["momentum"], expected[0])
    assert train(model, optimizer, range(5, 20)) < saved["loss"] / 2


@pytest.mark.parametrize("as_setting", [float, jax.numpy.float32], ids=["numbers", "arrays"])
def test_a_saved_optimizer_brings_its_settings(as_setting, tmp_path):
    settings = {"step_scale": as_setting(0.25), "weight_decay": as_setting(0.5)}
    lopt.save(file := tmp_path / "mine.eqx", lopt.pretrained(fine_tune=True, **settings))

    def first_step(**options):
        torch.manual_seed(0)
        layer = nn.Linear(3, 4, bias=False)
        before, layer.weight.grad = layer.weight.detach().clone(), torch.randn(4, 3)
        Pretrained(layer, 100, **options).step()
        return layer.weight.detach() - before

    expected = first_step(fine_tune=True, step_scale=0.25, weight_decay=0.5)
    assert torch.equal(first_step(weights=file), expected)
    overridden = first_step(fine_tune=False, step_scale=0.25, weight_decay=0.5)
    assert torch.equal(first_step(weights=file, fine_tune=False), overridden)
    assert not torch.equal(overridden, expected)


def test_a_saved_optimizer_whose_settings_cannot_be_carried_over_is_refused(tmp_path):
    masked = lopt.pretrained(weight_decay=0.1, mask={"w": True})
    lopt.save(file := tmp_path / "mine.eqx", masked)
    with pytest.raises(ValueError, match="`mask`"):
        Pretrained(network(), weights=file)
    Pretrained(network(), weights=file, weight_decay=0)
    file.with_suffix(".json").unlink()
    with pytest.raises(ValueError, match=r"has no mine\.json with its settings"):
        Pretrained(network(), weights=file)
