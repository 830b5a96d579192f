"""Finds which axis holds the examples, wherever a parameter is used.

It compares with a trace at twice the batch size, since another axis may happen to be as long as the
batch.

A scale or a shift may be combined with something else before it meets the examples: `1 + scale`,
or BatchNorm's `scale / deviation`. That result is then followed as if it were a parameter, as far
as the sites that do have a batch axis.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lopt.kfac.finder.flow import DataFlow
from lopt.kfac.finder.parameter_roles import ELEMENTWISE_KINDS, ElementwiseSite
from lopt.kfac.finder.products import NoBlockError, ProductSite
from lopt.kfac.finder.uses import ParameterUsage, ParameterUse

_Site = ProductSite | ElementwiseSite
_NO_BATCH = "it is combined with something that has no batch axis"


class BatchedSite(NamedTuple):
    """A site, with the `axis` of its rows that is the batch.

    If it has none, `downstream` are the sites at which its result is used.
    """

    site: _Site
    axis: int = 0
    downstream: Sequence["BatchedSite"] = ()

    def uses(self) -> Iterator[ParameterUse]:
        yield self.site.use
        for later in self.downstream:
            yield from later.uses()


def find_batch(
    sites: Sequence[_Site], doubled: Sequence[_Site], flows: Sequence[DataFlow], batch_size: int
) -> list[BatchedSite]:
    """For each site, finds the axis of its rows that grows when the batch is doubled.

    `doubled` are the same sites at twice `batch_size`, and `flows` are those of the two traces. It
    raises `NoBlockError` unless exactly one axis grows, and that axis holds the batch alone.
    """
    if [len(site.rows) for site in sites] != [len(site.rows) for site in doubled]:
        raise NoBlockError("its uses change with the batch size")
    found = []
    for site, doubled_site in zip(sites, doubled, strict=True):
        grown = [i for i, size in enumerate(site.rows) if size != doubled_site.rows[i]]
        if not grown:
            next_sites = _downstream_sites(site, flows[0])
            next_doubled = _downstream_sites(doubled_site, flows[1])
            downstream = find_batch(next_sites, next_doubled, flows, batch_size)
            found.append(BatchedSite(site, downstream=downstream))
        elif len(grown) > 1 or site.rows[grown[0]] != batch_size:
            raise NoBlockError("where it is used, the batch is not one axis of its own")
        else:
            found.append(BatchedSite(site, grown[0]))
    return found


def _downstream_sites(site: _Site, flow: DataFlow) -> list[_Site]:
    """The sites at which the result of an elementwise use is itself a scale or a shift."""
    if not isinstance(site, ElementwiseSite):
        raise NoBlockError(_NO_BATCH)
    usage = ParameterUsage(flow, {site.use.node.outputs[0]: site.use.loops})
    uses = [use for found in usage.uses.values() for use in found]
    if usage.obstacles or not uses or any(use.kind not in ELEMENTWISE_KINDS for use in uses):
        raise NoBlockError(_NO_BATCH)
    return [ElementwiseSite.of(use) for use in uses]
