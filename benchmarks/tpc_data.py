"""Writes a TPC suite's tables as Parquet, and its queries as JSON. It runs in an environment that has the extensions."""

import importlib.resources
import json
import sys
from pathlib import Path

import duckdb

suite, scale, folder = sys.argv[1], float(sys.argv[2]), Path(sys.argv[3])
(extension,) = Path(str(importlib.resources.files(f"duckdb_extension_{suite}"))).glob("**/*.duckdb_extension")
con = duckdb.connect(config={"autoinstall_known_extensions": False})
con.load_extension(str(extension))
con.execute(f"CALL {'dbgen' if suite == 'tpch' else 'dsdgen'}(sf = {scale})")
folder.mkdir(exist_ok=True)
for (table,) in con.sql("SHOW TABLES").fetchall():
    con.table(table).write_parquet(str(folder / f"{table}.parquet"))
queries = con.sql(f"SELECT 'q' || query_nr, rtrim(query, E'; \\n') FROM {suite}_queries()").fetchall()
(folder / "queries.json").write_text(json.dumps(dict(queries)))
