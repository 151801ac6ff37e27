"""What postgresql://USER:PASSWORD@HOST:PORT/DB?table=T means.

No error quotes the address: in a malformed one, any part may be a piece of the password. So libpq never sees it whole.
"""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlencode

from ...duck.quoting import fold, ident
from ...errors import UbikError, missing_extra
from ...options import Options
from ..sink import OwnFile, Sink, Target
from . import columns

_HOST = r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::\d+)?"
_ADDRESS = re.compile(
    rf"""
    (?: (?P<user>[^:/?]*) (?: :(?P<password>[^/?]*) )? @ )?
    (?P<hosts>{_HOST}(?:,{_HOST})*)
    (?: /(?P<dbname>[^@?]*) )?
    (?: \?(?P<parameters>.*) )?""",
    re.VERBOSE,
)
_NAME = r'"(?:[^"]|"")+"|[^".]+'
_TABLE = re.compile(rf"(?:({_NAME})\.)?({_NAME})")
_BEFORE_PASSWORD = re.compile(r"postgres(ql)?://([^:/?]*:[^/?@]*|[^?]*\?(.*&)?(ssl)?password=[^&]*)")
_PLACE = ("user", "host", "hostaddr", "port", "dbname", "service")  # the parameters that are part of a job's identity
_FORM = (
    "Write postgresql://USER:PASSWORD@HOST:PORT/DB?table=T, with %2F for a /, %3F for a ?, %26 for an & and %25 for a % "
    "within a part. Or leave the password to PGPASSWORD or ~/.pgpass."
)


@dataclass(frozen=True)
class PostgresTarget(Target):
    kind = "postgresql"
    is_table = True

    schema: str | None = None
    table: str = ""
    parameters: dict[str, str] = field(default_factory=dict, repr=False)  # libpq's

    def check(self, names: Sequence[str], types: Sequence[str], options: Options) -> None:
        if not importlib.util.find_spec("psycopg"):
            raise missing_extra("postgres", "A PostgreSQL sink")
        from .session import check_parameters

        check_parameters(self.parameters)
        columns.check(names, types)

    def open(self, options: Options, own: OwnFile | None) -> Sink:
        from .session import Session
        from .sink import PostgresTable

        return PostgresTable(self.name, Session(self.name, self.parameters), self.schema, self.table)


def target(rest: str) -> PostgresTarget:
    if not (parts := _ADDRESS.fullmatch(rest)):
        raise _malformed("cannot be read")
    given = _parameters(parts["parameters"] or "")
    if "table" not in given:
        raise _malformed("names no table")
    schema, table = _qualified(given.pop("table"))
    user, password, dbname = (_decoded(parts[name] or "") for name in ("user", "password", "dbname"))
    in_front = {"user": user, "password": password, "dbname": dbname, **_hosts(parts["hosts"])}
    parameters = {name: value for name, value in in_front.items() if value} | given
    place = {name: given[name] for name in _PLACE if name in given}
    place["table"] = ".".join(_spelled(name) for name in (schema, table) if name)
    if any(re.search(r"password\s*=", shown, re.IGNORECASE) for shown in (user, dbname, *place.values())):
        raise _malformed("has no & before its password")
    login = f"{quote(user, safe='')}@" if user else ""
    name = f"postgresql://{login}{parts['hosts']}/{quote(dbname)}?{urlencode(place, safe='/,', quote_via=quote)}"
    return PostgresTarget(name, "", schema, table, parameters)


def is_within_password(before: str, after: str) -> bool:
    """Return whether what stands between these two parts of an address is its password, or some of that."""
    return bool(_BEFORE_PASSWORD.fullmatch(before) and ("?" in before or re.match(r"[^/?]*@", after)))


def _malformed(fault: str) -> UbikError:
    return UbikError("USAGE", f"The PostgreSQL address {fault}.", _FORM)


def _decoded(part: str) -> str:
    text = unquote(part)
    if re.search("%(?![0-9a-fA-F]{2})", part) or re.search("[\0\ufffd\ud800-\udfff]", text):
        raise _malformed("has a % that starts no character's code")
    return text


def _parameters(query: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    if not all(equals for _, equals, _ in pairs):
        raise _malformed("has a parameter that is not NAME=VALUE")
    return {_decoded(name): _decoded(value) for name, _, value in pairs}


def _hosts(hosts: str) -> dict[str, str]:
    pairs = [re.split(r":(?=\d+$)|$", host)[:2] for host in hosts.split(",")]
    names, ports = [_decoded(name.strip("[]")) for name, _ in pairs], [port for _, port in pairs]
    return {"host": ",".join(names), "port": ",".join(ports) if any(ports) else ""}


def _qualified(written: str) -> tuple[str | None, str]:
    """Return the schema and the table of `table=`. As in SQL, a name is in lower case unless it is in double quotes."""
    if not (found := _TABLE.fullmatch(written)):
        raise UbikError("USAGE", "The table is not NAME or SCHEMA.NAME.", 'Put a name that has a dot in "quotes".')
    schema, table = (
        name and (name[1:-1].replace('""', '"') if name.startswith('"') else fold(name)) for name in found.groups()
    )
    if any(len(name.encode()) > columns.NAME_BYTES for name in (schema or "", table)):
        message = f"PostgreSQL would cut the table's name to {columns.NAME_BYTES} bytes."
        raise UbikError("USAGE", message, "Choose a shorter one.")
    if table in ("ubik_deliveries", "ubik_staged"):
        raise UbikError("USAGE", f"The table {table} is where jobs record their deliveries.", "Choose another name.")
    return schema, table


def _spelled(name: str) -> str:
    return ident(name) if re.search('[A-Z".]', name) else name
