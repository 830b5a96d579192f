"""What the devices send each other in a step, read from the compiled step."""

import math
import re

_COLLECTIVE = re.compile(
    r"= (.*) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def exchanged_bytes(compiled):
    """The size of each collective's result."""
    return [
        sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
            for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
        )
        for result in _COLLECTIVE.findall(compiled.as_text())
    ]
