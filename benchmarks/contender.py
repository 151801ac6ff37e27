"""One engine on one query, as a whole process: contender.py ENGINE SOURCE SQL SETTINGS_JSON.

It reads all results as Arrow. With "save" in the settings, it also writes them there to be checked;
without, it prints the processor time that the reading took.
"""

import json
import os
import sys
import time

engine, source, sql = sys.argv[1:4]
settings = json.loads(sys.argv[4])
save = settings.pop("save", None)

if engine == "ubik-duck":
    import ubik_duck

    if settings.get("executor") == "ray":
        sys.path.append(os.path.dirname(os.path.dirname(__file__)))
        from scripts import local_ray

        local_ray.start(logging_level="ERROR")
    batches = ubik_duck.stream(sql, source, watermark_delay="5 seconds", **settings)
elif engine == "ubik-sql":
    import ubik

    timed = {"watermark_delay": "5 seconds"} if "INTERVAL" in sql else {}
    batches = ubik.stream(sql, from_=source if "://" in source else f"file://{source}", **timed)
else:
    import duckdb

    con = duckdb.connect().execute("SET enable_progress_bar = false")
    con.fetchall()
    kind = source.rpartition(".")[2]
    typed = {} if kind == "parquet" else {"columns": settings["columns"]}
    {"ndjson": con.read_json, "csv": con.read_csv, "parquet": con.read_parquet}[kind](source, **typed).create_view(
        "orders"
    )
    batches = con.sql(sql).to_arrow_reader()

if save:
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.Table.from_batches(list(batches)), save)
else:
    began = time.process_time()
    for _ in batches:
        pass
    print(time.process_time() - began)
