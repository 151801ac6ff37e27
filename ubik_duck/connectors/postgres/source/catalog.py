"""What PostgreSQL's catalog says of a table, and whether its changes can be read."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ....duck.quoting import ident
from ....errors import UbikError
from ..address import PostgresTarget
from ..session import Session, digest
from .values import duckdb_type

_TABLE = """SELECT c.oid, format('%I.%I', nspname, relname), relkind::text, relpersistence = 'p', relhassubclass,
        has_any_column_privilege(c.oid, 'SELECT'), quote_ident(current_user)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass($1)"""
# Each column, with the type under its domains and its array.
_COLUMNS = """SELECT attname, atttypid, atttypmod, attgenerated <> '', format_type(base.oid, modifier), is_array,
        concat_ws(' ', attnum, a.xmin, ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = base.oid ORDER BY oid))
    FROM pg_attribute a, LATERAL (
        WITH RECURSIVE t(oid, modifier, is_array, depth) AS (
            SELECT atttypid, atttypmod, false, 0
            UNION ALL
            SELECT greatest(typbasetype, CASE typtype WHEN 'b' THEN typelem END), greatest(typtypmod, modifier),
                is_array OR typtype = 'b', depth + 1
            FROM t JOIN pg_type USING (oid) WHERE typtype = 'd' OR typinput = 'array_in'::regproc)
        SELECT * FROM t ORDER BY depth DESC LIMIT 1) base
    WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_PARTS = """SELECT c.oid, format('%I.%I', nspname, relname), relkind = 'p', relreplident::text,
        ARRAY(SELECT attname::text FROM pg_attribute
            WHERE attrelid = c.oid AND attnum = ANY ((indkey::int2[])[:indnkeyatts - 1]) ORDER BY attname),
        concat_ws(' ', indexrelid, (SELECT concat_ws(' ', xmin, relfilenode) FROM pg_inherits WHERE inhrelid = c.oid AND c.oid <> $1))
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        LEFT JOIN pg_index ON indrelid = c.oid AND indimmediate AND CASE relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END
    WHERE c.oid = $1 OR c.oid IN (SELECT relid FROM pg_partition_tree($1::oid::regclass)) ORDER BY c.oid <> $1, c.oid"""
_SERVER = """SELECT current_setting('wal_level'), quote_ident(current_user), rolsuper OR rolreplication OR EXISTS (
        SELECT FROM pg_roles r WHERE r.rolname = 'rds_replication' AND pg_has_role(r.oid, 'member'))
    FROM pg_roles WHERE rolname = current_user"""


class Column(NamedTuple):
    name: str
    type: str  # DuckDB's
    written_as: tuple[int, int]  # PostgreSQL's type and its modifier
    is_generated: bool
    stamp: str  # changes whenever the column is altered, or a label of its enum is


class _Part(NamedTuple):
    """A table, or one of its partitions."""

    oid: int
    name: str
    is_partitioned: bool
    identity: str
    key: list[str]  # the columns that an update logs of the old row
    stamp: str  # changes if its key is made anew, or if as a partition it is emptied, or detached and attached


@dataclass(frozen=True)
class Table:
    oid: int
    name: str  # with its schema, as SQL
    columns: tuple[Column, ...]
    key: tuple[str, ...]
    parts: dict[int, str]  # the stamps of the table and its partitions, by oid
    objection: UbikError | None  # why its changes cannot be read

    def shape(self, read: Collection[str]) -> str:
        """Return a digest of all that can alter the rows of some columns with no change in the log."""
        return digest(repr(([(each.name, each.stamp) for each in self.columns if each.name in read], self.parts)))


def describe(session: Session, address: PostgresTarget) -> Table | None:
    """Return a table as it is now, if there is one. The session must be in a transaction."""
    if not (found := session.rows(_TABLE, ".".join(map(ident, filter(None, (address.schema, address.table)))))):
        return None
    ((oid, name, kind, is_logged, has_children, is_readable, role),) = found
    if not is_readable:
        raise UbikError(
            "SOURCE_ERROR", f"The role {role} may not read {name}.", f"Run: GRANT SELECT ON {name} TO {role};"
        )
    columns = tuple(
        Column(column, duckdb_type(base, is_array=is_array), (type_oid, modifier), is_generated, stamp)
        for column, type_oid, modifier, is_generated, base, is_array, stamp in session.rows(_COLUMNS, oid)
    )
    parts = [_Part(*row) for row in session.rows(_PARTS, oid)]
    key = tuple(parts[0].key)
    unkeyed = [
        leaf.name
        for leaf in parts
        if not (leaf.is_partitioned or leaf.identity == "f" or (leaf.identity != "n" and key and {*key} <= {*leaf.key}))
    ]
    has_heirs = kind == "r" and has_children and session.rows("SELECT 1 FROM pg_inherits WHERE inhparent = $1", oid)
    objection = None
    if kind not in ("r", "p") or not is_logged or has_heirs:
        message = f"{name} is a view, or is unlogged or inherited from, so the log does not have all its changes."
        objection = UbikError("SOURCE_ERROR", message, "Read the plain tables under it, or pass it in tables.")
    elif unkeyed:
        statements = " ".join(f"ALTER TABLE {leaf} REPLICA IDENTITY FULL;" for leaf in unkeyed)
        message = f"{name} has no key by which an update or a delete names its row."
        objection = UbikError("SOURCE_ERROR", message, f"Give it a primary key, or run: {statements}")
    return Table(oid, name, columns, key, {part.oid: part.stamp for part in parts}, objection)


def require_replication(session: Session) -> None:
    ((level, role, may_replicate),) = session.rows(_SERVER)
    if level != "logical":
        hint = "Run this, and restart the server: ALTER SYSTEM SET wal_level = logical;"
        raise UbikError("SOURCE_ERROR", f"The server's wal_level is {level}, which keeps no changes of rows.", hint)
    if not may_replicate:
        message = f"The role {role} may not read the server's log."
        raise UbikError("SOURCE_ERROR", message, f"As a superuser, run: ALTER ROLE {role} REPLICATION;")


def database_id(session: Session) -> str:
    """Return what tells a running server's database from any other, however its address is spelled."""
    return str(session.value("SELECT format('%s %s', pg_postmaster_start_time(), current_database())"))
