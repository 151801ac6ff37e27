"""A table's log. Every commit follows directly on the version that was read, or fails."""

from __future__ import annotations

import collections
import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, Schema, TableFeatures, Transaction
from deltalake.exceptions import DeltaError, TableNotFoundError
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from ...duck.datatypes import Type
from ...duck.engine import registered, scratch, value
from ...duck.quoting import commas
from ...errors import UbikError
from ..address import s3_path
from ..s3 import client as s3
from ..sink import RESULTS_KEPT
from ..storage import LocalStorage, Storage
from . import data_files
from .data_files import in_log, now

_LOG = "_delta_log"
_NO_ZONE = "timestampNtz"
_HARMLESS_FEATURES = frozenset({_NO_ZONE, "v2Checkpoint", "vacuumProtocolCheck", "variantType"})
# These ask nothing of a commit, unless a setting or a column turns them on.
_PASSIVE_FEATURES = frozenset(
    {"appendOnly", "changeDataFeed", "checkConstraints", "columnMapping", "domainMetadata"}
    | {"generatedColumns", "identityColumns", "invariants"}
)

Action = dict[str, Any]  # a line of a commit


def commit_file(version: int) -> str:
    return f"{_LOG}/{version:020}.json"


def _s3_settings() -> dict[str, str]:
    """Return deltalake's settings for S3. The job tries again by itself, and goes on with its work in between."""
    settings = {"conditional_put": "etag", "max_retries": "1", "retry_timeout": "2s"}
    settings |= {"connect_timeout": "3s", "timeout": "15s"}
    if endpoint := s3.other_endpoint():
        settings |= {"AWS_ENDPOINT_URL": endpoint, "allow_http": str(endpoint.startswith("http://")).lower()}
    return settings


def _s3_failure(path: str, text: str) -> UbikError | None:
    """Return the error for a request that failed within deltalake, which gives the server's answer only as text."""
    code = found[1] if (found := re.search(r"<Code>(\w+)</Code>", text)) else ""
    status = int(found[1]) if (found := re.search(r"status code: (\d{3})", text)) else 0
    if not status and re.search("necessary privileges|valid authentication", text):
        status = 403
    if status or code:
        return s3.failure("SINK_ERROR", path, status, code)
    if re.search("HTTP error|error sending request|timed out|body error", text):
        return s3.unavailable("SINK_ERROR", path, "no answer")
    return None


def _properties(numbers: Mapping[str, int]) -> CommitProperties:
    """Return a commit's properties.

    It has no retries, which would commit on top of versions that the proof has not seen.
    """
    transactions = [Transaction(app, number) for app, number in numbers.items()]
    return CommitProperties(app_transactions=transactions, max_commit_retries=0)


def _as_json(action: AddAction | RemoveAction, *, changes_data: bool) -> Action:
    file = {"path": in_log(action.path), "partitionValues": action.partition_values, "size": action.size}
    if isinstance(action, AddAction):
        return {"add": file | {"dataChange": changes_data, "modificationTime": now(), "stats": action.stats}}
    return {"remove": file | {"dataChange": changes_data, "deletionTimestamp": now(), "extendedFileMetadata": True}}


class Overtaken(DeltaError):
    """Another writer has committed between two commits of one delivery."""


class Log:
    """A Delta table's log, as of the last `refresh`. `numbers` are application transaction versions, by application."""

    def __init__(self, storage: Storage, *, mends: bool = True) -> None:
        """Only a writer `mends` what a power cut has left."""
        self._storage, self._is_local = storage, isinstance(storage, LocalStorage)
        self._mends = mends and self._is_local
        self._settings = None if self._is_local else _s3_settings()
        self._loaded: DeltaTable | None = None
        self._stamp: object = None  # of the newest commit that is loaded

    @property
    def exists(self) -> bool:
        return self._loaded is not None

    @property
    def _table(self) -> DeltaTable:
        assert self._loaded is not None
        return self._loaded

    @property
    def version(self) -> int:
        return self._table.version() if self.exists else -1

    @property
    def table_id(self) -> str:
        return str(self._table.metadata().id)

    def load(self, version: int) -> None:
        """Go to a version, which is quick for the next one."""
        table, self._loaded = self._loaded, None
        if table and table.version() + 1 == version:
            table.load_as_version(version)
        else:
            table = DeltaTable(self._storage.url, version, storage_options=self._settings)
        self._loaded = table

    def refresh(self) -> None:
        """Load the new commits, or the whole log if the table has been removed or replaced."""
        storage = self._storage
        if self.exists and self._stamp and self._stamp == storage.stamp(commit_file(self.version)):
            self._table.update_incremental()
        else:
            self._loaded = None
            self._mend()
            with contextlib.suppress(TableNotFoundError):
                self._loaded = (
                    DeltaTable(storage.url, storage_options=self._settings) if _LOG in storage.names() else None
                )
        self._stamp = storage.stamp(commit_file(self.version)) if self.exists else None

    def _mend(self) -> None:
        """Remove what a power cut has left of a commit. A file is named once it is whole, so only that leaves one empty."""
        names = self._storage.names(_LOG) if self._mends else ()
        if newest := max((name[:20] for name in names if re.fullmatch(r"\d{20}\.json", name)), default=None):
            paths = [
                f"{_LOG}/{name}" for name in ("_last_checkpoint", f"{newest}.checkpoint.parquet", f"{newest}.json")
            ]
            torn = [i for i, path in enumerate(paths, 1) if (stamp := self._storage.stamp(path)) and not stamp.size]
            for path in paths[: max(torn, default=0)]:  # each refers to the next
                self._storage.remove(path)

    def sync(self, versions: range) -> None:
        """Make these commits durable, which deltalake does not."""
        written = [f"{_LOG}/{version:020}.{kind}" for version in versions for kind in ("json", "checkpoint.parquet")]
        self._storage.sync([*written, f"{_LOG}/_last_checkpoint", _LOG, ""])

    def explained(self, error: Exception, hint: str = f"Fix the table and run again. {RESULTS_KEPT}") -> UbikError:
        """Return our error for one of deltalake's, which lays its causes out as a coloured tree."""
        url = self._storage.url
        text = " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).replace("↳", ":").split()).replace(" :", ":")[:1000]
        if not self._is_local and (failure := _s3_failure(s3_path(url), text)):
            return failure
        return UbikError("SINK_ERROR", f"The Delta table {url} cannot be used: {text}", hint)

    def is_behind(self) -> bool:
        """Return whether another writer has committed since the last `refresh`."""
        return self._storage.stamp(commit_file(self.version + 1)) is not None

    def number(self, app: str) -> int | None:
        return self._table.transaction_version(app) if self.exists else None

    def schema(self) -> pa.Schema:
        return pa.schema(self._table.schema().to_arrow())

    def partition_by(self) -> list[str]:
        return self._table.metadata().partition_columns

    def files(self) -> pa.Table:
        """Return a row for each data file, with its partition values and statistics."""
        return pa.table(self._table.get_add_actions())

    def _is_on(self, setting: str, default: str = "false") -> bool:
        return self._table.metadata().configuration.get(f"delta.{setting}", default).lower() == "true"

    @property
    def has_change_feed(self) -> bool:
        return self._is_on("enableChangeDataFeed")

    def _actions(self, version: int) -> list[Action]:
        return [json.loads(line) for line in self._storage.read(commit_file(version)).splitlines() if line.strip()]

    def changes_data(self, version: int) -> bool:
        """Return whether a commit may change rows, which one of OPTIMIZE does not."""
        files = (action.get("add") or action.get("remove") for action in self._actions(version))
        return any(file["dataChange"] for file in files if file)

    def commits_since(self, app: str) -> Iterator[list[Action]]:
        """Yield the commits after the application's last, newest first, as far as the log still has them."""
        for version in range(self.version, -1, -1):
            try:
                actions = self._actions(version)
            except FileNotFoundError:
                return
            if any(action.get("txn") and action["txn"]["appId"] == app for action in actions):
                return
            yield actions

    def remove(self) -> None:
        """Remove the files that the log names within the table's folder, and then the log, from its newest commit back."""
        names = sorted(self._storage.names(_LOG), reverse=True)
        commits = (self._actions(int(name[:20])) for name in names if re.fullmatch(r"\d{20}\.json", name))
        files = (action.get(kind) for actions in commits for action in actions for kind in ("add", "remove", "cdc"))
        paths = {unquote(file["path"]) for file in files if file}
        self._storage.prune(path for path in paths if not re.search(r"^/|^\w+:|(^|/)\.\./", path))
        self._storage.prune(f"{_LOG}/{name}" for name in names)

    def reader_obstacle(self) -> str | None:
        """Return a feature by which the table's rows are not simply those of its files, if it has one."""
        if self._table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            return "column mapping"
        features = set(self._table.protocol().reader_features or ()) - _HARMLESS_FEATURES - {"columnMapping"}
        return min(features, default=None)

    def require_plain(self) -> None:
        """Raise an error if the table has a feature that our own reading and writing of data files would break."""
        protocol, settings = self._table.protocol(), self._table.metadata().configuration
        asked = sorted(set(protocol.reader_features or ()) - _HARMLESS_FEATURES)
        if self.has_change_feed:  # deltalake checks the writer's features only for commits of its own
            asked += sorted(set(protocol.writer_features or ()) - _HARMLESS_FEATURES - _PASSIVE_FEATURES)
        if settings.get("delta.columnMapping.mode", "none") != "none":
            asked.append("column mapping")
        if any(name.startswith("delta.constraints.") for name in settings):
            asked.append("constraints")
        for field in self._table.schema().fields:
            if re.search(r'"delta\.(generation|identity|invariants)', field.to_json()):
                asked.append(f"a rule for the column {field.name}")
        if asked:
            message = f"The Delta table {self._storage.url} has {asked[0]}, which this sink does not support."
            raise UbikError("SINK_ERROR", message, "Take that off the table, or let the job create its own.")

    def create(self, schema: pa.Schema, partition_by: list[str], numbers: Mapping[str, int]) -> None:
        create_table_with_add_actions(
            self._storage.url,
            Schema.from_arrow(schema),
            [],
            partition_by=partition_by,
            storage_options=self._settings,
            commit_properties=_properties(numbers),
        )
        self._step_to(0)

    def add_columns(self, columns: pa.Schema) -> None:
        self._allow_types_of(schema := Schema.from_arrow(columns))
        version = self.version
        self._table.alter.add_columns(schema.fields, commit_properties=_properties({}))
        self._step_to(version + 1)

    def change(self, actions: Sequence[AddAction | RemoveAction], numbers: Mapping[str, int]) -> None:
        self._commit(actions, "append", self._table.schema(), numbers)

    def change_with_feed(
        self, actions: Sequence[AddAction | RemoveAction], change_files: Sequence[AddAction], numbers: Mapping[str, int]
    ) -> None:
        """Commit the actions with the files of the change data feed, for which deltalake has no action."""
        if self._is_on("appendOnly"):
            raise DeltaError("It has delta.appendOnly, and the result has changed.")
        commit: list[Action] = [{"commitInfo": {"timestamp": now(), "operation": "MERGE", "operationParameters": {}}}]
        commit += [{"txn": {"appId": app, "version": number}} for app, number in numbers.items()]
        commit += [_as_json(action, changes_data=bool(change_files)) for action in actions]
        for file in change_files:
            where = {"path": in_log(file.path), "partitionValues": file.partition_values}
            commit.append({"cdc": where | {"size": file.size, "dataChange": False}})
        version = self.version + 1
        self._storage.write_new(commit_file(version), "".join(f"{json.dumps(action)}\n" for action in commit).encode())
        self._tidy_up(version)

    def _tidy_up(self, version: int) -> None:
        """Write a checkpoint of the log if one is due, as deltalake does after its own commits."""
        if (version + 1) % int(self._table.metadata().configuration.get("delta.checkpointInterval", 100)) == 0:
            table = DeltaTable(self._storage.url, version, storage_options=self._settings)
            table.create_checkpoint()
            if self._is_on("enableExpiredLogCleanup", "true"):
                table.cleanup_metadata()

    def overwrite(self, files: Sequence[AddAction], columns: pa.Schema | None, numbers: Mapping[str, int]) -> None:
        """Commit these files in place of all others. `columns` are given if they change."""
        self._allow_types_of(schema := Schema.from_arrow(columns) if columns else self._table.schema())
        self._commit(files, "overwrite", schema, numbers)

    def _commit(
        self, actions: Sequence[AddAction | RemoveAction], mode: str, schema: Schema, numbers: Mapping[str, int]
    ) -> None:
        properties = _properties(numbers)
        self._table.create_write_transaction(
            list(actions), mode, schema, self.partition_by(), commit_properties=properties
        )

    def _allow_types_of(self, schema: Schema) -> None:
        """Add the feature for timestamps with no zone. deltalake would commit one without it, and then no reader opens the table."""
        if '"timestamp_ntz"' in schema.to_json() and _NO_ZONE not in (self._table.protocol().reader_features or ()):
            version, feature = self.version, TableFeatures.TimestampWithoutTimezone
            self._table.alter.add_feature(
                feature, allow_protocol_versions_increase=True, commit_properties=_properties({})
            )
            self._step_to(version + 1)

    def _step_to(self, version: int) -> None:
        self.sync(range(version, version + 1))
        self.refresh()
        if self.version != version:
            raise Overtaken


def is_edited(log: Log, storage: Storage, app: str, columns: dict[str, Type]) -> bool:
    """Return whether these columns have other rows than the application's last commit left, as far as the log tells."""
    gains, partitions = collections.Counter[str](), dict[str, dict[str, str | None]]()
    for gain, file in _file_actions(log, app):
        gains[path := unquote(file["path"])] += gain
        partitions[path] = file.get("partitionValues") or partitions.get(path, {})
    try:
        return (
            sum(gain * _checksum(storage, path, partitions[path], columns) for path, gain in gains.items() if gain) != 0
        )
    except FileNotFoundError:  # VACUUM has removed the earlier rows
        return True


def _file_actions(log: Log, app: str) -> Iterator[tuple[int, Action]]:
    """Yield 1 with each file that was added to change data since that commit, and -1 with each that was removed."""
    for actions in log.commits_since(app):
        for action in actions:
            for kind, gain in (("add", 1), ("remove", -1)):
                if action.get(kind) and action[kind]["dataChange"]:
                    yield gain, action[kind]


def _checksum(storage: Storage, path: str, partition: dict[str, str | None], columns: dict[str, Type]) -> int:
    """Return the sum of the hashes of a file's rows."""
    entry = {"path": in_log(path), "partition": {name: text or None for name, text in partition.items()}}
    rows = data_files.read(storage, entry, pa.schema((name, pa.string()) for name in columns))
    cells = commas(f"TRY_CAST(#{i} AS {kind})::VARCHAR" for i, kind in enumerate(columns.values(), 1))
    with registered(scratch(), "__ubik_file", rows) as con:
        return int(value(con, f"SELECT coalesce(sum(md5_number_lower([{cells}]::VARCHAR)), 0) FROM __ubik_file"))
