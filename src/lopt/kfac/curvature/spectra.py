"""Finds the eigenvectors and eigenvalues of Kronecker factors, however their rows are scaled.

An input in large units, or one that is far from zero, gives a factor whose eigenvalues span more
orders of magnitude than float32 has digits. The small ones decide the error bars. So the factors
are summed in float64, and decomposed here on the host. Only the result is rounded, which costs each
eigenvalue the same share of itself.
"""

import numpy as np

# Up to this ratio of a factor's diagonal entries, plain `eigh` resolves all that matters.
_EVEN_RANGE = 1e4


def decompose(factor: np.ndarray, precision: float) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues, and the eigenvectors as columns, of a matrix Σ x xᵀ in float64.

    `precision` is the relative error of its entries. An eigenvalue that such errors could explain
    is zero. The matrix may be singular, as a softmax's factor is, and its rounding would otherwise
    be multiplied by the other factor's largest eigenvalue.
    """
    diagonal = np.diagonal(factor)
    used = diagonal[diagonal > 0]
    if not used.size or used.max() <= _EVEN_RANGE * used.min():
        values, vectors = np.linalg.eigh(factor)
        return np.where(values > 4 * precision * (diagonal @ vectors**2), values, 0), vectors
    # The matrix of correlations has no units. It gives a root of the factor, whose singular values
    # span only half as many orders of magnitude.
    sizes = np.sqrt(diagonal)
    divisors = np.where(sizes > 0, sizes, 1)
    values, vectors = decompose(factor / np.outer(divisors, divisors), precision)
    vectors, singular_values, _ = np.linalg.svd(sizes[:, None] * vectors * np.sqrt(values)[None])
    return singular_values**2, vectors
