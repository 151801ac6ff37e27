"""Avro records of every type, and a registry that can be down or want a password."""

import base64
import datetime as dt
import http.server
import io
import json
import threading
import urllib.parse
import uuid
from decimal import Decimal

import fastavro


def record(name="R", /, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": kind} for key, kind in fields.items()]}


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name, **more}


def encoded(schema, row):
    fastavro.schemaless_writer(out := io.BytesIO(), schema, row)
    return out.getvalue()


def framed(number, body):
    return b"\0" + number.to_bytes(4) + body


MOMENT = dt.datetime(2026, 1, 2, 3, 4, 5, 6000)
INSTANT = MOMENT.replace(tzinfo=dt.UTC)
POINT = record("Point", x="int", tags={"type": "array", "items": ["null", "string"]})
# An Avro type, a value, and DuckDB's spelling of it.
BATCHED = [
    ("boolean", True, "true"),
    ("int", -(2**31), "(-2147483648)::INT"),
    ("long", 2**63 - 1, "9223372036854775807"),
    ("float", 1.5, "1.5::FLOAT"),
    ("double", 0.1, "0.1::DOUBLE"),
    ("string", "é\n", "'é' || chr(10)"),
    ("bytes", b"\xff\x00", r"'\xFF\x00'::BLOB"),
    ({"type": "enum", "name": "E", "symbols": ["A", "B"]}, "B", "'B'"),
    (logical("int", "date"), MOMENT.date(), "DATE '2026-01-02'"),
    (logical("int", "time-millis"), MOMENT.time(), "TIME '03:04:05.006'"),
    (logical("long", "time-micros"), MOMENT.time(), "TIME '03:04:05.006'"),
    (logical("long", "timestamp-millis"), INSTANT, f"TIMESTAMPTZ '{INSTANT}'"),
    (logical("long", "timestamp-micros"), INSTANT, f"TIMESTAMPTZ '{INSTANT}'"),
    (logical("long", "local-timestamp-millis"), MOMENT, f"TIMESTAMP '{MOMENT}'"),
    (logical("long", "local-timestamp-nanos"), 1001, "TIMESTAMP_NS '1970-01-01 00:00:00.000001001'"),
    (logical("long", "unheard-of"), 1, "1::BIGINT"),
    (logical("string", "uuid"), uuid.UUID(int=7), f"'{uuid.UUID(int=7)}'"),
    (logical("bytes", "decimal", precision=9, scale=2), Decimal("-1.29"), "(-1.29)::DECIMAL(9, 2)"),
    (logical("bytes", "decimal", precision=38), Decimal("9" * 38), f"'{'9' * 38}'::DECIMAL(38, 0)"),
    (logical("bytes", "decimal", precision=50, scale=1), Decimal("9" * 45 + ".5"), f"'{'9' * 45}.5'"),
    (POINT, {"x": 1, "tags": ["a", None]}, "{x: 1, tags: ['a', NULL]}"),
    ({"type": "array", "items": ["Point", "null"]}, [None, {"x": 2, "tags": []}], "[NULL, {x: 2, tags: []::TEXT[]}]"),
    ({"type": "map", "values": logical("int", "date")}, {"k": MOMENT.date()}, "MAP {'k': DATE '2026-01-02'}"),
    (["bytes", "Point", "long"], 5, "{bytes: NULL::BLOB, Point: NULL::STRUCT(x INT, tags TEXT[]), long: 5::BIGINT}"),
]
ONE_BY_ONE = [
    ({"type": "fixed", "name": "F", "size": 3}, b"abc", "'abc'::BLOB"),
    (logical("fixed", "decimal", name="D", size=5, precision=9, scale=1), Decimal("-0.1"), "(-0.1)::DECIMAL(9, 1)"),
    (logical("fixed", "duration", name="I", size=12), b"\1\0\0\0\2\0\0\0\3\0\0\0", "INTERVAL '1 month 2 days 3 ms'"),
    (record("Empty"), {}, "true"),
    (record("Chain", next=["null", "Chain"]), {"next": {"next": None}}, """'{"next": {"next": null}}'"""),
]


def of_every_type(cases):
    """A schema, its rows, and a query that gives the same."""
    kinds = {f"c{i}": ["null", *(kind if isinstance(kind, list) else [kind])] for i, (kind, _, _) in enumerate(cases)}
    full = dict(zip(kinds, (value for _, value, _ in cases), strict=True))
    select = "SELECT " + ", ".join(f"{sql} AS c{i}" for i, (_, _, sql) in enumerate(cases))
    nulls = "SELECT " + ", ".join(["NULL"] * len(cases))
    return record(**kinds), [full, dict.fromkeys(kinds), full], f"{select} UNION ALL {nulls} UNION ALL {select}"


class StandIn(http.server.ThreadingHTTPServer):
    """The part of Confluent's API that a job uses."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.subjects = [], {}
        self.user_info, self.is_down, self.refusals = None, False, 0
        self.serialized = {}  # by text, what it gives when asked for that form
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def answer(self, path, body, wants_serialized):
        if body:
            if body not in self.schemas:
                self.schemas.append(body)
            self.subjects.setdefault(path[1], []).append(number := self.schemas.index(body) + 1)
            return {"id": number}
        if path[1] == "guids":
            path[2] = uuid.UUID(path[2]).int
        versions = self.subjects[path[1]] if path[0] == "subjects" else None
        number = versions[-1 if path[3] == "latest" else int(path[3]) - 1] if versions else int(path[2])
        found = dict(enumerate(self.schemas, 1))[number]
        text = self.serialized.get(found["schema"]) if wants_serialized else None
        return found | {"id": number, "schema": text or found["schema"]}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urllib.parse.urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        user_info = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if server.is_down:
            server.refusals += 1
            return self._send(503, {})
        if server.user_info not in (None, user_info):
            return self._send(401, {"error_code": 401, "message": f"Unauthorized: {user_info}"})
        try:
            path = [urllib.parse.unquote(part) for part in url.path.split("/")[1:]]
            self._send(200, server.answer(path, body, "format=serialized" in url.query))
        except KeyError:
            self._send(404, {"error_code": 40403, "message": "Not found"})

    do_POST = do_GET

    def _send(self, status, answer):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass
