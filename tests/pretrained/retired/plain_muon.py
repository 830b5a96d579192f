"""`MuonController` from its description, in float64, with an SVD where it iterates on matrices."""

import numpy as np


def rms(x):
    return np.sqrt(np.mean(x**2))


def newton_schulz(matrix):
    u, values, vt = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return u * values @ vt


def base_rate(param, step, num_steps):
    schedule = min((step + 1) / 5, 1) * max(num_steps - step, 1) / num_steps
    return 0.02 * np.sqrt(0.1 * (rms(param) + 0.01)) * schedule


def starting_rule(param, grads, num_steps):
    """The updates of one vector or matrix."""
    first = second = 0
    for step, grad in enumerate(grads):
        first, second = 0.9 * first + 0.1 * grad, 0.99 * second + 0.01 * grad**2
        if param.ndim == 2:
            uphill = newton_schulz(first / rms(first) + 0.2 * grad / rms(grad))
        else:
            uphill = first / (1 - 0.9 ** (step + 1)) / np.sqrt(second / (1 - 0.99 ** (step + 1)))
        update = -base_rate(param, step, num_steps) * uphill / rms(uphill)
        param = param + update
        yield update


def learned_rule(weights, param, grads, num_steps):
    """The same under any weights. A side that keeps only a diagonal has it in a square here."""
    is_matrix, (short, long) = param.ndim == 2, sorted((1, *param.shape)[-2:])
    dense = [size == short or short**2 + long**2 + 4 <= 3 * param.size for size in param.shape]
    factors = [np.eye(size) for size in param.shape]
    first, second, peak, readings = np.zeros_like(param), 0, 0, np.array([0, 1, 0.7])
    for step, raw in enumerate(grads):
        done = min(step, num_steps - 1) / num_steps
        inputs = [
            *(2, 0 if is_matrix else 1.5, 2 * done - 1, 2 * np.exp(-20 * done), 2 * done**6),
            np.log(np.clip(num_steps, 100, 3000) / 500),
            np.log(np.clip(short, 4, 64) / 24) if is_matrix else 0,
            np.log(np.clip(long, 8, 128) / 48),
            np.clip(np.log((rms(param) + 0.01) / 0.15), -2, 2.5),
            np.clip(8 * readings[0], -1.5, 1.5),
            np.clip(0.7 * np.log(readings[1] + 1e-3) + 0.7, -2, 1),
            np.clip(6 * (readings[2] - 0.7), -1.5, 1.5),
        ]
        rate, momentum, memory, mix, *strengths = weights @ inputs
        rate += weights[0, 5] * np.log(max(num_steps / 3000, 1)) / 2
        decay, forget = 1 / (1 + np.exp(-momentum) / 9), 1 / (1 + 99 * np.exp(memory))

        grad = factors[0] @ raw @ factors[1].T if is_matrix else raw
        unit, concentration = grad / rms(grad), 0.7
        cosine = np.mean(unit * first) / rms(first) if step else 0
        first = decay * first + (1 - decay) * grad
        mixed = first / rms(first) + (0.2 * is_matrix + mix / 4) * unit
        if is_matrix:
            uphill = factors[0].T @ newton_schulz(mixed) @ factors[1]
            for side, x in enumerate([unit, unit.T]):
                k = np.expm1(np.clip(strengths[0 if dense[side] else 1], 0, 4))
                k *= np.clip((0.5 - readings[0]) / 0.2, 0, 1)
                factors[side] = _move(factors[side], x, k, 3 * forget / (1 + k), dense[side])
            squares = np.linalg.svd(unit, compute_uv=False) ** 2
            concentration = np.log(np.mean(squares**2) / np.mean(squares) ** 2) / np.log(short)
        else:
            second = (1 - forget) * second + forget * grad**2
            uphill = mixed / np.sqrt(second)
        peak = max(peak, rms(raw))
        readings += 0.05 * (np.array([cosine, rms(raw) / peak, concentration]) - readings)
        update = -base_rate(param, step, num_steps) * np.exp(rate) * uphill / rms(uphill)
        param = param + update
        yield update


def _move(factor, x, strength, step, dense):
    pull, identity = strength * x @ x.T / x.shape[1], np.eye(len(x))
    if dense:
        step /= 1 + step * (1 + np.linalg.norm(pull))
        return factor + step * (identity - factor - pull @ factor)
    return np.diag((np.diag(factor) + step) / (1 + step * (1 + np.diag(pull))))
