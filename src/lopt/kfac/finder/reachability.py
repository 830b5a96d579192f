"""Which values of a graph are computed from which, through any number of steps and scans."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from lopt.kfac.finder.graph import GraphNode, GraphValue, TracedGraph

Edges = Mapping[GraphValue, Sequence[GraphValue]]


def all_nodes(graph: TracedGraph) -> Iterable[GraphNode]:
    """A graph's operations, and those in the bodies of its scans."""
    for node in graph.nodes:
        yield node
        if node.body is not None:
            yield from all_nodes(node.body)


def find_edges(nodes: Sequence[GraphNode]) -> tuple[Edges, Edges]:
    """For each value, those that are computed from it; and those that it is computed from."""
    pairs = []
    for node in nodes:
        if node.body is None:
            pairs += [(source, result) for source in node.inputs for result in node.outputs]
            continue
        constants, carries = node.scan_counts()
        pairs += zip(node.inputs, node.body.inputs, strict=True)
        pairs += zip(node.body.outputs, node.outputs, strict=True)
        pairs += zip(node.body.outputs[:carries], node.body.inputs[constants:], strict=False)
    forward, backward = defaultdict(list), defaultdict(list)
    for source, result in pairs:
        forward[source].append(result)
        backward[result].append(source)
    return forward, backward


def reachable(
    starts: Iterable[GraphValue], edges: Edges, stop_at: Collection[GraphValue] = ()
) -> set[GraphValue]:
    """`starts`, and every value that the edges lead to from them without going past `stop_at`."""
    found = set(starts)
    pending = list(found)
    while pending:
        value = pending.pop()
        new = set() if value in stop_at else set(edges[value]) - found
        found |= new
        pending += new
    return found
