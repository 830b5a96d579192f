"""Times a step of `lopt.torch.Pretrained` beside PyTorch's own Muon and AdamW.

    python -m tests.benchmarks.pytorch_step

The models are transformers of ten million parameters, on a GPU if there is one. Muon takes only
matrices, so AdamW updates the rest for it. A round is 40 steps, which holds every kind of refresh.
"""

import statistics
import time

import torch

import lopt.torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_FUSED = [(1344, 448), (448, 448), (1792, 448), (448, 1792), (1344,), (1792,), *[(448,)] * 6]
_SEPARATE = [*[(384, 384)] * 4, (1536, 384), (384, 1536), (1536,), *[(384,)] * 9]
MODELS = {
    "448 wide, fused projections": [(1000, 448), *_FUSED * 4],
    "384 wide, separate projections": [(1000, 384), *_SEPARATE * 6],
}


def sides(shapes):
    def make():
        params = [torch.nn.Parameter(torch.randn(x, device=DEVICE) / 20) for x in shapes]
        for p, grad in zip(params, grads, strict=True):
            p.grad = grad.clone()
        return params

    grads = [torch.randn(shape, device=DEVICE) / 100 for shape in shapes]
    names = ["embedding.weight", *(f"{i}.weight" for i in range(1, len(shapes)))]
    ours = lopt.torch.Pretrained(zip(names, make(), strict=True), 10_000)
    table, *rest = make()
    muon = torch.optim.Muon([p for p in rest if p.ndim == 2])
    others = torch.optim.AdamW([table, *(p for p in rest if p.ndim < 2)], fused=True)
    return {
        "lopt": [ours],
        "Muon": [muon, others],
        "AdamW": [torch.optim.AdamW(make(), fused=True)],
    }


def seconds_per_step(optimizers, num_steps):
    params = [p for x in optimizers for group in x.param_groups for p in group["params"]]
    total = 0
    for _ in range(num_steps):
        for p in params:
            p.grad.normal_(0, 0.01)
        torch.get_device_module(DEVICE).synchronize()
        start = time.perf_counter()
        for optimizer in optimizers:
            optimizer.step()
        torch.get_device_module(DEVICE).synchronize()
        total += time.perf_counter() - start
    return total / num_steps


def main():
    place = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} cores"
    print(f"PyTorch {torch.__version__} on {place}")
    for name, shapes in MODELS.items():
        found = sides(shapes)
        first = {side: seconds_per_step(optimizers, 1) for side, optimizers in found.items()}
        if first["Muon"] > 10 * first["lopt"]:
            print(f"Muon is left out: without bfloat16 here, a step takes {first['Muon']:.0f} s.")
            del found["Muon"]
        for optimizers in found.values():
            seconds_per_step(optimizers, 4)
        for phase, step in ("in the first 120 steps", 20), ("after them", 120):
            timetable = found["lopt"][0].param_groups[0]["timetable"]
            timetable["step"] = step
            rounds = [
                {
                    side: seconds_per_step(x, 40 if side == "lopt" else 8)
                    for side, x in found.items()
                }
                for _ in range(2)
            ]
            times = {side: statistics.fmean(x[side] for x in rounds) for side in found}
            cells = ", ".join(f"{side} {1e3 * seconds:.1f} ms" for side, seconds in times.items())
            ratio = f"; {times['lopt'] / times['Muon']:.2f} x Muon" if "Muon" in times else ""
            print(f"{name}, {phase}: {cells}{ratio}", flush=True)


if __name__ == "__main__":
    main()
