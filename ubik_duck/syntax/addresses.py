"""Paths and addresses in FROM, bare or in read_csv and its kin. Each is a stream."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import duckdb
from sqlglot import exp

from ..duck.engine import scratch, value
from ..duck.quoting import commas, fold, ident, literal
from ..errors import UbikError, unsupported
from . import tree
from .parse import parse
from .tree import Expr

_PATH = re.compile(r"[/*]|\.(csv|tsv|txt|log|json|jsonl|ndjson|parquet|avro)(\.(gz|zst))?$", re.IGNORECASE)
_FORMATS = {
    **dict.fromkeys(("read_csv", "read_csv_auto"), "csv"),
    **dict.fromkeys(("read_json", "read_json_auto", "read_ndjson", "read_ndjson_auto"), None),  # as the content tells
    **dict.fromkeys(("read_parquet", "parquet_scan"), "parquet"),
}
_CSV_SETTINGS = {"sep": "delim", "column_names": "names", "date_format": "dateformat"} | {
    name: name
    for name in "header delim quote escape comment skip names encoding dateformat timestampformat decimal_separator".split()  # noqa: SIM905
}
_TYPES = ("columns", "types", "dtypes", "column_types")
_NEEDLESS = ("sample_size", "maximum_object_size", "maximum_sample_files", "compression", "format", "parallel")
_ALWAYS_ON = ("auto_detect", "hive_partitioning", "union_by_name")


@dataclass(frozen=True)
class Address:
    path: str
    options: dict[str, Any] = field(default_factory=dict)  # a stream's
    is_bare: bool = False  # it is in no function

    @property
    def key(self) -> str:
        """Its key among a job's streams. No name has such quotes."""
        settings = {name: setting for name, setting in self.options.items() if name != "format"}
        return literal(self.path) + (f" {json.dumps(settings, sort_keys=True)}" if settings else "")


def in_query(query: Expr, names: Collection[str]) -> list[Address]:
    """Return the addresses that a query reads. A path that is among the `names` of tables and streams is none."""
    return [address for _, found in _tables(query, names) for address in found]


def name_streams(query: Expr, keys: Collection[str]) -> None:
    """Put a table that names a stream in the place of each address which has one of these keys.

    A name with a schema is a stream of its own too, if it has such a key. Otherwise its schema is ignored.
    """
    for table, key in qualified(query):
        if key in keys:
            if not table.alias and not isinstance(table.parent, exp.Anonymous):
                table.set("alias", tree.table_alias(table.name))
            table.set("db", None)
            table.set("catalog", None)
            _point(table, key)
    for table, found in list(_tables(query, ())):
        if not all(address.key in keys for address in found):
            continue
        if not table.alias and not isinstance(table.parent, exp.Anonymous):  # whose text has the alias
            stem = table.name.rpartition("/")[2].partition(".")[0]
            table.set("alias", tree.table_alias(tree.function_name(table.this) or stem or table.name))
        listed = _arguments(table.this).get("columns") if tree.function_name(table.this) else None
        if len(found) == 1 and not listed:
            _point(table, found[0].key)
            continue
        rows = parse(
            " UNION ALL BY NAME ".join([f"SELECT {commas(map(ident, listed or ())) or '*'} FROM t"] * len(found))
        )
        for each, address in zip(list(rows.find_all(exp.Table, bfs=False)), found, strict=True):
            _point(each, address.key)
        table.replace(exp.Subquery(this=rows, alias=table.args.get("alias"), joins=table.args.get("joins")))


def qualified(query: Expr) -> list[tuple[exp.Table, str]]:
    """Return the tables that are named with a schema, each with its whole name as SQL."""
    tables = (each for each in query.find_all(exp.Table) if each.db and fold(each.db) != "recurring")
    return [(each, ".".join(ident(fold(part.name)) for part in each.parts)) for each in tables]


def _point(table: exp.Table, key: str) -> None:
    table.set("this", tree.identifier(key))
    table.meta["address"] = key  # whose letter case counts


def _tables(query: Expr, names: Collection[str]) -> Iterator[tuple[exp.Table, list[Address]]]:
    taken = {*map(fold, names), *(cte.alias for cte in query.find_all(exp.CTE))}
    for table in query.find_all(exp.Table):
        if pivot := table.meta_get("pivot"):
            yield from (found for part in (pivot.source, *pivot.joins) for found in _tables(part, taken))
        elif isinstance(table.this, exp.Identifier) and _PATH.search(table.name) and fold(table.name) not in taken:
            yield table, [Address(table.name, is_bare=True)]
        elif tree.function_name(table.this) in _FORMATS:
            yield table, _read_by(table.this)


def _read_by(call: Expr) -> list[Address]:
    function, arguments = tree.function_name(call), _arguments(call)
    paths = path if isinstance(path := arguments.pop("", None), list) else [path]
    if not (paths and all(isinstance(each, str) for each in paths)):
        raise UbikError("BIND_ERROR", f"{function} takes a path, or a list of them.", f"Write {function}('orders/*').")
    options: dict[str, Any] = {"format": _FORMATS[function]} if _FORMATS[function] else {}
    for name, setting in arguments.items():
        if name in _CSV_SETTINGS:
            options.setdefault("csv", {})[_CSV_SETTINGS[name]] = bool(setting) if name == "header" else setting
        elif name in _TYPES and isinstance(setting, dict):
            options["schema"] = setting
        elif name == "ignore_errors":
            options["on_error"] = "skip" if setting else "fail"
        elif not (name in _NEEDLESS or (name in _ALWAYS_ON and setting)):
            hint = (
                "For the file's name, select _file."
                if name == "filename"
                else "Leave it out. Types go in columns or types, and a CSV file's dialect in delim, quote, header and the like."
            )
            raise unsupported(f"A stream cannot take this {name} of {function}.", hint)
    if options.get("format") == "csv" and isinstance(arguments.get("columns"), dict):
        options.setdefault("csv", {})["names"] = list(arguments["columns"])
    if options.get("format") == "csv" and arguments.get("union_by_name"):
        options.setdefault("csv", {})["union_by_name"] = True
    return [Address(each, options) for each in paths]


def _arguments(call: Expr) -> dict[str, Any]:
    """Return a call's constant arguments by name. The first has an empty one."""
    found = {}
    for number, argument in enumerate(call.expressions):
        named = re.search(rf'(\w+)"? := {tree.hole(number)}', call.name)
        name, node = named[1] if named else "", argument
        if tree.kind(argument) == "COMPARE_EQUAL":
            name, node = argument.expressions[0].name, argument.expressions[1]
        try:
            found[fold(name)] = value(scratch(), f"SELECT {tree.sql(node)}")
        except duckdb.Error:
            message = f"The arguments of {tree.function_name(call)} must be constants."
            raise UbikError("BIND_ERROR", message, "Write the path as text in single quotes.") from None
    return found
