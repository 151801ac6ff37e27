"""Durable streaming SQL as a DuckDB plugin.

The names in `__all__` are public. Every module of this package is private.
"""

import gc
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.backup import backup
    from .api.functions import register_function
    from .api.plugin import connect, load
    from .api.query import sql
    from .api.reset import reset
    from .api.stream import Stream, from_job, stream, validate
    from .errors import UbikError
    from .udaf.registry import register_aggregate

__all__ = [
    "Stream",
    "UbikError",
    "backup",
    "connect",
    "from_job",
    "load",
    "register_aggregate",
    "register_function",
    "reset",
    "sql",
    "stream",
    "validate",
]

_MODULES = {
    "Stream": "api.stream",
    "UbikError": "errors",
    "backup": "api.backup",
    "connect": "api.plugin",
    "from_job": "api.stream",
    "load": "api.plugin",
    "register_aggregate": "udaf.registry",
    "register_function": "api.functions",
    "reset": "api.reset",
    "sql": "api.query",
    "stream": "api.stream",
    "validate": "api.stream",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command loads only what it runs."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found = getattr(_import(_MODULES[name]), name)
    return found


def _import(module: str) -> ModuleType:
    """Import a module with the garbage collector paused, as imports make many objects and no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(f".{module}", __name__)
    finally:
        if was_enabled:
            if not gc.get_freeze_count():  # the pair moves all objects to the oldest generation
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def __dir__() -> list[str]:
    return __all__
