"""A connection's macros, types, variables and settings, as the statements that a script would begin with.

They are part of the job's text, so the checkpoint keeps them, and `evolve` sees a change in them.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import duckdb

from ...duck.engine import Connection, run, scratch
from ...duck.quoting import commas, fold, ident, literal
from ...duck.tokens import tokens
from ...errors import UbikError, describe, unsupported
from ...syntax.declarations import OF_CONNECTIONS, constant
from ...syntax.definitions import WRITTEN_OUT
from ...syntax.words import Words
from ...udaf import factory
from .. import shims
from . import questions
from .questions import Asking

SETTINGS = (*OF_CONNECTIONS, *WRITTEN_OUT, "default_collation")  # the last is refused, unless it is unset
_SETTING = re.compile(r"/\* the connection's \*/ SET (\w+) = '([^']*)';")
_OF_THE_SESSION = ("current_database", "current_catalog", "current_schema")


def settings() -> Asking[dict[str, str]]:
    """Return the connection's settings that change an answer."""
    found = yield from questions.values(f"current_setting('{name}')" for name in SETTINGS)
    return dict(zip(SETTINGS, found, strict=True))


def unusual(chosen: Mapping[str, str]) -> dict[str, str]:
    """Return those of some settings that differ from what a job has without them."""
    usual = questions.answered(settings(), scratch())
    return {name: each for name, each in chosen.items() if each.removeprefix("Etc/") != usual[name]}


def for_settings(chosen: Mapping[str, str]) -> list[str]:
    return [f"/* the connection's */ SET {name} = {literal(each)}" for name, each in chosen.items()]


def settings_in(sql: str) -> dict[str, str]:
    """Return the settings that a job's text has from a connection."""
    return dict(_SETTING.findall(sql))


def for_definitions(sql: str, catalog: Connection) -> Asking[list[str]]:
    """Return statements for the macros and types that a text uses, also through other macros."""
    statements: list[str] = []
    seen, texts = set[tuple[str, bool]](), [sql]
    while mentions := sorted({each for text in texts for each in _mentions(text)} - seen):
        seen.update(mentions)
        calls, others = ([name for name, is_call in mentions if is_call is wanted] for wanted in (True, False))
        macros = zip(calls, (yield from questions.homes("MACRO", calls)), strict=True)
        texts = [text for name, home in macros if home and (text := _macro(name, home, catalog))]
        types = [name for name, home in zip(others, (yield from questions.homes("TYPE", others)), strict=True) if home]
        kinds = yield from questions.columns(f"SELECT NULL::{name} AS x" for name in types)
        statements[:0] = [f"CREATE TYPE {name} AS {kind['x']}" for name, kind in zip(types, kinds, strict=True)]
        statements += texts
    asked = [name for name in _OF_THE_SESSION if (ident(name), True) in seen]
    answers = yield from questions.values(f"{name}()" for name in asked)
    return [
        *(f"CREATE MACRO {name}() AS {literal(each)}" for name, each in zip(asked, answers, strict=True)),
        *statements,
    ]


def _mentions(sql: str) -> Iterator[tuple[str, bool]]:
    """Yield each name in a text, as SQL, and whether it is called."""
    for path, is_call in Words.of(sql).names():
        yield ".".join(ident(fold(part)) for part in path), is_call
        if is_call:  # x.f() may be f(x)
            yield ident(fold(path[-1])), True


def _macro(name: str, home: tuple[str, ...], catalog: Connection) -> str | None:
    """Return the statement that defines a macro under a name, or None if it is one of the plugin's."""
    overloads = run(
        catalog,
        f"""SELECT function_type = 'table_macro', macro_definition FROM duckdb_functions()
            WHERE [database_name, schema_name, function_name] = {literal(list(home))} AND ({shims.IS_OURS}) IS NOT TRUE""",
    )
    if not overloads and (factory.resolve(home[-1]) or home[-1].startswith("ubik_")):
        return None
    if not overloads:
        message = f"The macro {home[-1]} is TEMP or not committed, and ubik_stream cannot read such a definition."
        raise unsupported(message, "Put its CREATE MACRO and a semicolon before the query, or use stream(con=con).")
    # duckdb_functions() lacks the defaults of parameters. DuckDB lists them only when a call does not fit.
    call = f"{'FROM' if overloads[0][0] else 'SELECT'} {'.'.join(map(ident, home))}(__ubik_none := 0)"
    signatures = questions.answered(questions.plans([call]), catalog)[0]["error_message"].split("\n\t")[1:]
    bodies = (f"TABLE ({body})" if is_table else body for is_table, body in overloads)
    parameters = (each[each.index("(") :] for each in signatures)
    return f"CREATE MACRO {name}" + commas(f"{each} AS {body}" for each, body in zip(parameters, bodies, strict=True))


def for_variables(texts: Iterable[str]) -> Asking[list[str]]:
    """Return statements for the variables that some texts may read. A macro can take any of their strings for a name."""
    words = [word.decode() for text in texts for _, word in tokens(text)]
    strings = {fold(each[1:-1].replace("''", "'")) for each in words if each.startswith("'")}
    names = sorted(strings) if "getvariable" in (fold(each.strip('"')) for each in words) else []
    reads = [f"getvariable({literal(name)})" for name in names]
    found = yield from questions.values([*reads, *(f"typeof({each})" for each in reads)])
    return [_variable(*each) for each in zip(names, found, found[len(names) :], strict=False) if each[2] != '"NULL"']


def before_query(sql: str, params: Sequence[Any] | Mapping[str, Any] | None) -> str:
    """Return a query's text after its parameters, which a script knows as variables."""
    if not isinstance(sql, str):
        raise UbikError("USAGE", "The query must be text.", "Call stream(sql, source).")
    if isinstance(params, str | bytes) or not isinstance(params, Sequence | Mapping | None):
        raise UbikError("USAGE", "params must be a list for ? or a dict for $name.", "As in params=[10].")
    named = params.items() if isinstance(params, Mapping) else enumerate(params or (), 1)
    try:
        typed = {
            name: scratch().execute("SELECT $1::VARCHAR, typeof($1)", [each]).fetchall()[0] for name, each in named
        }
    except duckdb.Error as error:
        raise UbikError("USAGE", f"Invalid params: {describe(error)}", "Give values that DuckDB takes.") from None
    return before(sql, (_variable(f"${name}", *each) for name, each in typed.items()))


def _variable(name: str, text: str | None, kind: str) -> str:
    return f"SET VARIABLE {ident(name)} = {constant(text, kind)}"


def before(sql: str, statements: Iterable[str]) -> str:
    """Return a text after some statements, on its first line, so that its own lines keep their numbers."""
    return "".join(f"{each}; " for each in statements) + sql
