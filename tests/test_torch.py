"""The PyTorch optimizer follows the JAX one, and keeps PyTorch's habits."""

import copy
import io
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import lopt
from lopt.optimizers.auto_soap.layout import read_moments, read_progress
from lopt.storage.shipped import shipped_optimizers

torch = pytest.importorskip("torch")
nn, Pretrained = torch.nn, lopt.torch.Pretrained
layout_of, backend_on = lopt.torch.readings.layout_of, lopt.torch.stacks.backend_on
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Each kind of tensor: its shape, and how JAX is told to read it.
KINDS = {
    "scalar": ((), ""),
    "bias": ((7,), "r"),
    "square": ((6, 6), "rc"),
    "twin": ((6, 6), "rc"),
    "wide": ((3, 9), "rc"),
    "column": ((5, 1), "rc"),
    "long": ((820, 4), "rc"),
    "kernel": ((5, 2, 3, 3), "rccc"),
    "experts": ((2, 5, 4), "src"),
    "embedding": ((30, 5), "rc"),
}
LARGE = {"large": ((256, 260), "rc")}


def draw(kinds, seed):
    """Rows and columns of unequal sizes, which leave the eigenvectors no choice."""
    random = np.random.default_rng(seed)

    def tensor(shape):
        sizes = np.prod(np.meshgrid(*(np.geomspace(1, 0.2, n) for n in shape), indexing="ij"), 0)
        return np.asarray(sizes * random.normal(size=shape), np.float32)

    return {name: tensor(shape) for name, (shape, _) in kinds.items()}


def both_runs(kinds, gradients, num_steps, cool_down=None, **settings):
    """Yields JAX's update and PyTorch's for each tensor at each step."""
    params = draw(kinds, 0)
    axes = {f"['{name}']": letters for name, (_, letters) in kinds.items() if letters != "rc"}
    ours = lopt.pretrained(axes=axes, **settings)

    def as_layers(tree):
        return {x: {"embedding" if x == "embedding" else "weight": tree[x]} for x in tree}

    state, update = ours.init(as_layers(params), num_steps=num_steps), eqx.filter_jit(ours.update)
    tensors = {
        name: torch.tensor(x, device=DEVICE, requires_grad=True) for name, x in params.items()
    }
    theirs = Pretrained(
        [(f"{name}.weight", x) for name, x in tensors.items()], num_steps, **settings
    )
    for step, grads in enumerate(gradients):
        left = np.inf if step != cool_down else 12
        if step == cool_down:
            theirs.cool_down(left)
        filled = {
            name: np.zeros_like(params[name]) if x is None else x for name, x in grads.items()
        }
        updates, state = update(
            as_layers(filled), state, as_layers(params), steps_left=np.float32(left)
        )
        updates = {name: jax.tree.leaves(layer)[0] for name, layer in updates.items()}
        for name, x in tensors.items():
            x.grad = None if grads[name] is None else torch.tensor(grads[name], device=DEVICE)
        theirs.step()
        params = jax.tree.map(lambda p, u: np.asarray(p + u), params, updates)
        yield params, {name: x.numpy(force=True).copy() for name, x in tensors.items()}


def assert_follows(kinds, gradients, *arguments, **settings):
    start = draw(kinds, 0)
    *_, (expected, found) = runs = list(both_runs(kinds, gradients, *arguments, **settings))
    for name in kinds:
        assert max(np.abs(a[name] - b[name]).max() for a, b in runs) < 1e-4, name
        moved = np.linalg.norm(expected[name] - start[name])
        assert moved > 0 and np.linalg.norm(found[name] - expected[name]) < 1e-3 * moved, name


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("num_steps", "settings"),
    [(30, {}), (None, {"cool_down": 15, "weight_decay": 0.1, "fine_tune": True, "step_scale": 3})],
)
def test_it_follows_jax_for_every_kind_of_tensor(num_steps, settings):
    gradients = [draw(KINDS, seed) for seed in range(1, 31)]
    gradients[1]["twin"] = gradients[7]["bias"] = gradients[9]["wide"] = None
    gradients[5]["square"][0, 0] = np.nan
    gradients[12]["kernel"] *= 1e12
    assert_follows(KINDS, gradients, num_steps, **settings)


@pytest.mark.slow
def test_it_follows_jax_for_a_matrix_whose_bases_are_refreshed_less_often():
    assert_follows(LARGE, [draw(LARGE, seed) for seed in range(1, 31)], 1000)


@pytest.mark.heavy
def test_a_run_of_low_rank_has_jaxs_losses():
    """Past 20 steps it is chaotic: a change in the last bit of `x` can double its final loss."""
    random = np.random.default_rng(0)
    x, w = random.normal(size=(8, 20)).astype(np.float32), np.ones((20, 20), np.float32) / 9
    y = random.normal(size=(8, 20)).astype(np.float32)
    ours, theirs = lopt.pretrained(), torch.tensor(w, requires_grad=True)
    state, update = ours.init({"weight": w}, num_steps=60), eqx.filter_jit(ours.update)
    optimizer, losses = Pretrained([theirs], 60), []
    for _ in range(60):
        step, state = update({"weight": x.T @ (x @ w - y)}, state, {"weight": w})
        w = w + np.asarray(step["weight"])
        theirs.grad = torch.tensor(x.T @ (x @ theirs.numpy(force=True) - y))
        optimizer.step()
        losses.append([np.sum((x @ p - y) ** 2) for p in (w, theirs.numpy(force=True))])
    expected, found = np.transpose(losses)
    np.testing.assert_allclose(found[:20], expected[:20], rtol=2e-3)
    assert max(expected[-1], found[-1]) < expected[0] / 100


def network(dtype=torch.float32, device=DEVICE):
    torch.manual_seed(0)
    layers = nn.Embedding(11, 8), nn.LayerNorm((3, 8)), nn.Flatten(), nn.Linear(24, 24), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 11)).to(device, dtype)


def loss_of(model, step=0, rows=slice(None)):
    tokens = torch.randint(11, (32, 3), generator=torch.Generator().manual_seed(step))[rows]
    tokens = tokens.to(next(model.parameters()).device)
    return nn.functional.cross_entropy(model(tokens).float(), tokens[:, 0])


def train(model, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, step)).backward()
        return loss

    for step in steps:  # noqa: B007
        loss = optimizer.step(closure)
    return loss.item()


def progress(optimizer, p):
    return read_progress(optimizer.state[p]["records"].view(1, -1))


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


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


def test_a_scheduler_that_was_meant_for_adam_changes_nothing_and_is_mentioned_once():
    plain, scheduled = network(), network()
    train(plain, Pretrained(plain, 20), range(5))
    optimizer = Pretrained(scheduled, 20)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, 20, cycle_momentum=False)
    with pytest.warns(UserWarning, match="chooses its own rates") as said:
        for step in range(5):
            train(scheduled, optimizer, [step])
            scheduler.step()
    assert len(said) == 1 and torch.equal(flat(scheduled), flat(plain))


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
    assert [progress(optimizer, model[i].weight).num_used for i in (3, 5)] == [5, 10]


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


def test_a_module_or_names_say_which_are_embeddings_and_norms():
    def readings(params, **settings):
        return Pretrained(params, **settings).param_groups[0]["readings"][:4]

    model = network()
    assert readings(model) == [("rc", True), ("rr", False), ("rr", False), ("rc", False)]
    names = "model.embed_tokens.weight", "norm.weight", "norm.bias", "time_embed.0.weight"
    assert readings(zip(names, model.parameters(), strict=False)) == readings(model)
    assert readings(model, axes={"3.weight": "sr"})[3] == ("sr", False)


def test_a_tied_embedding_and_layers_that_only_sound_special_are_read_rightly():
    model = nn.ModuleDict({"table": nn.Embedding(5, 4), "normal_head": nn.Linear(4, 5, False)})
    model["normal_head"].weight, model["ensemble"] = model["table"].weight, nn.Linear(4, 4, False)
    optimizer = Pretrained(model, np.int64(9), axes={"table": "rc"})
    optimizer.add_param_group({"params": nn.Parameter(torch.ones(1, 7, 7, 8))})
    optimizer.add_param_group({"params": [("normal_head.weight", nn.Parameter(torch.ones(3, 3)))]})
    found = [reading for group in optimizer.param_groups for reading in group["readings"]]
    assert found == [("rc", True), ("rc", False), ("ssrc", False), ("rc", False)]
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


WORKER = """
import sys, torch, lopt.torch
rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
model, tokens = torch.load(f"{folder}/start.pt", weights_only=False)
wrapped = torch.nn.parallel.DistributedDataParallel(model)
optimizer = lopt.torch.Pretrained(wrapped, 12)
for batch in tokens[:, rank::2]:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(wrapped(batch), batch[:, 0]).backward()
    optimizer.step()
torch.save(torch.nn.utils.parameters_to_vector(model.parameters()).detach(), f"{folder}/{rank}.pt")
torch.distributed.destroy_process_group()
assert "jax" not in sys.modules
"""


@pytest.mark.heavy
def test_two_processes_train_as_one_does_and_import_no_jax(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.delenv("LOPT_TYPECHECK", raising=False)
    model = network(device="cpu")
    tokens = [
        torch.randint(11, (32, 3), generator=torch.Generator().manual_seed(i)) for i in range(12)
    ]
    torch.save((model, torch.stack(tokens)), tmp_path / "start.pt")
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, rank, tmp_path]) for rank in "01"]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    train(model, Pretrained(model, 12), range(12))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    assert torch.equal(first, second)
    torch.testing.assert_close(first, flat(model), rtol=0, atol=1e-3)


def resume(version):
    """A model and its optimizer after five steps, and what was saved."""
    file = Path(__file__).parent / "fixtures" / f"torch-v{version}.pt"
    saved, model = torch.load(file, weights_only=True), network(device="cpu")
    model.load_state_dict(saved["model"])
    (optimizer := Pretrained(model)).load_state_dict(saved["optimizer"])
    return model, optimizer, saved


def test_a_saved_state_goes_on_as_it_did():
    model, optimizer, saved = resume(2)
    assert train(model, optimizer, range(5, 8)) == pytest.approx(saved["loss"], rel=1e-3)


def test_a_state_of_the_first_format_keeps_its_place_and_its_moments_and_trains_on():
    model, optimizer, saved = resume(1)
    old, p = saved["optimizer"]["state"][3], model[3].weight
    layout = layout_of(p, ("rc", False), 8192)
    sides = read_moments(backend_on(p.device), layout, optimizer.state[p]["records"].view(1, -1))
    left, right = (torch.block_diag(*side.basis[0]) for side in sides)
    size, old_left, old_right = progress(optimizer, p).size, old["left basis"], old["right basis"]
    torch.testing.assert_close(
        size * left @ optimizer.state[p]["momentum"] @ right.T,
        (old["peak"] * old_left @ old["mean"] @ old_right.mT)[0],
    )
    torch.testing.assert_close(
        size**2 * right * sides[1].values[0] @ right.T,
        (old["peak"] ** 2 * old_right @ old["right"] @ old_right.mT)[0],
    )
    was, now = (
        x["param_groups"][0]["timetable"] for x in (saved["optimizer"], optimizer.state_dict())
    )
    assert (now["step"], now["end"]) == (was["step"], was["end"])
    assert train(model, optimizer, range(5, was["end"])) < saved["loss"] / 2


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
    assert first_step(weights=file, fine_tune=False).norm() > 3 * expected.norm()


def test_a_saved_optimizer_whose_settings_cannot_be_carried_over_is_refused(tmp_path):
    masked = lopt.pretrained(weight_decay=0.1, mask={"w": True})
    lopt.save(file := tmp_path / "mine.eqx", masked)
    with pytest.raises(ValueError, match="`mask`"):
        Pretrained(network(), weights=file)
    Pretrained(network(), weights=file, weight_decay=0)
    file.with_suffix(".json").unlink()
    with pytest.raises(ValueError, match=r"has no mine\.json with its settings"):
        Pretrained(network(), weights=file)
