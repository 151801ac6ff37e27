"""A sink's table as the catalog has it, and the changes that fit its columns to a result."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...duck import datatypes, nesting
from ...duck.quoting import commas, fold, ident
from ...errors import UbikError
from ..mirror.columns import lost_column, unknown_column, would_round
from ..mirror.commit import Commit, UniqueKey
from ..sink import Revision
from .columns import Column, converted, converts_alike, usual_type
from .session import Session, digest

_INDEX = "ubik_key_"
# The table $1, with its partitions and the tables that inherit from it.
_TREE = """
    WITH RECURSIVE oids AS (SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM pg_inherits, oids o(oid) WHERE inhparent = o.oid),
    tree AS (SELECT t.* FROM pg_class t JOIN oids o(oid) USING (oid))"""


class Traits(NamedTuple):
    """What the user may have added to a table."""

    has_triggers: bool  # or rules. A foreign key has triggers at both of its ends
    has_row_security: bool
    has_constraints: bool  # or anything else that can refuse a value of the right type
    depends_on_own_rows: bool  # in a way that ON CONFLICT cannot skip: by a foreign key, or a deferrable constraint
    may_update: bool


class Table:
    """A sink's table as the catalog has it, for one transaction."""

    def __init__(self, session: Session, schema: str, name: str) -> None:
        self._session, self.name = session, f"{ident(schema)}.{ident(name)}"
        self._held: dict[str, str] = {}
        self._collations: dict[str, str] = {}
        self._has_other_columns = False

    def inspect(self) -> object:
        """Read the columns, and return a value that changes with a TRUNCATE, a rewrite or a new connection."""
        sql = """
            SELECT attname::text, format_type(atttypid, atttypmod), relkind::text,
                (SELECT c.oid::regcollation::text FROM pg_collation c WHERE c.oid = attcollation AND NOT collisdeterministic)
            FROM pg_class t JOIN pg_attribute ON attrelid = t.oid
            WHERE t.oid = to_regclass($1) AND attnum > 0 AND NOT attisdropped"""
        found = self._session.rows(sql, self.name)
        if found and found[0][2] not in ("r", "p"):
            raise UbikError("SINK_ERROR", f"{self.name} is not a table.", "Name a table, or one that does not exist.")
        self._held = {name: kind for name, kind, _, _ in found}
        self._collations = {name: collation for name, _, _, collation in found if collation}
        storage = f"{_TREE} SELECT oid, relfilenode, pg_backend_pid() FROM tree ORDER BY oid"
        return found and self._session.rows(storage, self.name)

    @functools.cached_property
    def _traits(self) -> Traits:
        sql = f"""{_TREE}
            SELECT bool_or(relhastriggers OR relhasrules), row_security_active($1::regclass),
                bool_or(relkind = 'p' OR relchecks > 0 OR current_setting('server_encoding') <> 'UTF8'
                    OR EXISTS (SELECT FROM pg_attribute
                        WHERE attrelid = tree.oid AND attnum > 0 AND (attnotnull OR attgenerated <> ''))
                    OR EXISTS (SELECT FROM pg_index JOIN pg_class i ON i.oid = indexrelid
                        WHERE indrelid = tree.oid AND NOT starts_with(i.relname, '{_INDEX}'))),
                bool_or(relhasrules OR EXISTS (SELECT FROM pg_constraint
                    WHERE conrelid = tree.oid AND (confrelid = conrelid OR condeferrable AND contype IN ('p', 'u', 'x')))),
                has_any_column_privilege($1::regclass, 'UPDATE')
            FROM tree"""
        return Traits(*self._session.rows(sql, self.name)[0])

    @property
    def has_hooks(self) -> bool:
        """Whether a statement may do something other than what it says."""
        return self._traits.has_triggers or self._traits.has_row_security

    @property
    def has_checks(self) -> bool:
        """Whether it may refuse a row whose values its columns' types take."""
        return self._traits.has_constraints or self._traits.has_triggers

    @property
    def can_rehearse(self) -> bool:
        """Whether it has checks whose verdict on some rows does not depend on the rest of their commit."""
        return self.has_checks and not self._traits.depends_on_own_rows

    @property
    def updates_in_place(self) -> bool:
        """Whether rows are updated. They are not if the role may not, and a delete and an insert come to the same."""
        return self._traits.may_update or self._traits.has_triggers or self._has_other_columns

    @property
    def locks_rows(self) -> bool:
        """Whether others may update their own columns meanwhile. Under row security a lock would hide rows."""
        return self._has_other_columns and self._traits.may_update and not self._traits.has_row_security

    @functools.cached_property
    def _unique_indexes(self) -> list[tuple[list[str | None], bool]]:
        sql = """
            SELECT ARRAY(SELECT attname::text FROM unnest(indkey[:indnkeyatts - 1]) k
                LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = k), indisprimary
            FROM pg_index WHERE indrelid = $1::regclass AND indisunique AND indpred IS NULL ORDER BY indexrelid"""
        return [(names, is_primary) for names, is_primary in self._session.rows(sql, self.name)]

    def unique_keys(self, columns: Sequence[Column]) -> list[UniqueKey]:
        places = {column.name: i for i, column in enumerate(columns)}
        quoted = (([ident(name or "") for name in names], is_primary) for names, is_primary in self._unique_indexes)
        return [
            UniqueKey([places[name] for name in names], is_primary)
            for names, is_primary in quoted
            if places.keys() >= set(names)
        ]

    def ensure_index(self, hashed: str) -> None:
        """Create the index on the keys' hash, unless one has its name.

        That ends with the table's oid, as a table that was renamed keeps its indexes.
        """
        prefix = f"{_INDEX}{digest(hashed)}_"
        sql = """
            SELECT t.oid::bigint, pg_has_role(t.relowner, 'USAGE'), EXISTS (
                SELECT FROM pg_index JOIN pg_class i ON i.oid = indexrelid
                WHERE indrelid = t.oid AND indisvalid AND starts_with(i.relname, $2))
            FROM pg_class t WHERE t.oid = $1::regclass"""
        ((oid, is_owner, has_index),) = self._session.rows(sql, self.name, prefix)
        if not has_index:
            create = f"CREATE INDEX {prefix}{oid} ON {self.name} ({hashed})"
            self._run_as_owner(create, "an index to find the rows that change", is_owner=is_owner)

    def ensure_replica_identity(self) -> None:
        """Let the whole row identify a published table with no primary key, which else takes no UPDATE or DELETE."""
        sql = f"""{_TREE}
            SELECT format('ALTER TABLE %s REPLICA IDENTITY FULL', oid::regclass), pg_has_role(relowner, 'USAGE')
            FROM tree
            WHERE relkind = 'r' AND relreplident = 'd' AND pg_get_replica_identity_index(oid) IS NULL AND EXISTS (
                SELECT FROM pg_publication p, pg_get_publication_tables(p.pubname::text) published
                WHERE NOT starts_with(pubname, 'ubik_')  -- a source's tables have one, and listing them waits for their locks
                    AND (pubupdate OR pubdelete) AND (published.relid IN (SELECT oid FROM tree)))"""
        if found := self._session.rows(sql, self.name):
            alter, is_owner = "; ".join(alter for alter, _ in found), all(is_owner for _, is_owner in found)
            self._run_as_owner(alter, "a replica identity, as it is published", is_owner=is_owner)

    def _run_as_owner(self, sql: str, need: str, *, is_owner: bool) -> None:
        if not is_owner:
            message = f"The table {self.name} needs {need}, and another role owns it."
            raise UbikError("SINK_ERROR", message, f"Have its owner run this: {sql}")
        self._session.run(sql)

    @property
    def exists(self) -> bool:
        return bool(self._held)

    def count(self, most: int) -> int:
        return int(self._session.value(f"SELECT count(*) FROM (SELECT FROM {self.name} LIMIT {most}) t"))

    def create(self, types: Mapping[str, str]) -> None:
        self._held = {name: usual_type(datatypes.parse(kind)) for name, kind in types.items()}
        self._session.run(
            f"CREATE TABLE {self.name} ({commas(f'{ident(n)} {kind}' for n, kind in self._held.items())})"
        )

    def fit(self, types: Mapping[str, str], former: Mapping[str, str], commit: Commit) -> list[Column]:
        """Fit the table to the result's types, and return the result's columns.

        `former` has the types of the job's last delivery here, if it has made one. Then the table gains the columns
        that the job has gained, and a column of the former type follows the new.
        """
        columns, were, keys = [], {fold(name): kind for name, kind in former.items()}, commit.keys
        for number, (wanted, spelled) in enumerate(types.items()):
            kind, was = datatypes.parse(spelled), datatypes.parse(were.get(fold(wanted), spelled))
            name = self._column_for(wanted)
            if name not in self._held:
                if fold(wanted) in were:
                    raise lost_column(f"The table {self.name}", ident(name))
                self._add(name, usual_type(kind), is_ours=bool(former))
            elif str(was) != str(kind) and self._held[name] == usual_type(was):
                if not commit.replaces_all:
                    self._require_exact(name, was, kind)
                self._retype(name, was, kind, is_key=number in keys and not commit.replaces_all)
            is_key = number in keys and commit.delivery.revision is Revision.BY_KEY
            columns.append(Column(ident(name), kind, self._held[name], self._collations.get(name), is_key))
        self._has_other_columns = len(self._held) > len(columns)
        return columns

    def reset(self, names: Collection[str]) -> None:
        """Give every row the default in those of these columns that the table has."""
        if values := commas(f"{ident(name)} = DEFAULT" for name in map(self._column_for, names) if name in self._held):
            self.ensure_replica_identity()
            self._session.run(f"UPDATE {self.name} SET {values}")

    def _require_exact(self, name: str, was: datatypes.Type, kind: datatypes.Type) -> None:
        """Stop if widening integers to floats would round a stored one. A cast straight to numeric keeps 15 digits."""
        new, column = usual_type(kind), ident(name)
        if not new.startswith(("real", "double")) or not nesting.holds(was, datatypes.INTEGERS):
            return
        numeric = "numeric[]" if new.endswith("[]") else "numeric"
        is_rounded = f"{column}::{new}::text::{numeric} <> {column}::{numeric}"
        if found := self._session.rows(f"SELECT {column}::text FROM {self.name} WHERE {is_rounded} LIMIT 1"):
            alter = f"ALTER TABLE {self.name} ALTER {column} TYPE {numeric}"
            raise would_round(f"The table {self.name}", column, found[0][0], kind, alter)

    def _column_for(self, name: str) -> str:
        """Return the table's spelling of a name. DuckDB ignores case, and PostgreSQL puts unquoted names in lower case."""
        if name in self._held:
            return name
        return next((held for held in self._held if fold(held) == fold(name)), name)

    def _add(self, name: str, kind: str, *, is_ours: bool) -> None:
        add = f"ALTER TABLE {self.name} ADD {ident(name)} {kind}"
        if not is_ours:
            raise unknown_column(f"The table {self.name}", ident(name), f"run this: {add}")
        self._session.run(add)
        self._held[name] = kind

    def _retype(self, name: str, was: datatypes.Type, kind: datatypes.Type, *, is_key: bool) -> None:
        column, new = ident(name), usual_type(kind)
        if new == self._held[name] and (not is_key or converts_alike(was, kind)):
            return
        has_values = self._session.rows(f"SELECT 1 FROM {self.name} WHERE {column} IS NOT NULL LIMIT 1")
        if has_values and is_key and not converts_alike(was, kind):
            message = (
                f"The column {column} of {self.name} was {was} and is now {kind}, so changes would miss their rows."
            )
            hint = "Declare its type with schema, and start over with a new checkpoint and an empty table."
            raise UbikError("SINK_ERROR", message, hint)
        using = converted(column, was, kind) if has_values else "NULL"
        self._session.run(f"ALTER TABLE {self.name} ALTER {column} TYPE {new} USING {using}")
        self._held[name] = new
