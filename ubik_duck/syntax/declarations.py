"""The parts of a script that are no query: macros, types, settings, and where a copy goes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import duckdb

from ..connectors.secrets import may_hold_password
from ..duck import catalog
from ..duck.engine import open_threadless, run, scratch, value
from ..duck.quoting import commas, fold, ident, literal
from ..errors import UbikError, describe, unsupported
from . import clock, tree
from .definitions import WRITTEN_OUT, Definitions, Macro, Parameter, Path, type_json
from .parse import parse
from .serialized import Json, expression_json, query_json
from .words import Words

# The settings that change an answer. These go to each connection that runs the query, and `WRITTEN_OUT` into its tree.
OF_CONNECTIONS = (
    "timezone",
    "calendar",
    "error_on_division_by_zero",
    "ieee_floating_point_ops",
    "scalar_subquery_error_on_multiple_rows",
)
_ALIASES = {"null_order": "default_null_order"}
_FORMATS = {"csv": r".*\.csv", "json": r".*\.(json|jsonl|ndjson)|kafka://.*", "parquet": r"(parquet|delta)://.*"}


def is_defined(path: Path, definitions: Definitions) -> bool:
    return path in definitions.macros or path in definitions.table_macros


def macro(path: Path, words: Words, definitions: Definitions) -> None:
    """Define a macro, from what follows its name."""
    overloads: list[Words] = []
    for piece in words.split(","):
        is_in_query = overloads and _is_bare_query(overloads[-1])  # whose items are parted by commas too
        if not is_in_query:
            overloads.append(piece)
        else:
            overloads[-1] = overloads[-1].followed_by(piece)
    macros, is_table = [], False
    for each in overloads:
        if (listed := each.enclosed()) is None:
            raise each.unexpected("parameters in parentheses")
        each.require("as")
        is_table = bool(each.take("table"))
        parameters = [_parameter(one) for one in listed.split(",") if one]
        body = query_json(each.sql) if is_table else expression_json(each.sql)
        macros.append(Macro(parameters, definitions.parsed(body)))
    (definitions.table_macros if is_table else definitions.macros)[path] = macros
    if definitions.names_itself(path):
        hint = f"To call DuckDB's own function, write system.{path[-1]}."
        raise UbikError("BIND_ERROR", f"The macro {path[-1]} calls itself.", hint)


def _is_bare_query(overload: Words) -> bool:
    trial = Words.of(overload.sql)
    trial.enclosed()
    return bool(trial.take("as table")) and (trial.enclosed() is None or bool(trial))


def _parameter(words: Words) -> Parameter:
    declared, *default = words.split(":=", "=>")
    name = fold(declared.name())
    return Parameter(
        name, type_json(declared.sql) if declared else None, expression_json(default[0].sql) if default else None
    )


def type_alias(path: Path, words: Words, definitions: Definitions) -> None:
    words.require("as")
    definitions.types[path] = definitions.type(type_json(words.sql))


def setting(words: Words, definitions: Definitions, of_connections: dict[str, str]) -> None:
    """Note a setting or a variable, from what follows SET. DuckDB checks its value."""
    if words.take("variable"):
        name = words.name()
        words.require("=", "to")
        definitions.variables[fold(name)] = _evaluated(words.sql, definitions, of_connections)
        return
    words.take("global", "session", "local")
    name = "timezone" if words.take("time zone") else fold(words.name())
    name = _ALIASES.get(name, name)
    if name not in (known := (*OF_CONNECTIONS, *WRITTEN_OUT)):
        hint = f"A script can set {commas(known)}. threads and memory_limit are options of the job."
        raise unsupported(f"The setting {name} cannot be part of a stream.", hint)
    words.take("=", "to")
    with open_threadless() as con:
        try:
            run(con, f"SET {ident(name)} = {words.sql}")
        except duckdb.Error as error:
            raise UbikError("BIND_ERROR", describe(error), f"Give {name} a value that DuckDB takes.") from None
        chosen = value(con, f"SELECT current_setting('{name}')::VARCHAR")
    (definitions.settings if name in WRITTEN_OUT else of_connections)[name] = chosen


def _evaluated(sql: str, definitions: Definitions, settings: Mapping[str, str]) -> Json:
    """Return a variable's value as a constant."""
    text = tree.sql(parse(f"SELECT ({sql}\n)", definitions=definitions).expressions[0].unalias())
    for (*_, name), is_call in Words.of(text).names():
        if fold(name) in clock.NAMES or (is_call and (found := catalog.lookup(fold(name))) and found.is_volatile):
            message = f"With {name}, the variable would have another value in each run."
            raise UbikError("DETERMINISM_NOT_SUPPORTED", message, "Give it a constant, or write that in the query.")
    with scratch().cursor() as con:
        try:
            chosen = (f"SET SESSION {name} = {literal(each)}" for name, each in settings.items())
            run(con, "; ".join([*chosen, f"SET VARIABLE v = {text}"]))
        except duckdb.Error as error:
            raise UbikError("BIND_ERROR", describe(error), "A variable can read no stream or table.") from None
        return expression_json(constant(*run(con, "SELECT getvariable('v')::VARCHAR, typeof(getvariable('v'))")[0]))


def constant(text: str | None, kind: str) -> str:
    """Return SQL for a value. Text is left bare, to take the type that is called for."""
    is_bare = kind == '"NULL"' or (text is not None and kind == "VARCHAR")
    return literal(text) if is_bare else f"{literal(text)}::{kind}"


def destination(words: Words) -> tuple[str, dict[str, Any]]:
    """Return a copy's address and its options, from what follows TO. DuckDB's FORMAT and HEADER go into the address."""
    address = _constant(words.word()) if words.next.endswith(("'", "$")) else None
    if not isinstance(address, str):
        raise words.unexpected("an address in single quotes")
    if "://" in address and may_hold_password(address):
        message = "The address has a password, and a script's text is stored and shown."
        raise UbikError("USAGE", message, "Leave it out, and set PGPASSWORD or use a password file.")
    words.take("with")
    listed = words.enclosed()
    if words:
        raise words.unexpected("options in parentheses")
    options = {fold(each.name()): _option(each) for each in (listed.split(",") if listed else ()) if each}
    if fold(str(options.pop("header", True))) not in ("true", "1"):
        raise unsupported("A CSV sink always has a header.", "Leave HEADER out.")
    form = fold(str(options.pop("format", "parquet" if address.lower().endswith(".parquet") else "")))
    if form == "parquet" and not re.match(r"(?!s3:)\w+://", address):
        address = f"parquet://{address}"
    if form and not re.fullmatch(_FORMATS.get(form, ""), address, re.IGNORECASE | re.DOTALL):
        raise UbikError("USAGE", f"The sink is not of the format {form}.", "Leave FORMAT out: the address tells it.")
    return address, options


def _option(words: Words) -> Any:
    """Return an option's value: a constant, a word, or names in parentheses. With none it is true."""
    if not words:
        return True
    if listed := words.enclosed():
        return [_constant(each.sql) if each.next.startswith("'") else each.name() for each in listed.split(",")]
    return words.name() if re.fullmatch(r'[^\W\d]\w*|".*"', words.sql) else _constant(words.sql)


def _constant(sql: str) -> Any:
    try:
        return value(scratch(), f"SELECT ({sql})")
    except duckdb.Error:
        raise UbikError("BIND_ERROR", "An option of COPY must be a constant.", "Write text in single quotes.") from None
