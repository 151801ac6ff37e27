"""The one error type, and the translation of DuckDB's errors into it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import duckdb

P = ParamSpec("P")
T = TypeVar("T")

# How str(UbikError) reads once DuckDB has wrapped it on its way out of a Python function.
_WRAPPED = re.compile(r"UbikError: ([A-Z_]+): (.*?)(?:\nHint: (.*?))?(?:\n\nAt:|\n\nLINE|\Z)", re.DOTALL)
_FOR_VALUES = (
    duckdb.DataError,
    duckdb.InvalidInputException,
    duckdb.NotImplementedException,  # an unknown time zone
    duckdb.BinderException,  # a JSON path, and the like, that a row brings
    duckdb.ParserException,
    duckdb.SyntaxException,
)


class UbikError(Exception):
    """Every error of ours: a stable `code`, the cause in `message` and the fix in `hint`."""

    def __init__(self, code: str, message: str, hint: str = "") -> None:
        super().__init__(code, message, hint)
        self.code = code
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" + (f"\nHint: {self.hint}" if self.hint else "")

    def as_text(self) -> str:
        """Return the message for an error of DuckDB's, from which `translate` gets this one back."""
        return f"UbikError: {self}".replace("\0", "")

    def as_sql(self) -> str:
        """Return an expression that fails with this error."""
        text = self.as_text().replace("'", "''")
        return f"error('{text}')"


class RowFailure(UbikError):
    """The error of a query that has failed on the values of its rows, and would not on others."""

    @staticmethod
    def of_several(message: str) -> RowFailure:
        hint = "A step over several rows has failed, so none can be skipped. TRY(...) gives NULL instead, and a sum may need a wider type."
        return RowFailure("RUNTIME_ERROR", message, hint)


class NoRule(UbikError):
    """No incremental rule takes a step. Users see this only if DuckDB cannot run the step either, as it has a window."""

    def __init__(self, message: str, hint: str = "Compute the window in a subquery of its own.") -> None:
        super().__init__("NOT_SUPPORTED", message, hint)


def without_our_frames(function: Callable[P, T]) -> Callable[P, T]:
    """Have a public function raise our errors as from its caller. A cause in the user's own code stays."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except UbikError as error:
            while isinstance(error.__cause__, UbikError | duckdb.Error | OSError):
                error.__cause__ = error.__cause__.__cause__
            error.__traceback__, error.__suppress_context__ = None, True
            raise

    return call


def describe(error: BaseException) -> str:
    """Return an error's text on one line, without DuckDB's excerpt of SQL that the user never wrote."""
    text = str(error).split("\n\nLINE ")[0]
    return " ".join(text.split())[:1000] or type(error).__name__


def translate(error: Exception, code: str, hint: str = "") -> UbikError:
    """Return our error for one of DuckDB's, which may be one of ours that was raised inside a query."""
    if isinstance(error, UbikError):
        return error
    if wrapped := _WRAPPED.search(str(error)):
        return UbikError(wrapped[1], wrapped[2], wrapped[3] or "")
    if isinstance(error, duckdb.OutOfMemoryException):
        cause = describe(error).split(" Possible solutions")[0]
        return UbikError("LIMIT_EXCEEDED", cause, "Raise memory_limit, or lower batch_rows or threads.")
    return UbikError(code, describe(error), hint)


@contextmanager
def reported_as(code: str, hint: str = "") -> Iterator[None]:
    """Turn DuckDB's and the operating system's errors into a `UbikError`."""
    try:
        yield
    except (duckdb.InterruptException, BrokenPipeError):
        raise
    except (duckdb.Error, OSError) as error:
        raise translate(error, code, hint) from error


@contextmanager
def within(place: str) -> Iterator[None]:
    """Name a part of the job in an error, such as "the stream orders", unless that is empty. The outermost name stays."""
    try:
        yield
    except UbikError as error:
        if not place:
            raise
        kind = RowFailure if isinstance(error, RowFailure) else UbikError
        named = kind(error.code, placed(place, bare := getattr(error, "bare", error.message)), error.hint)
        named.__dict__["bare"] = bare
        raise named from error


def placed(place: str, message: str) -> str:
    return f"In {place}: {message}" if place else message


@contextmanager
def row_failures() -> Iterator[None]:
    """Turn the errors that DuckDB raises for values into a `RowFailure`. Any other passes."""
    try:
        yield
    except _FOR_VALUES as error:
        if _WRAPPED.search(str(error)):
            raise
        raise RowFailure.of_several(describe(error)) from error


def unsupported(message: str, hint: str) -> UbikError:
    return UbikError("NOT_SUPPORTED", message, hint)


def missing_extra(extra: str, purpose: str) -> UbikError:
    return UbikError(
        "USAGE",
        f"{purpose} needs the '{extra}' extra, which is not installed.",
        f"Run pip install '.[{extra}]' in ubik-duck's folder, or pip install 'ubik-duck[{extra}] @ git+URL'.",
    )
