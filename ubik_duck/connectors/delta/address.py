"""delta://PATH and delta://s3://BUCKET/PREFIX. This much works without the extra."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Sequence
from typing import Any

from ...errors import UbikError, missing_extra
from ...options import Options
from ..address import folder_location, s3_path
from ..sink import OwnFile, Sink, Target
from ..source import Source
from ..storage import open_storage
from . import columns


class _DeltaTarget(Target):
    kind = "delta"
    is_table = True
    makes_files = True

    def check(self, names: Sequence[str], types: Sequence[str], options: Options) -> None:
        if not importlib.util.find_spec("deltalake"):
            raise missing_extra("delta", "A Delta Lake sink")
        columns.check(names, types, options.partition_by or ())

    def open(self, options: Options, own: OwnFile | None) -> Sink:
        from .sink import DeltaSink

        return DeltaSink(open_storage(self.name.removeprefix("delta://")), options)


def target(place: str) -> Target | None:
    if not place:
        return None
    location, path = folder_location("delta", place)
    if not path and re.search(r"[?#]|//", s3_path(location)):
        hint = "Use delta://DIR or delta://s3://BUCKET/PREFIX. Keys and the endpoint come from AWS's variables."
        raise UbikError("USAGE", "That is not the address of a Delta table.", hint)  # it may hold a password
    if misread := re.search(r"%[0-9a-fA-F]{2}|[\\\[\]^|\x00-\x1f]", location):
        message = f"deltalake cannot read a table in {location}, because of the {misread[0]!r} in that name."
        raise UbikError("USAGE", message, "Choose another place.")
    return _DeltaTarget(f"delta://{location}", path)


def open_table(place: str, options: Options, shared: dict[str, Any]) -> Source:
    if not (table := target(place)):
        raise UbikError("USAGE", "delta:// names no table.", "Use delta://DIR or delta://s3://BUCKET/PREFIX.")
    if not importlib.util.find_spec("deltalake"):
        raise missing_extra("delta", "A Delta Lake source")
    from .source import DeltaSource

    return DeltaSource(table.name, open_storage(table.name.removeprefix("delta://")), options)
