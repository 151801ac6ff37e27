"""A job with no options but `checkpoint` and `to`, run again as its streams grow. Its sink must always be DuckDB's answer."""

import random
import re

import pyarrow as pa

import ubik_duck

from .. import append, assert_close, at, in_any_order, oracle, query, sinks
from .joins import DIM, one_shot

SCHEMA = "id BIGINT, ts TIMESTAMP, till TIMESTAMP, k VARCHAR, g BIGINT, v BIGINT, x DOUBLE"
DISORDER = 25  # in seconds


def random_rows(rng, count, odd_times):
    def maybe(value):
        return None if rng.random() < 0.1 else value

    second = 30
    for number in range(count):
        second += rng.choice([0, 0, 1, 2, 3, 7, 12])
        time = second - rng.choice([0, 0, 0, 1, 5, DISORDER])
        is_odd = number % 2 and number > 1 and rng.random() < 0.2  # two in a row would move a watermark
        times = {"ts": rng.choice(odd_times) if is_odd else at(time)["ts"], "till": at(time + rng.randrange(30))["ts"]}
        values = {"k": rng.choice("abc"), "g": rng.randrange(3), "v": rng.randint(-4, 4)}
        values = {name: maybe(value) if number else value for name, value in values.items()}
        yield {"id": number, **times, **values, "x": rng.random()}


def check_runs(sql, oracle_sql, sink, folder, rng, *, odd_times=(None,), **options):
    """Compare the sink with DuckDB's answer after each of up to five runs. A last one, with no new row, must give nothing."""
    names = [name for name in "abce" if re.search(rf"(FROM|JOIN|PIVOT|TUMBLE\(|HOP\(|,) ?{name}\b", sql)]
    rows, written = {name: list(random_rows(rng, 40, odd_times)) for name in names}, dict.fromkeys(names, 0)
    streams = {name: folder / name for name in names}
    options |= sink.options | {"checkpoint": folder / "job.duckdb", "tables": {"dim": DIM} if "dim" in sql else None}
    con = oracle()
    con.register("dim", DIM)
    for name in names:
        con.execute(f"CREATE TABLE {name} ({SCHEMA})")
    for number in range(runs := rng.randint(1, 5)):
        for name in names:
            count = 40 if number == runs - 1 else rng.choice([0 if number else 2, 2, 9, 20])
            if more := rows[name][written[name] :][:count]:
                streams[name].mkdir(exist_ok=True)
                con.from_arrow(pa.Table.from_pylist(more)).insert_into(name)
                if "infinity" in odd_times:  # which JSON cannot have
                    con.sql(f"FROM {name} WHERE id >= {written[name]}").write_parquet(
                        f"{streams[name]}/{number}.parquet"
                    )
                else:
                    append(streams[name] / "rows.ndjson", more)
                written[name] += len(more)
        stats = ubik_duck.stream(sql, streams=streams, **options).run()
        con.execute(
            f"CREATE OR REPLACE TABLE wanted AS {oracle_sql}; CREATE OR REPLACE TABLE got AS FROM wanted LIMIT 0"
        )
        sink.load(con)
        got, wanted = (in_any_order(query(con, f"SELECT {_comparable(con)} FROM {each}")) for each in ("got", "wanted"))
        assert_close(got, wanted, f"after run {number + 1} of {runs} into {type(sink).__name__}")
    assert ubik_duck.stream(sql, streams=streams, **options).run().rows_out == stats.rows_out
    assert stats.late == 0


def _comparable(con):
    """Return the columns with times as text, since Python has no infinite one."""
    types = con.sql("FROM wanted").types
    return ", ".join(f"#{i}::VARCHAR" if "TIME" in str(kind) else f"#{i}" for i, kind in enumerate(types, 1))


def can_check(case):
    return not (case.get("error") or "state_ttl" in str(case.directives.get("options")))


def run_again_and_again(case, folder):
    """Half the cases have a delay that makes no row late, so that final results come between the provisional ones."""
    rng = random.Random(f"{case.seed} {case.one_line}")
    has_window = re.search(r"TUMBLE|HOP|SESSION|CUMULATE", case.sql)  # which leaves out a row with no time
    subtracts = re.search(r"ts\)? ?- ?(\w+\.|min\(|lag\()", case.sql)  # which DuckDB cannot do with infinite times
    odd_times = ["2036-01-01 00:00:00"] if has_window else [None] if subtracts else [None, None, "infinity"]
    delay = rng.choice([None, f"{DISORDER + 30}s"])
    if not delay and "infinity" in odd_times:
        odd_times.append("-infinity")
    oracle_sql = one_shot(case.oracle.replace(", part", ""))
    sink = rng.choice(sinks.LOCAL)(folder)
    options = {"watermark_delay": delay, "batch_rows": 7} if delay else {}
    check_runs(case.sql, oracle_sql, sink, folder, rng, odd_times=odd_times, **options)
