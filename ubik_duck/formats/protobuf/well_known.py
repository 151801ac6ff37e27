"""The messages that are read as one value and not as a struct: times, and JSON."""

from __future__ import annotations

import base64
import datetime as dt
import json
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
from google.protobuf import json_format
from google.protobuf.message import DecodeError


def _timestamps(messages: Sequence[Any]) -> pa.Array:
    return pa.array([each.seconds * 10**6 + each.nanos // 1000 for each in messages], pa.timestamp("us", "UTC"))


def _durations(messages: Sequence[Any]) -> pa.Array:
    return pa.array([each.seconds * 10**6 + int(each.nanos / 1000) for each in messages], pa.duration("us"))


def _times_of_day(messages: Sequence[Any]) -> pa.Array:
    micros = [((each.hours * 60 + each.minutes) * 60 + each.seconds) * 10**6 + each.nanos // 1000 for each in messages]
    return pa.array(micros, pa.time64("us"))


def _dates(messages: Sequence[Any]) -> pa.Array:
    """Return DATEs, or text if one lacks a part, as a birthday may: XXXX-03-14. One with no part is NULL."""
    parts = [(each.year, each.month, each.day) for each in messages]
    try:
        return pa.array([dt.date(*each) if any(each) else None for each in parts], pa.date32())
    except ValueError:
        return pa.array([_spelled(each) if any(each) else None for each in parts], pa.string())


def _spelled(date: tuple[int, int, int]) -> str:
    return "-".join(f"{part:0{width}}" if part else "X" * width for part, width in zip(date, (4, 2, 2), strict=True))


def as_json(messages: Sequence[Any]) -> pa.Array:
    """Return Protobuf's own JSON for each. Keys are sorted, since a map's come in any order."""
    return pa.array([json.dumps(_plain(each), ensure_ascii=False, sort_keys=True) for each in messages], pa.string())


def _plain(message: Any) -> Any:
    """Return a message as JSON has it. An Any that cannot be opened keeps its bytes, in base64."""
    kind = message.DESCRIPTOR
    try:
        return json_format.MessageToDict(message, preserving_proto_field_name=True, descriptor_pool=kind.file.pool)
    except (TypeError, DecodeError, json_format.Error) as error:
        if kind.full_name == "google.protobuf.Any":
            return {"@type": message.type_url, "value": base64.b64encode(message.value).decode()}
        if kind.full_name in COLUMNS:
            raise ValueError(str(error)) from None
    return _by_parts(message)


def _by_parts(message: Any) -> Any:
    """Return JSON for a message whose inner messages have to be spelled one by one."""
    rest, inner = type(message)(), dict[str, Any]()
    rest.CopyFrom(message)
    for field, value in message.ListFields():
        if field.is_extension or not (kind := field.message_type):
            continue
        if not kind.GetOptions().map_entry:
            inner[field.name] = [_plain(each) for each in value] if field.is_repeated else _plain(value)
        elif kind.fields_by_name["value"].message_type:
            inner[field.name] = {key if isinstance(key, str) else json.dumps(key): _plain(value[key]) for key in value}
    if not inner:
        raise ValueError(f"JSON cannot hold its {message.DESCRIPTOR.name}")
    for name in inner:
        rest.ClearField(name)
    return _plain(rest) | inner


COLUMNS: dict[str, Callable[[Sequence[Any]], pa.Array]] = {
    "google.protobuf.Timestamp": _timestamps,
    "google.protobuf.Duration": _durations,
    "google.type.Date": _dates,
    "google.type.TimeOfDay": _times_of_day,
    **dict.fromkeys(("google.protobuf.Struct", "google.protobuf.Value", "google.protobuf.ListValue"), as_json),
}
