"""`AutoSoap` from its description, in float64, for a dictionary of matrices and vectors.

Unlike the library, it takes one tensor at a time, and keeps the covariances and the momentum in the
parameters' own basis and in the gradient's own units.
"""

import numpy as np
import scipy.linalg

from tests.optimizers.soap.plain_soap import Factor, rms


class Side(Factor):
    """A block-diagonal basis, and a covariance that is diagonal in it."""

    def __init__(self, size, block):
        self.blocks = [slice(start, start + block) for start in range(0, size, block)]
        self.mask = scipy.linalg.block_diag(*[np.ones((block, block))] * len(self.blocks))
        super().__init__(size, is_rotated=block > 1)

    def diagonal_part(self, covariance):
        return self.basis * np.diag(self.basis.T @ covariance @ self.basis) @ self.basis.T

    def take_in(self, latest, share):
        self.covariance += share * (self.diagonal_part(latest) - self.covariance)

    def refresh(self, latest, share, shift):
        """`latest` is relative to the mean eigenvalue."""
        if not self.is_rotated:
            return
        level = self.eigenvalues().mean()
        self.covariance = (1 - share) * self.covariance / level + share * latest * self.mask
        keys = -np.round(4 * np.log(self.eigenvalues() + shift))
        product = self.covariance @ self.basis + shift * self.basis
        for x in self.blocks:
            self.basis[x, x] = np.linalg.qr(product[x, x][:, np.argsort(keys[x], kind="stable")]).Q
        self.covariance = self.diagonal_part(self.covariance) * level / self.eigenvalues().mean()


def covariances(sides, x):
    """The rows' covariance and the columns', each whitened by the other side."""
    return x @ sides[1].inverse() @ x.T / x.shape[1], x.T @ sides[0].inverse() @ x / len(x)


def refresh(sides, samples, share, shift):
    """`samples` are matrices, each with its weight."""
    latest = [0, 0]
    for sample, weight in samples:
        rows, columns = covariances(sides, sample)
        size = np.trace(sides[0].inverse() @ rows) / len(rows)
        latest = [latest[0] + weight * rows / size, latest[1] + weight * columns / size]
    for side, covariance in zip(sides, latest, strict=True):
        side.refresh(covariance, share, shift)


class Tensor:
    """A matrix or a vector, with the `blocks` of its sides if it is rotated."""

    def __init__(self, values, blocks=None, is_table=False, trained=0.0, is_large=False):
        self.values = np.float64(values).reshape(len(values), -1)
        self.is_vector, self.is_table, self.trained = np.ndim(values) == 1, is_table, trained
        self.is_layer, self.is_large = not (self.is_vector or is_table), is_large
        self.fan, self.first_rms = np.sqrt(self.values.size), rms(self.values)
        self.root_fan = np.sqrt(self.fan) if self.is_layer else 8
        self.sides = blocks and list(map(Side, self.values.shape, blocks))
        self.mean, self.squares = 0 * self.values, 0 * self.values
        self.count = self.size = self.shrinkage = self.noise = 0
        self.shared = self.energy = self.repetition = 0

    def agreement(self):
        return np.log(np.clip(1 + self.shared / (self.energy + 1e-20), 0, 7) + 0.15)

    def share(self, steps):
        return 1 / (1 + steps) / (1 - (steps / (1 + steps)) ** self.count)

    def uphill(self, grad, step, horizon, momentum, memory):
        """The direction after this gradient, given the steps that the averages remember."""
        if 0 < self.count < 20:
            cut = min(1, 4**self.count * rms(grad) / self.size)
            self.size, self.mean, self.squares = (
                cut * self.size,
                cut * self.mean,
                cut**2 * self.squares,
            )
            for side in self.sides or ():
                side.covariance *= cut**2
        before, self.count = self.size or rms(grad), self.count + 1
        grad = grad * min(1, 4 * before / rms(grad))
        momentum, memory = self.share(momentum), self.share(memory)
        signals = self.share(1 / np.clip(15 / horizon, 0.002, 0.3) - 1)
        self.size = np.sqrt(before**2 + memory * (rms(grad) ** 2 - before**2))
        self.shrinkage = min(self.shrinkage + np.log(self.size / before), 0) * (step > horizon / 8)
        noise = abs(np.log((rms(grad) + before / 16) / (self.size + before / 16)))
        self.noise += signals * (noise - self.noise)

        if self.sides:
            left, right = self.sides
            for side, covariance in zip(self.sides, covariances(self.sides, grad), strict=True):
                side.take_in(covariance, memory)
            level = np.sqrt(left.eigenvalues().mean() * right.eigenvalues().mean())
            squares = level * np.outer(left.relative() + 1e-6, right.relative() + 1e-6)
            tilt = np.outer(left.relative() + 0.01, right.relative() + 0.01) ** 0.16
            squares, left, right = squares * tilt, left.basis.copy(), right.basis.copy()
        else:
            self.squares += memory * (grad**2 - self.squares)
            squares, (left, right) = (
                self.squares + 1e-6 * self.squares.mean(),
                map(np.eye, grad.shape),
            )

        sample = np.s_[::5, ::5] if self.is_large else np.s_[:]
        new, old = ((left.T @ x @ right)[sample] for x in (grad, self.mean))
        self.shared += signals * (2 / momentum * np.mean(new * old / squares[sample]) - self.shared)
        self.energy += signals * (np.mean(new**2 / squares[sample]) - self.energy)
        self.repetition += 0.05 * (np.sum(new * old) / np.sum(new**2 + old**2) - self.repetition)
        self.mean += momentum * (grad - self.mean)
        period = (19 if step < 120 else 41) if self.is_large else 7
        if self.sides and (step < 4 or (step + 1) % period == 0):
            share = max(1 / self.count, period / (period + 20))
            part = max(0.5 - 5 * abs(self.repetition), 0)
            samples = (grad, 1 - part), (self.mean, part)
            refresh(self.sides, samples, share, 0.1 / self.count**2 + 1e-7)
        rotated = left.T @ (0.9 * self.mean + 0.1 * grad) @ right
        return left @ (rotated / np.sqrt(squares)) @ right.T, signals


def pooled(tensors, value):
    return (
        np.average([value(x) for x in tensors], weights=[x.fan for x in tensors]) if tensors else 0
    )


def corrections(weights, inputs):
    wanted = np.array([1, 1.5, 2, 2.5]) * (weights @ inputs)
    bounds = np.where(wanted < 0, [4, 2, 1, 6], [2.5, 2.5, 4, 4.5])
    return bounds * np.tanh(wanted / bounds)


def follow(weights, tensors, grads, num_steps):
    """Yields each step's updates by name. `grads` are by name too, with the steps first."""
    level = inflation = 0
    for step in range(len(next(iter(grads.values())))):
        horizon, left = min(num_steps, max(1000, 8 * step)), num_steps - step
        target = left / num_steps * np.sqrt(1000 / horizon)
        level = min(target, level + target / min(max(20, step / 10), 1 + left / 5))
        seen = [x for x in tensors.values() if x.count > 1]
        agreements = {name: x.agreement() for name, x in tensors.items()}
        agreement = pooled(seen, Tensor.agreement)
        noise = 1.5 * pooled(seen, lambda x: np.log(np.clip(x.noise, 0.03, 1) / 0.15))
        shrinkage = pooled(seen, lambda x: max(x.shrinkage, -1.5))
        layers = [x for x in tensors.values() if x.is_layer]
        trained_fan = np.exp(pooled([x for x in layers if x.trained == 1], lambda x: np.log(x.fan)))

        updates, product = {}, 0
        for name, x in tensors.items():
            grad = np.float64(grads[name][step]).reshape(x.values.shape)
            peers = [y for y in layers if (y.trained == 1) == (x.trained == 1)]
            size = np.exp(pooled(peers, lambda y: np.log(y.first_rms * y.root_fan)))
            unit = size / np.clip(size, 0.58, 1)
            own = rms(x.values) * x.root_fan / (size if x.is_layer else unit) + 0.08
            sparsity = -np.log(max(grad.any(1).mean(), 0.02)) / 2 * x.is_table
            inputs = [
                *(1, x.is_vector, x.is_table, sparsity),
                np.clip(np.log(own) - 0.5, -2.5, 2.5) / 1.5,
                x.is_layer * np.clip(np.log(x.fan / 48), -1.5, 1.5),
                np.clip(np.log(horizon / 400), -2.5, 4) / 1.5,
                *(1 - 2 * left / num_steps, x.trained, x.trained == 0.5),
                2 * (agreements[name] - agreement) * (x.count > 1),
                *(1.5 * agreement, noise, 2 * inflation - 0.5, 2 * x.trained * inflation),
                -3 * shrinkage * max(inflation, 0) ** 2,
            ]
            trust = np.clip((0.3 - x.repetition) / 0.1, 0, 1)
            rate, momentum, memory, decay = np.exp(trust * corrections(weights, inputs))
            rate *= 0.079 * unit / x.root_fan * own**0.75 * np.exp(0.6 * sparsity - 0.3 * noise)
            rate *= min(15 / trained_fan, np.exp(-1.5)) ** x.trained
            force = inputs[-1]
            if all(y.trained == 1 for y in layers):
                force += max(inflation, 0) * (0.3 + 9 * max(agreement, 0))
            rate *= np.exp(-x.trained * min(force, 4))
            rate *= np.exp(2 * np.clip((x.repetition - 0.35) / 0.1, 0, 1) * (x.trained == 0))
            decay *= 0.6 * (x.trained == 0) * (not x.is_vector) / np.sqrt(1000 * horizon)
            decay *= np.clip((0.2 - x.repetition) / 0.1, 0, 1)
            decay *= np.clip((x.shared / (x.energy + 1e-20) + 0.55) / 0.2, 0, 1)
            memory = min(15 * memory, 15 + horizon / 4)
            momentum = min(6 * momentum * (horizon / 400) ** 0.4, memory, left / 2)
            uphill, signals = x.uphill(grad, step, horizon, momentum, memory)
            updates[name] = -level * rate * uphill - min(level * decay, 0.2) * x.values
            product += np.sum(grad * x.values)
            x.values = x.values + updates[name]
        inflation += signals * (-np.sign(product) - inflation)
        yield {name: x.reshape(grads[name].shape[1:]) for name, x in updates.items()}
