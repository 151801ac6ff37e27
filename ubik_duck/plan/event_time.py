"""Gives each stream its event time. A node that wants to go by a timestamp claims it, and the first claim wins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from . import tracing
from .lineage import Lineage
from .node import Block, Claim, Context, Node, Time


def claim(context: Context, *times: Time) -> tuple[Claim, ...] | None:
    """Return the event times that the streams need for a watermark to follow each of these, or None if none can."""
    claims: list[Claim] = []
    for time in times:
        wanted = Claim("", time.block.lineage(time.expression), (time.block,), time.expression)
        if (found := _of_streams(wanted, set())) is None:
            return None
        claims += found
    granted = dict(context.times)
    return (
        tuple(claims) if all(granted.setdefault(each.stream, each).lineage == each.lineage for each in claims) else None
    )


class Timekeeper:
    """Grants the claims of each node that is built, so that the rules for the next ones know of them."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def note(self, block: Block) -> Block:
        """Take note of a block's input, and return the block."""
        claims = {each.stream: each for each in reversed(block.input.claims)}
        self.context = replace(self.context, times=claims | dict(self.context.times))
        return block

    def granted_to(self, nodes: Sequence[Node]) -> Context:
        """Return the context without the claims of nodes that were tried and are not in the plan."""
        claimed = {each.stream for node in nodes for each in node.claims}
        return replace(self.context, times={key: each for key, each in self.context.times.items() if key in claimed})


def _of_streams(wanted: Claim, seen: set[tuple[Node, Lineage]]) -> list[Claim] | None:
    """Follow a claim from the start of its path down to the scans."""
    node = wanted.path[0].input
    own, arrivals = node.properties, node.properties.arrivals
    if own.changes or own.time.usable is not None:
        return [] if not own.changes and own.time.holds_for(wanted.lineage) else None
    if (node, wanted.lineage) in seen:
        return []
    seen.add((node, wanted.lineage))
    if not node.reads:
        return [replace(wanted, stream=arrivals.stream)] if arrivals and arrivals.stream is not None else []
    found = [_of_streams(_through(wanted, node, block), seen) for block in node.reads]
    claims = [each for some in found for each in some or ()]
    # A union in the driver has admitted its rows by one time for each source row.
    is_admitted = len(node.reads) > 1 and not (arrivals and arrivals.on_workers)
    return None if None in found or (is_admitted and any(map(tracing.fans_out, claims))) else claims


def _through(wanted: Claim, node: Node, block: Block) -> Claim:
    """Return the claim on one of a node's inputs. Only a union gives its columns another lineage than that input's."""
    lineage = wanted.lineage
    if len(node.reads) > 1:
        paired = zip(node.properties.columns, block.items, strict=True)
        lineage = lineage.substituted({column.lineage: block.lineage(item.this) for column, item in paired})
    return replace(wanted, lineage=lineage, path=(block, *wanted.path))
