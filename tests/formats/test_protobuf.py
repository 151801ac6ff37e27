"""The reader against Google's parser, on seeded schemas and messages. `SEEDS=500` runs more."""

import datetime as dt
import json
import os
import random

import pyarrow as pa
import pytest
from support import every, oracle

for module in ("google.protobuf", "grpc_tools", "confluent_kafka.schema_registry"):
    pytest.importorskip(module)
from google.protobuf import json_format  # noqa: E402
from google.protobuf.message import DecodeError  # noqa: E402
from support.framed import message_class  # noqa: E402

from ubik_duck.formats import binary  # noqa: E402
from ubik_duck.formats.payloads import LINE  # noqa: E402
from ubik_duck.formats.protobuf.descriptors import described  # noqa: E402
from ubik_duck.formats.protobuf.reader import reader_of  # noqa: E402

INT32, INT64 = (0, 1, -1, 2**31 - 1, -(2**31)), (0, 7, 2**63 - 1, -(2**63))
KEYS = {
    **dict.fromkeys(("int32", "sint32", "sfixed32"), INT32),
    **dict.fromkeys(("int64", "sint64", "sfixed64"), INT64),
    **dict.fromkeys(("uint32", "fixed32"), (0, 2**32 - 1)),
    **dict.fromkeys(("uint64", "fixed64"), (0, 2**64 - 1)),
    "bool": (False, True),
    "string": ("", "a", "é"),
}
SCALARS = KEYS | {"float": (0.0, 0.1, float("inf")), "double": (0.0, -2.5e300), "bytes": (b"", b"\xff\0"), "E": (0, 5)}
DEFAULTS = {"bool": "true", "string": '"d"', "bytes": '"d"', "E": "FIVE"}
WELL_KNOWN = [f"google.protobuf.{name}" for name in ("Timestamp", "Duration", "Int32Value", "BytesValue", "Empty")]
IMPORTS = "".join(f'import "google/protobuf/{name}.proto";' for name in ("timestamp", "duration", "wrappers", "empty"))


def seeded_schema(chance, syntax):
    """Three messages that may hold one another."""
    optional = {"proto2": ["optional"], "proto3": ["", "optional"], "2023": [""]}[syntax]

    def field(number):
        kind, name = chance.choice([*SCALARS, *WELL_KNOWN, *["M0", "M1", "M2"] * 3]), f"f{number} = {number}"
        match chance.choice(["single", "single", "default", "repeated", "map", "oneof", "group"]):
            case "default" if syntax != "proto3" and kind in SCALARS:
                return f"{optional[0]} {kind} {name} [default = {DEFAULTS.get(kind, 1)}];"
            case "repeated":
                return f"repeated {kind} {name};"
            case "map":
                return f"map<{chance.choice(list(KEYS))}, {kind}> {name};"
            case "oneof":
                return f"oneof o{number} {{ {kind} {name}; string g{number} = {number + 100}; }}"
            case "group" if syntax == "proto2":
                return (
                    f"{chance.choice(['optional', 'repeated'])} group G{number} = {number} {{ optional {kind} x = 1; }}"
                )
            case "group" if syntax == "2023":
                return f"M1 {name} [features.message_encoding = DELIMITED];"
        return f"{chance.choice(optional)} {kind} {name};"

    bodies = (" ".join(map(field, range(1, count))) for count in (13, 5, 4))
    head = 'edition = "2023";' if syntax == "2023" else f'syntax = "{syntax}";'
    return f"{head} {IMPORTS} enum E {{ ZERO = 0; FIVE = 5; }}" + "".join(
        f"message M{number} {{ {body} }}" for number, body in enumerate(bodies)
    )


def is_map(field):
    return field.message_type and field.message_type.GetOptions().map_entry


def scalar(chance, field):
    names = {getattr(field, f"TYPE_{name.upper()}", field.TYPE_ENUM): name for name in SCALARS}
    return chance.choice(SCALARS[names[field.type]])


def fill(chance, message, depth=0):
    message.SetInParent()
    if message.DESCRIPTOR.name in ("Timestamp", "Duration"):
        return message.FromMicroseconds(chance.randrange(-(10**15), 10**15))
    for field in (each for each in message.DESCRIPTOR.fields if depth < 3 and chance.random() < 0.6):
        value = getattr(message, field.name)
        for _ in range(chance.randrange(3) if field.is_repeated else 1):
            if is_map(field):
                key, item = field.message_type.fields
                if item.message_type:
                    fill(chance, value[scalar(chance, key)], depth + 1)
                else:
                    value[scalar(chance, key)] = scalar(chance, item)
            elif field.message_type:
                fill(chance, value.add() if field.is_repeated else value, depth + 1)
            elif field.is_repeated:
                value.append(scalar(chance, field))
            else:
                setattr(message, field.name, scalar(chance, field))


def expected(message, enclosing=()):
    kind = message.DESCRIPTOR
    if kind.name in enclosing:
        return json.dumps(
            json_format.MessageToDict(message, preserving_proto_field_name=True), ensure_ascii=False, sort_keys=True
        )
    if kind.name == "Timestamp":
        return message.ToDatetime(dt.UTC)
    if kind.name == "Duration":
        return message.ToTimedelta()
    if kind.name.endswith("Value"):
        return message.value

    def single(value, field):
        if field.enum_type:
            return field.enum_type.values_by_number[value].name
        return (
            expected(value, (*enclosing, kind.name if kind.name[0] == "M" else kind.full_name))
            if field.message_type
            else value
        )

    def whole(value, field):
        if is_map(field):
            return [(key, single(value[key], field.message_type.fields[1])) for key in sorted(value)]
        if field.is_repeated:
            return [single(each, field) for each in value]
        is_absent = field.has_presence and not message.HasField(field.name) and not field.has_default_value
        return None if is_absent else single(value, field)

    return {field.name: whole(getattr(message, field.name), field) for field in kind.fields} or True


def read(text, *bodies, indexes=(0,)):
    """The rows, and None for each message that is bad."""
    reader, lines = reader_of(described({"main.proto": text}), indexes), pa.array(range(len(bodies))).to_numpy()
    tables, _ = binary.salvage(reader, pa.array(bodies, pa.large_binary()), lines, None)
    rows = {row.pop(LINE): row for table in tables for row in table.to_pylist()}
    for table in tables:
        oracle().from_arrow(table).to_arrow_table()
    return [rows.get(line) for line in lines]


@pytest.mark.parametrize("seed", every(4, range(int(os.environ.get("SEEDS", 12)))))
def test_seeded_schemas_and_messages(seed):
    chance = random.Random(seed)
    text = seeded_schema(chance, ("proto2", "proto3", "2023")[seed % 3])
    kind, bodies = message_class({"main.proto": text}, "M0"), [b""]
    for _ in range(20):
        fill(chance, message := kind())
        body = message.SerializeToString()
        # Messages end to end are merged: a key comes twice, and a oneof changes hands. Field 99 is unknown.
        bodies += [body, bodies[-1][: chance.choice([0, None])] + body + b"\x98\x06\x01"]
    bodies += [body[: chance.randrange(len(body))] for body in bodies[1:11] if body]

    def parsed(body):
        try:
            return expected(kind.FromString(body))
        except DecodeError:
            return None

    assert read(text, *bodies) == list(map(parsed, bodies))


def test_a_map_entry_may_come_twice_or_lack_a_part():
    text = 'syntax = "proto3"; message M { map<string, int32> a = 1; map<string, N> b = 2; } message N { int32 v = 1; }'
    twice, no_value, no_key = (
        b"\x0a\x05\x0a\x01k\x10\x01\x0a\x05\x0a\x01k\x10\x02",
        b"\x12\x03\x0a\x01k",
        b"\x0a\x02\x10\x03",
    )
    assert read(text, twice + no_value + no_key) == [{"a": [("", 3), ("k", 2)], "b": [("k", {"v": 0})]}]


def test_an_unknown_enum_value_is_its_number():
    assert read('syntax = "proto3"; message M { enum E { A = 0; } E e = 1; }', b"\x08\x07") == [{"e": "7"}]


def test_a_foreign_any_keeps_its_bytes():
    text = """syntax = "proto3"; import "google/protobuf/any.proto";
        message M { M next = 1; repeated google.protobuf.Any extra = 2; int64 v = 3; map<bool, M> more = 4; }"""
    message = (kind := message_class({"main.proto": text}, "M"))(next={"v": 1})
    message.next.extra.add().Pack(kind(v=2))
    message.next.more[True].extra.add(type_url="x/Foreign", value=b"\xff")
    (row,) = read(text, message.SerializeToString())
    assert json.loads(row["next"]) == {
        "v": "1",
        "extra": [{"@type": "type.googleapis.com/M", "v": "2"}],
        "more": {"true": {"extra": [{"@type": "x/Foreign", "value": "/w=="}]}},
    }


def test_indexes_count_the_messages_as_they_are_written():
    nested = "message A { int32 a = 1; } message B { int32 b = 1; }"
    text = f'syntax = "proto3"; message M {{ map<string, int32> m = 1; {nested} }}'
    assert [read(text, b"\x08\x01", indexes=(0, index)) for index in (0, 1)] == [[{"a": 1}], [{"b": 1}]]
    entry = "message MEntry { option map_entry = true; string key = 1; int32 value = 2; }"
    text = f'syntax = "proto3"; message M {{ repeated MEntry m = 1; {entry} {nested} }}'
    assert read(text, b"\x08\x01", indexes=(0, 1)) == [{"a": 1}]
    assert read(text, b"\x0a\x05\x0a\x01k\x10\x01") == [{"m": [("k", 1)]}]
