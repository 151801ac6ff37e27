"""Each workload beside DuckDB's one-shot query and ubik-sql. Results are checked before anything is timed."""

import statistics

import duckdb

from . import data
from .measure import contend, middle

COMPARED = ("tumble", "plain", "wide", "hop", "sketch", "ordered")
KEYS = ("w", "merchant", "region", "user_id", "order_id")
TOLERANCE = {"users": 0.05, "p99": 0.0099}


def check(name, source, file, kept="true", **options):
    """Stops if our results over the source differ from DuckDB's exact ones over the `kept` rows of a file."""
    streaming, one_shot = data.workloads()[name]
    got, expected = str(data.CACHE / "got.parquet"), str(data.CACHE / "expected.parquet")
    contend("ubik-duck", source, streaming, save=got, **options)
    contend("duckdb", file, one_shot.replace("FROM orders", f"FROM (FROM orders WHERE {kept})"), save=expected)
    con = duckdb.connect().execute("SET enable_progress_bar = false")
    ours, columns = con.read_parquet(got), con.read_parquet(expected).columns
    if "_op" in ours.columns:
        listed = ", ".join(columns)
        ours = ours.aggregate(f"{listed}, sum(if(_op = 'insert', 1, -1)) AS copies", listed).filter("copies <> 0")
    ours.create("a")
    con.read_parquet(expected).create("b")
    keys = ", ".join(column for column in columns if column in KEYS)
    joined = f"a FULL JOIN b USING ({keys})" if keys else "a POSITIONAL JOIN b"
    agree = " AND ".join(
        f"abs(a.{c} - b.{c}) <= {TOLERANCE.get(c, 1e-9)} * abs(b.{c})" for c in columns if c not in KEYS
    )
    counts = [con.table(table).count("*").fetchall()[0][0] for table in "ab"]
    differing = con.sql(f"SELECT count(*) FROM {joined} WHERE ({agree}) IS NOT TRUE").fetchall()[0][0]
    if wrong := differing or abs(counts[0] - counts[1]):
        raise SystemExit(f"{name}: {wrong} results differ from DuckDB's")


def queries_to_time(name):
    """DuckDB's own sketches are the fair thing to time; the exact functions only check ours."""
    streaming, exact = data.workloads()[name]
    return streaming, exact.replace("count(DISTINCT ", "approx_count_distinct(").replace(
        " quantile(", " approx_quantile("
    )


def race(name, source, engines, repeats, **options):
    check(name, source, source, **options)
    streaming, one_shot = queries_to_time(name)
    rounds = [
        [contend(each, source, one_shot if each == "duckdb" else streaming, **options) for each in engines]
        for _ in range(repeats)
    ]
    return [middle(usages) for usages in zip(*rounds, strict=True)]


def speed(args):
    print("| Workload | ubik-duck | Peak memory | DuckDB one-shot | ubik-sql | Over DuckDB | Faster than ubik-sql |")
    print("|---|---|---|---|---|---|---|")
    seconds = {}
    cases = [(name, name, data.orders(args.rows)) for name in (*COMPARED, "session")]
    cases += [(f"tumble, {kind}", "tumble", data.orders(args.rows, kind)) for kind in ("csv", "parquet")]
    cases += [(f"tumble, {count:,} files", "tumble", data.small_files(count)) for count in (1000, 10_000)]
    for label, name, source in cases:
        engines = ["ubik-duck", "duckdb", *["ubik-sql"] * (label in COMPARED)]
        ours, duck, *peer = usages = race(name, source, engines, args.repeats)
        theirs, ratio = (f"{peer[0].seconds:.1f} s", f"{peer[0].seconds / ours.seconds:.2f}x") if peer else ("", "")
        cells = [label, f"{ours.seconds:.1f} s", f"{ours.megabytes:.0f} MB", f"{duck.seconds:.1f} s", theirs]
        print("|", " | ".join([*cells, f"{ours.seconds / duck.seconds:.2f}x", ratio]), "|", flush=True)
        if peer:
            seconds[name] = [usage.seconds for usage in usages]
    print(f"\nGeometric mean against ubik-sql: {statistics.geometric_mean(s[2] / s[0] for s in seconds.values()):.2f}x")
    chart(seconds, args.rows, data.CACHE / "speed.png")


def chart(seconds, rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    series = (
        ("DuckDB, one shot", 1, "#b0b0b0"),
        ("ubik-duck, checkpoint on", 0, "#2a6f97"),
        ("ubik-sql 1.3.0", 2, "#d9a066"),
    )
    for place, (label, engine, colour) in enumerate(series):
        heights = [times[engine] for times in seconds.values()]
        bars = axes.bar([i + 0.27 * (place - 1) for i in range(len(seconds))], heights, 0.27, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(seconds)), seconds)
    axes.set_ylabel(f"seconds for {rows:,} rows")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def suffix(args):
    names, source = ("sum", "sumIf"), data.orders(args.rows)
    for name in names:
        check(name, source, source)
    rounds = [[contend("ubik-duck", source, data.workloads()[n][0]) for n in names] for _ in range(3 * args.repeats)]
    plain, conditional = map(middle, zip(*rounds, strict=True))
    print(f"sum {plain.seconds:.2f} s, sumIf {conditional.seconds:.2f} s: {conditional.seconds / plain.seconds:.2f}x")


def dirty(args):
    """The tumble workload with 1% late and 0.1% bad rows."""
    sources = data.orders(args.rows), data.dirty_orders(args.rows)
    check("tumble", sources[1], sources[0], data.UNSPOILED, on_error="skip")
    sql = data.workloads()["tumble"][0]
    rounds = [[contend("ubik-duck", source, sql, on_error="skip") for source in sources] for _ in range(args.repeats)]
    clean, spoiled = (middle(usages).seconds for usages in zip(*rounds, strict=True))
    print(f"clean {clean:.1f} s, with late and bad rows {spoiled:.1f} s: {spoiled / clean:.2f}x")
