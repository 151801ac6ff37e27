"""Macros that make every base with any one suffix an aggregate in plain SQL."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator

from ..duck import catalog
from ..duck.quoting import commas, ident, literal
from . import factory, oneoff, registry
from .factory import Chain

# Short bodies keep `load` quick: DuckDB parses and binds each macro as it is created.
HELPERS = {
    "__ubik_apply": f"(spec, items) AS {oneoff.expression('spec', 'items')}",
    "__ubik_typed": f"(result, spec, items) AS {oneoff.typed_result('result', 'spec', 'items')}",
}


MOST_ARGUMENTS = 8  # each number of them is an overload, which `load` pays for


def chains(bases: Iterable[str] | None = None) -> Iterator[tuple[str, Chain]]:
    """Yield the name and the chain of each macro for these bases, or for all. A name that DuckDB has takes a prefix."""
    for base in registry.names() if bases is None else bases:
        for name, chain in _spellings(base):
            yield f"ubik_{name}" if name.lower() in catalog.functions() else name, chain


def _spellings(name: str) -> Iterator[tuple[str, Chain]]:
    base = registry.find(name)
    assert base
    if not base.duckdb_equal or registry.is_clickhouses(name):
        yield name, Chain(base)
    if name != "count_star":
        yield from ((name + suffix, Chain(base, (suffix,))) for suffix in factory.SUFFIXES)


def definition(chain: Chain) -> str:
    """Return what follows a macro's name: an overload for each number of arguments."""
    by_length: dict[int, list[list[bool]]] = {}
    for reading in factory.readings(chain):
        roles = reading.roles(parameters_in_front=False)
        is_too_long = len(roles) > MOST_ARGUMENTS and chain.base.version is None
        if not is_too_long and (roles or chain.suffixes[-1:] in (("State",), ("OrNull",), ("OrDefault",))):
            by_length.setdefault(len(roles), []).append(roles)
    return commas(_overload(chain, min(ways, key=sum), len(set(map(tuple, ways))) > 1) for ways in by_length.values())


def _overload(chain: Chain, roles: list[bool], ambiguous: bool) -> str:
    names = [f"__x{i}" for i in range(len(roles))]
    described = {"name": chain.name} | ({"ambiguous": True} if ambiguous else {})
    spec = literal(json.dumps(described))
    if any(roles):
        constants = commas(f"'{i}', {name}" for i, name in enumerate(names) if roles[i])
        spec = f"json_merge_patch({spec}, json_object('constants', json_object({constants})))::VARCHAR"
    items = f"list(row({commas(['true'], names)}))"
    body = f"__ubik_apply({spec}, {items})"
    if not chain.suffixes and chain.base.duckdb_equal:
        body = f"{ident(chain.base.name)}({commas(names)})"
    elif oneoff.filters_only(chain):
        body = (
            f"__ubik_typed({ident(chain.base.name)}({commas(names[:-1])}) FILTER (WHERE {names[-1]}), {spec}, {items})"
        )
    return f"({commas(names)}) AS {body}"
