"""An Avro schema as a tree, and as the plainer schema that the same bytes are decoded by."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...duck.quoting import unique

_PRIMITIVES = ("null", "boolean", "int", "long", "float", "double", "bytes", "string")
RECURSION = "recursion"  # the kind of a record where it occurs within itself


@dataclass(frozen=True, eq=False)
class Node:
    """A type within an Avro schema."""

    kind: str  # a primitive, fixed, enum, record, array, map, union or RECURSION
    name: str = ""  # in full
    members: tuple[tuple[str, Node], ...] = ()  # fields, branches, or the one kind of item
    attributes: Mapping[str, Any] = field(default_factory=dict, repr=False)  # for RECURSION, all named types
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of a record's fields

    def holds(self, *kinds: str) -> bool:
        return self.kind in kinds or any(member.holds(*kinds) for _, member in self.members)

    @property
    def item(self) -> Node:
        return self.members[0][1]

    @property
    def label(self) -> str:
        """Its name as a branch of a union."""
        return self.name.rpartition(".")[2] or self.kind

    @property
    def branches(self) -> list[tuple[str, Node]]:
        """A union's branches other than null."""
        return [(name, branch) for name, branch in self.members if branch.kind != "null"]


def parse(texts: Sequence[str]) -> Node:
    """Return the last schema, which may use the names that those before it define. Raises ValueError if it is none."""
    named: dict[str, Node] = {}
    try:
        return [_node(json.loads(text), "", named) for text in texts][-1]
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is malformed at {error}") from None


def _node(schema: Any, namespace: str, named: dict[str, Node]) -> Node:
    if isinstance(schema, list):
        branches = [_node(branch, namespace, named) for branch in schema]
        labels = unique([each.label for each in branches])
        return Node("union", members=tuple(zip(labels, branches, strict=True)))
    if isinstance(schema, str):
        return Node(schema) if schema in _PRIMITIVES else named.get(f"{namespace}.{schema}") or named[schema]
    kind = schema["type"]
    if kind in _PRIMITIVES:
        return Node(kind, attributes=schema)
    if kind in ("array", "map"):
        item = _node(schema["items" if kind == "array" else "values"], namespace, named)
        return Node(kind, members=(("item", item),))
    if kind not in ("record", "error", "enum", "fixed"):
        return _node(kind, namespace, named)
    name, namespace = schema["name"], schema.get("namespace", namespace)
    name = f"{namespace}.{name}" if namespace and "." not in name else name
    if kind in ("enum", "fixed"):
        named[name] = Node(kind, name, attributes=schema)
    else:
        named[name], inner = Node(RECURSION, name, attributes=named), name.rpartition(".")[0]
        fields = tuple((each["name"], _node(each["type"], inner, named)) for each in schema["fields"])
        aliases = {each["name"]: [alias.lower() for alias in each.get("aliases") or ()] for each in schema["fields"]}
        named[name] = Node("record", name, fields, aliases=aliases)
    return named[name]


def plain(root: Node, primitives: Mapping[str, str]) -> Any:
    """Return a schema for the same bytes that has no logical type, and some primitives in the place of others.

    Where a union has several branches besides null, each is a record of one field, so a value tells its branch.
    """
    names: Iterator[str] = (f"t{number}" for number in itertools.count())

    def record(name: str, members: Sequence[tuple[str, Node]], enclosing: Mapping[str, str]) -> Any:
        fields = [{"name": label, "type": spelled(member, enclosing)} for label, member in members]
        return {"type": "record", "name": name, "fields": fields}

    def spelled(node: Node, enclosing: Mapping[str, str]) -> Any:
        match node.kind:
            case "record":
                return record(name := next(names), node.members, {**enclosing, node.name: name})
            case "union" if len(node.branches) > 1:
                return [
                    "null" if branch.kind == "null" else record(next(names), [(label, branch)], enclosing)
                    for label, branch in node.members
                ]
            case "union":
                return [spelled(branch, enclosing) for _, branch in node.members]
            case "array":
                return {"type": "array", "items": spelled(node.item, enclosing)}
            case "map":
                return {"type": "map", "values": spelled(node.item, enclosing)}
            case "enum":
                return {"type": "enum", "name": next(names), "symbols": node.attributes.get("symbols")}
            case "fixed":
                return {"type": "fixed", "name": next(names), "size": node.attributes.get("size")}
            case kind if kind == RECURSION:
                return enclosing.get(node.name) or spelled(node.attributes[node.name], enclosing)
        return primitives.get(node.kind, node.kind)

    return spelled(root, {})
