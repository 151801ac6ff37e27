"""A PostgreSQL table as a source: a snapshot, and then logical replication."""

from __future__ import annotations

import importlib.util

from ....errors import missing_extra

if not importlib.util.find_spec("psycopg"):
    raise missing_extra("postgres", "A PostgreSQL source")

from .slot import release, slot_bytes
from .table import open_table

__all__ = ["open_table", "release", "slot_bytes"]
