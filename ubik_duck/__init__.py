"""Durable streaming SQL as a DuckDB plugin."""
from .errors import UbikError
from .query import sql
