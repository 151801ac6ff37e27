"""Durable streaming SQL as a DuckDB plugin.

The names in `__all__` are public. Every module of this package is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.plugin import connect, load
    from .api.query import sql
    from .api.stream import Stream, stream, validate
    from .errors import UbikError
    from .udaf.registry import register_aggregate

__all__ = ["Stream", "UbikError", "connect", "load", "register_aggregate", "sql", "stream", "validate"]

_MODULES = {
    "UbikError": "errors",
    "connect": "api.plugin",
    "load": "api.plugin",
    "sql": "api.query",
    "register_aggregate": "udaf.registry",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command loads only what it runs."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES.get(name, 'api.stream')}", __name__), name)


def __dir__() -> list[str]:
    return __all__
