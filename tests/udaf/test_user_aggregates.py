import pyarrow as pa
from support import append, at, oracle, refusal, run_rows

import ubik_duck


def register_span(name, **changes):
    definition = {
        "update": lambda xs: {"lo": min(xs.to_pylist()), "hi": max(xs.to_pylist())},
        "merge": lambda a, b: {"lo": min(a["lo"], b["lo"]), "hi": max(a["hi"], b["hi"])},
        "finish": lambda state: state["hi"] - state["lo"],
        "state_type": "STRUCT(lo BIGINT, hi BIGINT)",
        "result_type": "BIGINT",
    }
    ubik_duck.register_aggregate(name, **definition | changes)


def test_it_takes_suffixes_windows_and_checkpoints(tmp_path):
    register_span("span")
    sql = "SELECT span(v), spanIf(v, v > 1), spanMap(v, v % 2), spanIf(v, false) FROM e GROUP BY SESSION(ts, INTERVAL 5 SECOND)"
    source, job = append(tmp_path / "e.ndjson", [at(1, v=1), at(2, v=4), at(3, v=None)]), tmp_path / "job.duckdb"
    assert run_rows(sql, source, checkpoint=job, flush=False, batch_rows=1) == []
    append(source, [at(4, v=9), at(60, v=2)])
    assert run_rows(sql, source, checkpoint=job) == [(8, 5, [(0, 0), (1, 8)], None), (0, 0, [(0, 0)], None)]


def test_its_states_merge_only_under_the_same_version(tmp_path):
    register_span("versioned")
    con, rows, job = oracle(), pa.table({"v": [1, 5, 7]}), tmp_path / "job.duckdb"
    ubik_duck.stream("SELECT versionedState(v) AS st FROM e GROUP BY v % 5", rows).relation(con).create("states")
    assert ubik_duck.sql(con, "SELECT versionedMerge(st) FROM states").fetchall() == [(6,)]
    run_rows("SELECT versioned(v) FROM e", rows, checkpoint=job)
    register_span("versioned", version=2)
    assert (
        "version"
        in refusal("ILLEGAL_TYPE_OF_ARGUMENT", ubik_duck.sql, con, "SELECT versionedMerge(st) FROM states").message
    )
    assert (
        "version"
        in refusal("CHECKPOINT_JOB_MISMATCH", run_rows, "SELECT versioned(v) FROM e", rows, checkpoint=job).message
    )


def test_without_a_state_it_runs_only_one_off():
    register_span("stateless", state_type=None)
    assert ubik_duck.sql(oracle(), "SELECT statelessIf(i, i > 1) FROM range(5) r(i)").fetchall() == [(2,)]
    assert (
        "stateless"
        in refusal("DURABILITY_NOT_SUPPORTED", ubik_duck.stream, "SELECT stateless(v) FROM e", [{"v": 1}]).message
    )


def test_an_order_dependent_one_sees_arrival_order():
    settings = {"merge": str.__add__, "state_type": "VARCHAR", "result_type": "VARCHAR", "order_dependent": True}
    ubik_duck.register_aggregate("glue", update=lambda xs: "".join(xs.to_pylist()), **settings)
    rows = [at(i, s=letter) for i, letter in enumerate("stream")]
    assert run_rows("SELECT glue(s), glue(s ORDER BY s) FROM e", rows, batch_rows=2) == [("stream", "aemrst")]
    refusal(
        "NOT_SUPPORTED", run_rows, "SELECT glue(s) FROM e GROUP BY HOP(ts, INTERVAL 1 SECOND, INTERVAL 2 SECOND)", rows
    )


def test_an_exception_names_it_and_leaves_the_checkpoint_whole(tmp_path):
    job = ("SELECT fragile(v) FROM e", pa.table({"v": [1, 2, 3, 9]}))
    options = {"checkpoint": tmp_path / "job.duckdb", "batch_rows": 2, "on_error": "skip"}
    register_span("fragile", finish=lambda state: 1 // 0)
    assert "fragile failed: ZeroDivisionError" in refusal("RUNTIME_ERROR", run_rows, *job, **options).message
    register_span("fragile")
    assert run_rows(*job, **options) == [(8,)]


def test_booleans_and_two_arguments():
    def update(a, b):
        return a.to_pylist() == b.to_pylist()

    ubik_duck.register_aggregate(
        "same", update=update, merge=bool.__and__, state_type="BOOLEAN", result_type="BOOLEAN", arguments=2
    )
    assert run_rows(
        "SELECT same(a, a), same(a, b) FROM e", pa.table({"a": [True, False], "b": [True, True]}), batch_rows=1
    ) == [(True, False)]


def test_a_built_in_name_is_refused():
    for name in ("sum", "upper", "a b"):
        refusal("USAGE", register_span, name)
