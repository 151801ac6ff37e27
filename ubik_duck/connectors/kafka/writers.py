"""The schemas of a topic's writers. The driver looks them up, so no worker needs the registry or its password."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Generator, Iterator, Sequence

import pyarrow as pa

from ...duck.engine import integers, strings
from ...errors import UbikError, describe
from ...formats.payloads import TEXT, texts_of
from ...options import Options
from ..retry import Outage, RetryPolicy, Unavailable
from ..source import POLL_SECONDS
from .framing import AvroWriter, FramedMessages, ProtobufWriter, Writer, header, id_in, keys_of
from .messages import ID_BYTES, OFFSET, Messages, Parts, schema_ids
from .registry import Registry
from .upserts import DELETED

_PATIENCE = 10.0  # how many seconds a job that is not followed waits for the registry
_RETRIES = RetryPolicy(0.5, "The job waits for it.")


class WriterSchemas:
    def __init__(self, parts: Parts, options: Options) -> None:
        self._parts, self._format, self._follows = parts, str(options.format), options.follow
        if not options.schema_registry:
            message = f"format='{self._format}' on a Kafka topic needs schema_registry."
            raise UbikError("USAGE", message, "Give its URL, as in schema_registry='http://localhost:8081'.")
        self._registry = Registry(options.schema_registry, self._format, "SOURCE_ERROR")
        self._known: dict[bytes, Writer] = {}
        self._outage: Outage | None = None

    def framed(self, messages: Messages) -> FramedMessages:
        """Return the messages with their schemas. Raise `Unavailable` if the registry is needed and down."""
        table = messages.fetched
        ids = schema_ids(texts_of(table)) | (schema_ids(keys_of(table)) if DELETED in table.column_names else {})
        writers = {schema: self._writer(schema) for schema in ids}
        return FramedMessages(**vars(messages), writers=writers, key_fields=self._parts.key_fields)

    def _writer(self, schema: bytes) -> Writer:
        if schema in self._known:
            return self._known[schema]
        if not (schemas := self._registry.schemas(number := id_in(schema))):
            return f"the registry lacks its schema {number}, or one that this refers to"
        writer: Writer = AvroWriter(tuple(schemas.texts.values()))
        if schemas.format != self._format:
            writer = f"its schema {number} is for {schemas.format}, and format is '{self._format}'"
        elif schemas.format == "protobuf":
            from ...formats.protobuf.descriptors import described

            try:
                writer = ProtobufWriter(described(schemas.texts))
            except ValueError as error:
                writer = f"its schema {number} cannot be used ({describe(error)})"
        return self._known.setdefault(schema, writer)

    def awaited(self, messages: Messages, warn: Callable[[str], None]) -> Generator[None, None, FramedMessages]:
        """Return the framed messages, and yield while the registry is down, so that the job can commit or stop."""
        return self._patiently(messages, Outage(_RETRIES, warn, math.inf if self._follows else _PATIENCE))

    def _patiently(self, messages: Messages, outage: Outage) -> Generator[None, None, FramedMessages]:
        self._outage = outage
        try:
            return (yield from outage.retrying(lambda: self.framed(messages), POLL_SECONDS))
        finally:
            outage.end()

    @property
    def is_waiting(self) -> bool:
        return bool(self._outage and self._outage.is_under_way)

    def samples(self, peeked: Sequence[Messages], *, is_running: bool) -> Iterator[FramedMessages]:
        """Yield the messages, and one by each topic's newest schema, which no producer may have used yet.

        A job that is running has its types, and does without what the registry cannot tell just now.
        """
        for messages in peeked:
            if not is_running:
                for _ in self._patiently(messages, Outage(_RETRIES, lambda message: None, _PATIENCE)):
                    pass
            with contextlib.suppress(Unavailable):
                yield self.framed(messages)
        address = self._parts.address
        for topic in address.topics:
            own = [messages for messages in peeked if address.locate(messages.partition)[0] == topic]
            try:
                if (number := self._registry.latest(f"{topic}-value")) is not None:
                    yield self.framed(self._stand_in(number, own))
            except UbikError:
                if not is_running and not self._known:  # else the job may be permitted to read schemas only by id
                    raise

    def _stand_in(self, number: int, peeked: Sequence[Messages]) -> Messages:
        """Return a message by this schema.

        For Protobuf it has the indexes of the newest one, or else names the first type.
        """
        newest = [messages.fetched[TEXT].cast(pa.large_binary())[-1].as_py() for messages in peeked if messages.fetched]
        rest = next(
            (value[ID_BYTES[value[0]] :] for value in reversed(newest) if value and value[0] in ID_BYTES), b"\0"
        )
        return Messages(
            0, 0, 0, pa.Table.from_arrays([integers([0]), strings([header(number) + rest])], [OFFSET, TEXT])
        )

    def close(self) -> None:
        self._registry.close()
