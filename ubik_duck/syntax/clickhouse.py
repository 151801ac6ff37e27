"""DuckDB's spelling of the scalar functions that ClickHouse's users reach for first."""

from __future__ import annotations

_UNITS = ("second", "minute", "hour", "day", "month", "quarter", "year")
_CASTS = {"date": "DATE", "date32": "DATE", "datetime": "TIMESTAMP", "datetime64": "TIMESTAMP", "string": "VARCHAR"}
_CASTS |= {"uuid": "UUID", "float32": "FLOAT", "float64": "DOUBLE"}
_INTEGERS = {"8": "TINYINT", "16": "SMALLINT", "32": "INTEGER", "64": "BIGINT"}
_BUCKETS = {"fiveminute": 5, "fiveminutes": 5, "tenminutes": 10, "fifteenminutes": 15}
_SPELLINGS = {
    **{f"tostartof{unit}": f"date_trunc('{unit}', ts)" for unit in _UNITS},
    **{f"tostartof{name}": f"time_bucket(INTERVAL {minutes} MINUTE, ts)" for name, minutes in _BUCKETS.items()},
    **{f"to{unit}": f"{unit}(ts)" for unit in _UNITS},
    **{f"to{name}": f"x::{kind}" for name, kind in _CASTS.items()},
    **{
        f"to{u}int{bits}": f"trunc(x)::{u.upper()}{kind}, or x::{u.upper()}{kind} for text"
        for u in ("", "u")
        for bits, kind in _INTEGERS.items()
    },
    **{
        f"{verb}{unit}s": f"ts {sign} to_{unit}s(n)"
        for verb, sign in (("add", "+"), ("subtract", "-"))
        for unit in _UNITS
    },
    "tostartofinterval": "time_bucket(INTERVAL 5 MINUTE, ts), or TUMBLE(ts, INTERVAL 5 MINUTE) in GROUP BY",
    "tostartofweek": "time_bucket(INTERVAL 1 WEEK, ts, INTERVAL '-1 day')",
    "tomonday": "date_trunc('week', ts)",
    "todayofmonth": "day(ts)",
    "todayofweek": "isodow(ts)",
    "todayofyear": "dayofyear(ts)",
    "toyyyymm": "strftime(ts, '%Y%m')::INTEGER",
    "toyyyymmdd": "strftime(ts, '%Y%m%d')::INTEGER",
    "tounixtimestamp": "floor(epoch(ts))::BIGINT",
    "fromunixtimestamp": "to_timestamp(seconds)",
    "totimezone": "ts AT TIME ZONE 'Europe/Paris'",
    "formatdatetime": "strftime(ts, format)",
    "parsedatetimebesteffort": "text::TIMESTAMPTZ",
    "intdiv": "a // b",
    "multiif": "CASE WHEN ... THEN ... ELSE ... END",
    "has": "list_contains(list, x)",
    "arrayjoin": "unnest(list)",
    "arraymap": "list_transform(list, lambda x: ...)",
    "arrayfilter": "list_filter(list, lambda x: ...)",
    "arraysort": "list_sort(list)",
    "arraystringconcat": "array_to_string(list, separator)",
    "splitbychar": "string_split(text, separator)",
    "startswith": "starts_with(text, prefix)",
    "endswith": "ends_with(text, suffix)",
    "match": "regexp_matches(text, pattern)",
    "replaceall": "replace(text, old, new)",
    "jsonextractstring": "json ->> 'key'",
    "jsonextractint": "(json ->> 'key')::BIGINT",
    "jsonextractfloat": "(json ->> 'key')::DOUBLE",
}


def hint(function: str) -> str | None:
    spelling = _SPELLINGS.get(function.lower())
    return spelling and f"That is ClickHouse's name, and scalar functions here are DuckDB's. Write {spelling}."
