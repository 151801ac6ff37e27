"""Writes a checkpoint, with its log and its shards, as one file."""

from __future__ import annotations

import contextlib
import json
import uuid

import duckdb

from ..duck.engine import run, value
from ..duck.quoting import literal
from .store import DATABASE, ROW_GROUPS, Store


def write_copy(store: Store, path: str, shards: contextlib.AbstractContextManager[object]) -> None:
    """Copy a checkpoint as its store's open transaction sees it, and end that. Within `shards` it can read those too."""
    con, copy = store.con, f"copy_{uuid.uuid4().hex}"
    try:
        with shards:
            run(con, f"ATTACH {literal(path)} AS {copy} (TYPE duckdb, {ROW_GROUPS})")
            run(con, f"COPY FROM DATABASE {DATABASE} TO {copy}")
            for table in store.sharded_tables:
                run(con, f"INSERT INTO {copy}.ubik.{table} FROM {store.stored(table)}")
            if store.progress.shards:
                progress = json.loads(value(con, f"SELECT progress FROM {copy}.ubik.job")) | {"shards": None}
                run(con, f"UPDATE {copy}.ubik.job SET progress = {literal(json.dumps(progress))}")
            run(con, f"COMMIT; CHECKPOINT {copy}")
    finally:
        with contextlib.suppress(duckdb.Error):  # there is no transaction, unless it has failed
            run(con, "ROLLBACK")
        run(con, f"DETACH DATABASE IF EXISTS {copy}")
