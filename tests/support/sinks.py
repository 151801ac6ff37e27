"""Each kind of sink, as its own readers see it. `load` puts what it holds into a DuckDB table that has the right types."""

import collections
import json

import duckdb
import pyarrow as pa

from . import read_ndjson
from .delta import Delta


def _load_dicts(con, rows):
    types = con.sql("FROM got").types
    cells = ", ".join(f"(row {'->>' if kind.id == 'varchar' else '->'} {i})::{kind}" for i, kind in enumerate(types))
    texts = pa.table({"row": pa.array([json.dumps(list(row.values())) for row in rows], pa.string())})
    con.from_arrow(texts).query("rows", f"SELECT {cells} FROM rows").insert_into("got")


class Ndjson:
    def __init__(self, folder):
        self.path = folder / "out.ndjson"
        self.options = {"to": str(self.path)}

    def load(self, con):
        _load_dicts(con, read_ndjson(self.path))


class Changes(Ndjson):
    def __init__(self, folder):
        super().__init__(folder)
        self.options["emit"] = "changes"

    def load(self, con):
        copies = collections.Counter()
        for row in read_ndjson(self.path):
            gain = {"insert": 1, "delete": -1}[row.pop("_op")]
            copies[json.dumps(row)] += gain
            assert copies[json.dumps(row)] >= 0, f"{row} is deleted, and is not there"
        _load_dicts(con, map(json.loads, copies.elements()))


class Csv:
    def __init__(self, folder):
        self.options = {"to": str(folder / "out.csv")}

    def load(self, con):
        con.execute(f"COPY got FROM '{self.options['to']}' (HEADER, AUTO_DETECT false, ALLOW_QUOTED_NULLS false)")


class Parquet:
    def __init__(self, folder):
        self.path = folder / "out"
        self.options = {"to": f"parquet://{self.path}"}

    def load(self, con):
        if files := list(map(str, self.path.rglob("*.parquet"))):
            con.read_parquet(files).insert_into("got")


class DuckTable:
    def __init__(self, folder):
        self.path = folder / "out.duckdb"
        self.options = {"to": f"duckdb://{self.path}/out"}

    def load(self, con):
        with duckdb.connect(self.path) as sink:
            con.from_arrow(sink.sql("SELECT COLUMNS(*)::VARCHAR FROM out").to_arrow_table()).insert_into("got")


class DeltaTable:
    def __init__(self, folder):
        self.table = Delta(folder / "out")
        self.options = {"to": self.table.to}

    def load(self, con):
        con.from_arrow(self.table.arrow()).insert_into("got")


class Postgres:
    def __init__(self, table):
        self.table, self.options = table, {"to": table.to}

    def load(self, con):
        _load_dicts(con, (row for (row,) in self.table.run("SELECT to_json(t) FROM out t")))


class Topic:
    """It must have keys, by which it is compacted."""

    def __init__(self, cluster):
        self.cluster, self.topic = cluster, cluster.topic()
        self.options = {"to": cluster.url(self.topic)}

    def load(self, con):
        latest = {}
        for key, row in self.cluster.committed(self.topic):
            assert key and latest.get(repr(key)) != row, f"{key} is sent {row} again"
            latest[repr(key)] = row
        _load_dicts(con, filter(None, latest.values()))


LOCAL = (Ndjson, Csv, Parquet, DuckTable, Changes)
