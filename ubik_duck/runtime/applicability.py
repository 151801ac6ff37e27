"""What each option needs of a job in order to have an effect. An option that is not listed needs nothing."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..connectors.files.source import Files
from ..connectors.pipe import Pipe
from ..formats.text import format_by_name
from ..job.inputs import Input, labelled
from ..job.plan import JobPlan
from ..operators.over import Over
from ..options import DECLARED
from .shards.placement import Placement


class _Need(NamedTuple):
    """A condition under which an option applies. The job as a whole meets it, or any one stream."""

    unmet: str
    by_job: Callable[[JobPlan], object] = lambda job: False
    by_stream: Callable[[JobPlan, Input], object] = lambda job, stream: False


def _is_timed(job: JobPlan, stream: Input) -> bool:
    return job.plan.programs[stream.key].time is not None


def _is_topic(job: JobPlan, stream: Input) -> bool:
    return stream.source.name.startswith("kafka://")


def _reads_bytes(stream: Input) -> bool:
    return isinstance(stream.source, Files | Pipe) or stream.source.name.startswith("s3://")


def _takes_format(job: JobPlan, stream: Input) -> bool:
    if _is_topic(job, stream):
        return stream.options.format in ("json", "ndjson", "avro", "protobuf")
    return _reads_bytes(stream)


def _takes_csv_settings(job: JobPlan, stream: Input) -> bool:
    settings = (stream.options.csv or {}).keys()
    if settings & {"dateformat", "timestampformat", "decimal_separator"}:  # these are for text of any origin
        return True
    declared = stream.options.format or format_by_name(stream.source.name)
    may_be_csv = declared not in ("ndjson", "json", "parquet", "avro", "lines")
    return _reads_bytes(stream) and (may_be_csv or "encoding" in settings)


def _has_table_by_path(job: JobPlan) -> bool:
    return any(isinstance(table, str | os.PathLike) for table in (job.options.tables or {}).values())


def _has_shards(job: JobPlan) -> bool:
    return bool(job.options.shard_count and Placement(job.plan.graph, 1).sharded)


def _writes(kind: str) -> Callable[[JobPlan], object]:
    return lambda job: any(each.target and each.target.kind == kind for each in job.spec.outlets)


_NO_EVENT_TIME = "no window, join or OVER goes by event time"
_EVENT_TIME = _Need(_NO_EVENT_TIME, by_stream=_is_timed)
_CHECKPOINT = _Need("this job has no checkpoint", by_job=lambda job: job.options.checkpoint)
_MANY_FILES = _Need(
    "no Parquet or Delta sink is written",
    by_job=lambda job: any(each.target and each.target.makes_files for each in job.spec.outlets),
)
_NEEDS = {
    "evolve": _CHECKPOINT,
    "resync": _CHECKPOINT,
    "standby": _CHECKPOINT,
    "from_now": _Need("it is for a script that evolves", by_job=lambda job: job.options.evolve and job.plan.is_script),
    "keep_rejects": _CHECKPOINT,
    "early": _Need("no result waits for a watermark", by_job=lambda job: job.plan.graph.waits),
    "watermark_delay": _EVENT_TIME,
    "max_skew": _EVENT_TIME,
    # A stream with no time of its own still has a say in when the whole job is idle.
    "idle_timeout": _Need(
        _NO_EVENT_TIME, by_stream=lambda job, _: any(_is_timed(job, each) for each in job.inputs.values())
    ),
    "on_idle": _Need("there is no idle_timeout", by_stream=lambda _, stream: stream.options.idle_timeout is not None),
    "state_ttl": _Need(
        "this job has no OVER or deduplication that goes by event time. "
        "To give one a time, order it: row_number() OVER (PARTITION BY id ORDER BY ts)",
        by_job=lambda job: job.plan.operators(Over),
    ),
    "format": _Need(
        "it is for files, stdin, and topics of json, avro or protobuf that are read. "
        "A topic is written as Avro if the job has schema_registry",
        by_stream=_takes_format,
    ),
    "changelog": _Need(
        "a table's source has changes of its own", by_stream=lambda _, stream: not stream.source.changes
    ),
    "key": _Need(
        "no changelog goes by it",
        by_stream=lambda _, stream: stream.changes and stream.changes.key == stream.options.key,
    ),
    "csv": _Need("no CSV is read", by_stream=_takes_csv_settings),
    "start": _Need("it is for Kafka, and any other source is read from its beginning", by_stream=_is_topic),
    "kafka_config": _Need("no Kafka topic uses it", by_job=_writes("kafka"), by_stream=_is_topic),
    "schema_registry": _Need("no Kafka topic uses it", by_job=_writes("kafka"), by_stream=_is_topic),
    "to_key": _Need("no Kafka topic is written", by_job=_writes("kafka")),
    "partition_by": _MANY_FILES,
    "roll_rows": _MANY_FILES,
    "roll_age": _MANY_FILES,
    "table_refresh": _Need("no table is given by its path", by_job=_has_table_by_path),
    "escape_formulas": _Need("no CSV is written", by_job=_writes("csv")),
    "shards": _Need("it needs executor='ray', and a query whose state has a key", by_job=_has_shards),
}


def unused_options(job: JobPlan) -> Iterator[str]:
    """Return a warning for each option of the job, or of one stream, that cannot apply."""
    streams = job.inputs.values()
    for name, need in _NEEDS.items():
        setting, warning = getattr(job.options, name), f"{name} has no effect: {need.unmet}."
        is_given = setting not in (DECLARED[name].default, {}, ())
        if is_given and not (need.by_job(job) or any(need.by_stream(job, stream) for stream in streams)):
            yield warning
        for stream in streams:
            is_its_own = getattr(stream.options, name) not in (setting, DECLARED[name].default, {})
            if is_its_own and not need.by_stream(job, stream):
                yield labelled(stream.label, warning)
