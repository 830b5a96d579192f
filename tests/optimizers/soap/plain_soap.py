"""SOAP and `SoapController` from their descriptions, for one matrix or vector, in float64.

Unlike the library, it keeps the covariances and the momentum in the parameters' own basis, and in
the gradient's own units.
"""

import numpy as np


def rms(x):
    return np.sqrt(np.mean(x**2))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Factor:
    """One side's covariance, and an estimate of its eigenvectors."""

    def __init__(self, size, is_rotated):
        self.covariance, self.basis, self.is_rotated = (
            np.zeros((size, size)),
            np.eye(size),
            is_rotated,
        )

    def eigenvalues(self):
        return np.diag(self.basis.T @ self.covariance @ self.basis)

    def relative(self):
        values = self.eigenvalues()
        return values / values.mean() if values.any() else np.ones(len(values))

    def inverse(self):
        return self.basis / (self.relative() + 1e-3) @ self.basis.T

    def refresh(self, step, period):
        """Takes a step of orthogonal iteration, and returns the squares of the change of basis."""
        old = self.basis
        if self.is_rotated and (step < 4 or (step + 1) % period == 0):
            shift = 0.1 / (step + 1) ** 2 + 1e-7
            order = np.argsort(-np.round(4 * np.log(self.relative() + shift)), kind="stable")
            scaled = self.covariance / self.eigenvalues().mean()
            self.basis = np.linalg.qr((scaled @ old + shift * old)[:, order]).Q
            self.covariance -= 2 * self.basis * np.minimum(self.eigenvalues(), 0) @ self.basis.T
        return (self.basis.T @ old) ** 2


def correlation(latest, earlier):
    return np.sum(latest * earlier) / np.sum(latest**2 + earlier**2)


def average_covariances(left, right, grad, share, stands_for=1):
    rows, columns = grad.shape
    latest = grad @ right.inverse() @ grad.T / columns, grad.T @ left.inverse() @ grad / rows
    for factor, covariance in zip((left, right), latest, strict=True):
        diagonal = factor.basis * np.diag(factor.basis.T @ covariance @ factor.basis)
        covariance = stands_for * covariance + (1 - stands_for) * diagonal @ factor.basis.T
        factor.covariance += share * (covariance - factor.covariance)


def soap(grads, b1=0.9, b2=0.98, period=10, max_side=1024):
    """The directions of one matrix."""
    left, right = (Factor(size, size <= max_side) for size in grads.shape[1:])
    mean = squares = 0
    for step, grad in enumerate(grads):
        mean = b1 * mean + (1 - b1) * grad
        squares = b2 * squares + (1 - b2) * (left.basis.T @ grad @ right.basis) ** 2
        rotated = left.basis.T @ mean @ right.basis / (1 - b1 ** (step + 1))
        adam = rotated / (np.sqrt(squares / (1 - b2 ** (step + 1))) + 1e-8)
        yield left.basis @ adam @ right.basis.T
        average_covariances(left, right, grad, 1 - b2)
        squares = left.refresh(step, period) @ squares @ right.refresh(step, period).T


def controller(weights, param, grads, num_steps, is_table=False, is_large=False):
    """The updates of one matrix or vector. No gradient may be zero, nor the first a spike."""
    is_matrix, (short, long) = param.ndim == 2, sorted((1, *param.shape)[-2:])
    left, right = Factor(len(param), not is_table), Factor(param.shape[-1], True)
    mean, squares, recent, peak, knobs = np.zeros_like(param), 0, 0, 0, np.zeros(6)
    agreement, repetition, density, evenness, long_agreement, past_rate = 0, 0, 1, 0.7, 0, 0
    sample = (slice(None, None, 5 if is_large else 1),) * param.ndim
    for step, grad in enumerate(grads):
        count, steps_left, scale = step + 1, max(num_steps - step, 1), rms(param) + 0.01
        done = 1 - steps_left / num_steps
        inputs = [
            *(2, 0 if is_matrix else 1.5, 2 * is_table),
            np.log(np.clip(short, 4, 160) / 24) if is_matrix else 0,
            np.log(np.clip(long, 8, 256) / 48),
            *(2 * done - 1, 2 * np.exp(-20 * done), 2 * done**6),
            np.log(np.clip(num_steps, 100, 3000) / 500),
            np.clip(np.log(scale / 0.15), -2, 2.5),
            np.clip(0.35 * np.log(recent / peak**2 + 1e-6) + 0.7, -2, 1) if step else -2,
            *(2 * x / (abs(x) + 0.04) for x in (agreement, long_agreement)),
            np.clip(-1.5 * np.log(density + 1e-6), 0, 6),
            np.clip(5 * (evenness - 0.7), -2, 2) if is_matrix else 0,
            0.5 * past_rate,
        ]
        wanted = weights @ inputs
        bounds = np.where(wanted > 0, [2, 1, 4.5, 3, 2, 3], [1.5, 2.5, 1.5, 3, 2, 3])
        squashed = bounds * np.tanh(wanted / bounds)
        stuck = np.interp(repetition, [0.35, 0.45], [0, 1])
        trusted = squashed * min(np.interp(agreement, [0.15, 0.3], [1, 0]), 1 - stuck)
        trusted[0] = (1 - stuck) * max(trusted[0], squashed[0]) + 2 * stuck
        knobs = knobs + max(1 / count, 0.05) * (trusted - knobs)
        rate, momentum, memory, mix, power, damping = knobs

        grad = grad * min(1, 4 * np.sqrt(recent) / rms(grad)) if step else grad
        peak = max(peak, rms(grad))
        recent += 0.1 / (1 - 0.9**count) * (rms(grad) ** 2 - recent)
        b2 = sigmoid(np.log(19) + memory)
        b1 = min(sigmoid(np.log(9) + momentum), b2, steps_left / (steps_left + 2))
        earlier, mean = mean, mean + (1 - b1) / (1 - b1**count) * (grad - mean)
        mixed = mean + sigmoid(mix - np.log(9)) * (grad - mean)
        share, damping = (1 - b2) / (1 - b2**count), 1e-6 * np.exp(2 * damping)

        if is_matrix:
            spacing = (2 if step < 120 else 4) if is_large else 1
            average_covariances(left, right, grad, share, spacing * (step % spacing == 0))
            level = np.sqrt(left.eigenvalues().mean() * right.eigenvalues().mean())
            roots = [np.sqrt(side.relative() + damping) for side in (left, right)]
            root = np.outer(*roots) * np.sqrt(level)
            turned, earlier, mixed = (
                left.basis.T @ x @ right.basis for x in (grad, earlier, mixed)
            )
            tilt = np.outer(left.relative() + 0.01, right.relative() + 0.01) ** (power / 16)
            uphill = left.basis @ (tilt * mixed / root) @ right.basis.T
            evenness += 0.05 * ((roots[0].mean() + roots[1].mean()) / 2 - evenness)
            left.refresh(step, 10 * spacing), right.refresh(step, 10 * spacing)
        else:
            squares = squares + share * (grad**2 - squares)
            root = np.sqrt(squares + damping * squares.mean())
            turned, uphill = grad, mixed / root

        latest = correlation((turned / root)[sample], (earlier / root)[sample])
        repetition += 0.05 * (correlation(turned[sample], earlier[sample]) - repetition)
        agreement += 0.05 * (latest - agreement)
        density += 0.05 * (np.mean(grad[sample] != 0) - density)
        long_agreement += min(15 / num_steps, 0.05) * (latest - long_agreement)
        past_rate += min(15 / num_steps, 0.05) * (rate - past_rate)

        schedule = min(count / 20, 1) * (1 - done) * np.sqrt(1000 / num_steps)
        update = -0.028 * np.sqrt(scale) * schedule * np.exp(rate) * uphill
        param = param + update
        yield update
