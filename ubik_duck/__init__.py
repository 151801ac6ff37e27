"""Durable streaming SQL as a DuckDB plugin.

The names in `__all__` are public. Every module of this package is private.
"""

from .errors import UbikError
from .plugin import connect, load
from .query import sql
from .streaming import Stream, stream, validate
from .udaf.registry import register_aggregate

__all__ = ["Stream", "UbikError", "connect", "load", "register_aggregate", "sql", "stream", "validate"]
