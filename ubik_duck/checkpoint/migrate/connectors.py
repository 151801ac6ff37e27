"""The sources' positions and the sinks' receipts of format versions 1 and 2, as the records that connectors read."""

from __future__ import annotations

from ..records import Record

# The fields of a file's entry that version 1 or 2 may lack, with the values that mean "not known" or "not so".
_FILE_ENTRY = {"first_line": 0, "gone": False, "partition": None, "gives_path": False, "folder": 0, "copied": False}


def position(source_name: str, stored: Record) -> Record:
    """Return a source's stored position in the present format."""
    if not stored:
        return stored
    if source_name.startswith("file://"):
        return {key: _FILE_ENTRY | entry for key, entry in stored.items()}
    if source_name.startswith("s3://"):
        # Where an entry now has a digest of the object's bytes it had one of its time, which then matches no content.
        return {"extent": 0} | stored
    if "checksum" in stored:  # a table in memory
        return {"rows": stored["rows"], "columns": {}, "ends": stored["checksum"]}
    return stored


def receipt(version: int, to: str | None, stored: Record) -> Record:
    """Return the receipt of the sink `to` in the present format. `stored` is empty if no delivery was acknowledged."""
    if not to:
        return stored
    if to.startswith("kafka://"):
        # A key must keep its partition, also if the only delivery so far has no receipt.
        placed = {"partitioner": "consistent_random"}
        return placed | ({"topic_id": None, "since": {}, "format": "json"} if "types" in stored else {}) | stored
    if to.startswith("parquet://") and version == 1 and stored:
        return {"files": None, "bytes": None} | stored
    return stored
