"""A wide last layer's curvature is that of the plain backward passes, for far less arithmetic."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lopt
from lopt.kfac.curvature import heads, streaming
from tests.kfac.curvature.helpers import assert_close
from tests.kfac.curvature.models import KEY, normal, tokens

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.heavy]


def test_a_softmax_layer_has_its_closed_form():
    x, w, v = normal(9, 3), normal(3, 70), normal(3, 70, seed=1)
    found = lopt.kfac.estimate(w, predict=lambda w, x, key: lopt.Categorical(x @ w), batches=[x])
    p = np.asarray(jax.nn.softmax(x @ w))
    assert_close(found.multiply(v), x.T @ x / 9 @ v @ (np.diag(p.sum(0)) - p.T @ p) / 9)


@pytest.mark.parametrize(
    ("positions", "options"),
    [((), {"correct_eigenvalues": True}), ((3,), {}), ((3,), {"sharing": "reduce"})],
)
def test_it_equals_the_backward_passes(positions, options, monkeypatch):
    params = [normal(3, 4), normal(4, 6), normal(6)]
    batch = normal(5, *positions, 3), tokens(5, *positions, size=6), normal(5, *positions) > -1

    def multiply(wide):
        def predict(p, batch, key):
            """The positions are mixed after the head, and its outputs are bent."""
            logits = jnp.tanh(batch[0] @ p[0]) @ p[1]
            logits += jnp.broadcast_to(p[2], logits.shape)
            logits = jnp.cumsum(2 * jnp.tanh(logits), 1)
            return lopt.Categorical(logits, batch[1], weight=batch[2])

        monkeypatch.setattr(heads, "_WIDE", wide)
        found = lopt.kfac.estimate(params, predict=predict, batches=[batch], **options)
        return found.multiply(params)

    expected, made = multiply(100), []
    monkeypatch.setattr(streaming, "Head", lambda *x: made.append(x) or heads.Head(*x))
    assert_close(multiply(2), expected)
    assert made


def test_no_pass_makes_a_product_of_the_classes_with_themselves():
    w, x = normal(3, 70), normal(9, 3)
    plan, predict = (None, 4096, False, "expand"), lambda w, x, key: lopt.Categorical(x @ w)
    job = streaming._Job(w, w, predict, "fisher_exact", plan, False)
    program = streaming._measure.lower(job, x, KEY, None).as_text()
    assert "dot_general" in program and not re.search(r"dot_general.*-> tensor<1x70x70", program)
