"""One pattern names the same leaves in every setting that takes one."""

import jax.numpy as jnp
import pytest

from lopt._internal.paths import match_path
from lopt.estimators.sigma import sigma_at
from lopt.features.axes import leaf_layouts


@pytest.mark.parametrize(
    ("pattern", "named", "others"),
    [
        ("layers.1", ["layers[1].weight", "['layers'][1]"], ["layers[10].weight", "a.layers[1]"]),
        ("layers[1]", ["layers[1].weight", "layers.1.weight"], ["layers[10].weight"]),
        ("*[1]*", ["layers[1].weight", "[1]"], ["layers[10].weight", "layers[21].weight"]),
        ("layers.*.bias", ["layers[0].bias", "layers[3].norm.bias"], ["layers[0].bias2"]),
        ("*experts*", ["moe_experts_in", "['experts']['kernel']"], ["expert"]),
        ("*['kernel']", ["['a']['kernel']", "['kernel']", "a.kernel.value"], ["['a_kernel']"]),
        ("['Dense_*']", ["['Dense_0']['bias']", "Dense_12"], ["['a']['Dense_0']"]),
        ("a+b", ["['a+b']"], ["aab"]),
        ("*", ["", "a[0]"], []),
    ],
)
def test_what_a_pattern_names(pattern, named, others):
    assert [path for path in named + others if match_path(path, [pattern])] == named


def test_the_most_specific_pattern_counts_however_it_is_spelt():
    patterns = ["mlp.layers.2", "['mlp']['layers']", "*"]
    paths = ["mlp.layers[2].bias", "mlp.layers[0].bias", "rate"]
    assert [match_path(path, patterns) for path in paths] == patterns


@pytest.mark.parametrize("pattern", ["net.1", "['net'][1]", "*.1", "n*[1]"])
def test_sigma_and_axes_agree(pattern):
    tree = {"net": [jnp.zeros((2, 3)), jnp.zeros((2, 3))]}
    sigmas = sigma_at({pattern: 2.0, "*": 1.0}, tree, tree, jnp.int32(0))
    layouts = leaf_layouts(tree, {pattern: "sr", "*": "rc"})
    assert [float(x[0, 0]) for x in sigmas["net"]] == [1, 2]
    assert [layout.letters for layout in layouts.values()] == ["rc", "sr"]
