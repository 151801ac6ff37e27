"""A DuckDB table. The count of results delivered is committed with them, in ubik.deliveries."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator

import duckdb

from .. import disk
from ..datatypes import widened
from ..engine import Connection, register, registered, run, value, without_progress_bar
from ..errors import UbikError
from ..quoting import commas, ident, literal, same_keys, unique
from .base import Delivery, Resume, Sink, occupied, vanished

_WAIT_SECONDS = 10


class DuckTable(Sink):
    """Another file is open only during a write, so that others can read it in between."""

    def __init__(self, path: str, table: str, own: Callable[[], tuple[Connection, str] | None] | None) -> None:
        self._path, self._table, self._own = path, table, own
        self._name = f"The table {table} in {path}"

    @contextlib.contextmanager
    def _database(self) -> Iterator[tuple[Connection, str]]:
        if self._own and (own := self._own()):
            yield own
            return
        if not os.path.exists(self._path):
            self._create_file()
        deadline = time.monotonic() + _WAIT_SECONDS
        while True:
            try:
                # With no settings, this shares a database that the process already has open.
                con = without_progress_bar(duckdb.connect(self._path))
                break
            except duckdb.IOException as error:
                if "lock" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
        with con:
            yield con, ident(value(con, "SELECT current_database()"))

    def _create_file(self) -> None:
        disk.make_folder(os.path.dirname(self._path))
        draft = self._path + ".new"
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
        duckdb.connect(draft).close()
        disk.publish(draft, self._path)

    def _columns(self, con: Connection, table: str) -> list[tuple[str, str]] | None:
        try:
            relation = con.sql(f"FROM {table}")
        except duckdb.CatalogException:
            return None
        return list(zip(relation.columns, map(str, relation.types), strict=True))

    def _mine(self, job: str) -> str:
        return f"job = {literal(job)} AND sink = {literal(self._table.lower())}"

    def _delivered(self, con: Connection, database: str, job: str) -> int:
        """How many of the job's results the table has. It refuses a table that is not the job's."""
        table, marks = f"{database}.main.{ident(self._table)}", f"{database}.ubik.deliveries"
        count = (
            value(con, f"SELECT max(results) FROM {marks} WHERE {self._mine(job)}")
            if self._columns(con, marks)
            else None
        )
        exists = self._columns(con, table) is not None
        if count is None and exists and run(con, f"FROM {table} LIMIT 1"):
            raise occupied(self._name)
        return (count or 0) if exists else 0

    def check(self, job: str, resume: Resume, *, pending: bool) -> None:
        delivered = 0
        if os.path.exists(self._path):
            with self._database() as (con, database):
                delivered = self._delivered(con, database, job)
        if delivered < resume.get("results", 0):
            raise vanished(self._name)

    def write(self, delivery: Delivery, resume: Resume) -> Resume:
        with self._database() as (con, database):
            delivered = self._delivered(con, database, delivery.job)
            if delivered < delivery.first:
                raise vanished(self._name)
            if (
                delivered < delivery.end
                or not delivery.end
                or (delivery.replaces == "all" and delivery.first == delivery.end)
            ):
                self._fit_columns(con, database, delivery, resume.get("types", []))
                self._write(con, database, delivery, delivered - delivery.first)
        disk.sync(os.path.dirname(self._path))
        return {"results": delivery.end}

    def _write(self, con: Connection, database: str, delivery: Delivery, done: int) -> None:
        table, marks = f"{database}.main.{ident(self._table)}", f"{database}.ubik.deliveries"
        results = delivery.results
        names = list(map(ident, unique(results.names)))
        rows = f"(FROM (SELECT {commas(sql for sql, _ in results.columns())} FROM __ubik_delivery) r({commas(names)}))"
        register(con, "__ubik_delivery", results.table.slice(done))
        statements = [
            f"CREATE SCHEMA IF NOT EXISTS {database}.ubik",
            f"CREATE TABLE IF NOT EXISTS {marks} (job VARCHAR, sink VARCHAR, results BIGINT)",
            f"DELETE FROM {marks} WHERE sink = {literal(self._table.lower())}",
            f"INSERT INTO {marks} VALUES ({literal(delivery.job)}, {literal(self._table.lower())}, {delivery.end})",
            f"CREATE TABLE IF NOT EXISTS {table} AS FROM {rows} LIMIT 0",
        ]
        if delivery.replaces == "all":
            statements.append(f"DELETE FROM {table}")
        elif delivery.replaces:
            statements.append(
                f"DELETE FROM {table} t USING {rows} n WHERE {same_keys('t', 'n', (names[i] for i in delivery.keys or ()))}"
            )
        try:
            run(con, "; ".join(["BEGIN", *statements, f"INSERT INTO {table} BY NAME FROM {rows}", "COMMIT"]))
        except duckdb.Error:
            with contextlib.suppress(duckdb.Error):
                run(con, "ROLLBACK")
            raise
        finally:
            with contextlib.suppress(duckdb.Error):
                con.unregister("__ubik_delivery")

    def _fit_columns(self, con: Connection, database: str, delivery: Delivery, former: list[str]) -> None:
        """A column of the results' `former` type follows it. So does one that the job filled and that would round."""
        table, results = f"{database}.main.{ident(self._table)}", delivery.results
        existing = {ident(name).lower(): kind for name, kind in self._columns(con, table) or []}
        for i, (name, (sql, kind)) in enumerate(zip(map(ident, unique(results.names)), results.columns(), strict=True)):
            if (held := existing.get(name.lower(), str(kind))) == str(kind):
                continue
            if former[i : i + 1] != [held]:
                changed = f"TRY_CAST(TRY_CAST({sql} AS {held}) AS {kind}) IS DISTINCT FROM {sql}"
                with registered(con, "__ubik_delivery", results.table):
                    if not run(con, f"FROM __ubik_delivery WHERE {changed} LIMIT 1"):
                        continue
                if not delivery.first:
                    message = f"{self._name} has {name} as {held}, and results need {kind}."
                    raise UbikError("SINK_ERROR", message, "Drop the empty table.")
            is_blank = not value(con, f"SELECT count({name}) FROM {table}")
            run(
                con, f"ALTER TABLE {table} ALTER {name} TYPE {kind} USING {'NULL' if is_blank else widened(name, kind)}"
            )
