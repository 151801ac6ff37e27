"""A table that the user has made or edited, in DuckDB and in PostgreSQL: it mirrors the result, or the job stops."""

import duckdb
import pytest
from support import every, refusal
from support.jobs import SUMS, TOP_TWO, UNKEYED, UNPAID, OutTable, TableJob
from support.postgres import PostgresTable

from ubik_duck.connectors.schemes import parse_target
from ubik_duck.connectors.sink import Delivery, Refused, Revision
from ubik_duck.duck.engine import carry, open_threadless
from ubik_duck.duck.results import Results
from ubik_duck.options import Options

pytestmark = pytest.mark.xdist_group("postgres")

BIG = 2**53 + 1
only_postgres = pytest.mark.parametrize("table", ["postgres"], indirect=True)
only_duckdb = pytest.mark.parametrize("table", ["duckdb"], indirect=True)


@pytest.fixture(params=["duckdb", "postgres"])
def table(request, tmp_path):
    if request.param == "duckdb":
        return OutTable(tmp_path / "out.duckdb")
    return PostgresTable(request.getfixturevalue("postgres"))


class Mirror(TableJob):
    """A job whose table may have other types and more columns than the result."""

    def gives_the_answer(self, *pairs, columns="*", **options):
        self.run(*pairs, **options)
        return spelled(self.execute(f"SELECT {columns} FROM out")) == spelled(self.answer())


def spelled(rows):
    return sorted([str(value) for value in row] for row in rows)


@pytest.fixture
def job(tmp_path, table):
    return lambda sql, **options: Mirror(tmp_path, sql, table, **options)


class Direct:
    """Gives deliveries straight to the table's sink. A row is SQL for its step, 1 for a delete, and its k and v."""

    def __init__(self, table, revision=Revision.NONE):
        self.sink, self.revision = parse_target(table.to).open(Options(), None), revision
        self.first, self.receipt = 0, {}

    def deliver(self, *rows, **fields):
        con = open_threadless()
        values = ", ".join(f"({row})" for row in rows)
        sql = f"SELECT step::BIGINT, is_delete::BIGINT, c0, c1 FROM (VALUES {values}) t(step, is_delete, c0, c1)"
        page = carry(con, sql)
        results = Results(page.select([2, 3]), ["k", "v"], list(map(str, con.sql(sql).types[2:])))
        keys = (0,) if self.revision is Revision.BY_KEY else None
        delivery = Delivery(
            "job", self.first, results, self.receipt, keys, self.revision, steps=page[0], deletes=page[1], **fields
        )
        try:
            self.receipt, self.first = self.sink.deliver(delivery), delivery.end
        finally:
            self.sink.close()

    def refuses(self, *rows, **fields):
        with pytest.raises(Refused) as caught:
            self.deliver(*rows, **fields)
        return caught.value


@pytest.mark.parametrize(
    ("sql", "emit", "key"),
    every(
        7,
        [
            (SUMS, "final", "PRIMARY KEY"),
            (SUMS, "updates", "UNIQUE"),
            (UNPAID.replace("due", "s"), "changes", "PRIMARY KEY"),
            (TOP_TWO, "final", "PRIMARY KEY"),
            (TOP_TWO, "changes", "UNIQUE"),
            ("SELECT upper(k) AS k, sum(v) AS s FROM e GROUP BY e.k", "changes", "PRIMARY KEY"),
            ("SELECT upper(k) AS k, sum(v) AS s FROM e GROUP BY e.k", "final", "UNIQUE"),
        ],
    ),
)
@pytest.mark.usefixtures("small_deliveries")
def test_a_row_is_updated_in_place(job, table, sql, emit, key):
    job, cascade = job(sql, emit=emit), "ON DELETE CASCADE" if isinstance(table, PostgresTable) else ""
    table.run(
        f"CREATE TABLE out (k text {key}, s bigint, note text); CREATE TABLE child (k text REFERENCES out (k) {cascade})"
    )
    job.run(("a", 5), ("b", 2))
    table.run("UPDATE out SET note = 'mine'; INSERT INTO child SELECT k FROM out WHERE lower(k) = 'a'")
    assert job.gives_the_answer(("a", 1), ("c", 4), ("b", -2), columns="k, s")
    assert table.run("SELECT s, note FROM out JOIN child USING (k)") == [(6, "mine")]


@pytest.mark.parametrize(
    "sql",
    every(
        4, [SUMS, UNKEYED, "SELECT sum(v) AS s FROM e", "SELECT k, unnest([min(v), max(v), 0]) AS s FROM e GROUP BY k"]
    ),
)
@pytest.mark.parametrize("emit", ["changes", "final"])
@pytest.mark.long
def test_null_and_repeated_keys_are_paired(job, table, sql, emit):
    job, columns = job(sql, emit=emit, batch_rows=2), "k, s" if sql.startswith("SELECT k") else "s"
    table.run("CREATE TABLE out (k text, s bigint, note text)")
    assert job.gives_the_answer(("a", 1), ("b", 1), (None, 5), ("c", 5), columns=columns)
    assert job.gives_the_answer(("a", -1), (None, -4), ("b", 3), ("d", 5), (None, 4), columns=columns)


@pytest.mark.long
def test_a_column_that_the_job_has_dropped_keeps_no_stale_value(job, table):
    job = job("SELECT k, sum(v) AS s, count(*) AS n FROM e GROUP BY k")
    table.run("CREATE TABLE out (k text, s bigint, n bigint, note text)")
    job.run(("a", 1))
    table.run("UPDATE out SET note = 'mine'")
    job.sql = SUMS
    job.run(("a", 2), evolve=True)
    assert table.run("TABLE out") == [("a", 3, None, "mine")]


@pytest.mark.parametrize(
    ("sql", "emit", "edit", "undo"),
    every(
        5,
        [
            (SUMS, "final", "UPDATE out SET k = 'x' WHERE k = 'a'", "UPDATE out SET k = 'a' WHERE k = 'x'"),
            (SUMS, "changes", "UPDATE out SET k = 'x' WHERE k = 'a'", "UPDATE out SET k = 'a' WHERE k = 'x'"),
            (SUMS, "updates", "ALTER TABLE out RENAME k TO key", "ALTER TABLE out RENAME key TO k"),
            (UNKEYED, "changes", "UPDATE out SET s = 9 WHERE s = 2", "UPDATE out SET s = 2 WHERE s = 9"),
            (SUMS, "final", "ALTER TABLE out RENAME s TO total", "ALTER TABLE out RENAME total TO s"),
        ],
    ),
)
@pytest.mark.slow
def test_an_edited_table_stops_the_job_until_it_is_put_back(job, table, sql, emit, edit, undo):
    job = job(sql, emit=emit)
    job.run(("a", 2), ("b", 3))
    table.run(edit)
    before = table.current()
    refusal("SINK_ERROR", job.run, ("a", 4))
    assert table.current() == before
    table.run(undo)
    assert job.gives_the_answer()


@pytest.mark.long
def test_edits_that_were_accepted_let_later_deletes_miss(job, table):
    job = job(SUMS, emit="changes")
    job.run(("a", 1), ("b", 1), ("c", 1))
    table.run("DELETE FROM out WHERE k <> 'c'")
    table.run(refusal("SINK_ERROR", job.run, ("a", 1)).hint.split(": ")[-1])
    job.run()
    assert job.gives_the_answer(("b", 1))


@pytest.mark.parametrize("revision", [Revision.BY_KEY, Revision.BY_ROW])
def test_a_delete_may_miss_only_after_a_refusal(table, revision):
    sink = Direct(table, revision)
    sink.deliver("0, 0, 'a', 1")
    changes = "1, 1, 'b', 1", "1, 0, 'b', 2"
    assert "lacks the row (b" in refusal("SINK_ERROR", sink.deliver, *changes).message
    sink.deliver(*changes, has_refused=True)
    assert table.current() == [("a", 1), ("b", 2)]


def test_a_delete_of_two_copies_needs_both(table):
    sink = Direct(table, Revision.BY_ROW)
    sink.deliver("0, 0, 'a', 1")
    refusal("SINK_ERROR", sink.deliver, "1, 1, 'a', 1", "1, 1, 'a', 1")


BLIND = "CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);"


@pytest.mark.parametrize(
    ("table", "made"),
    [
        ("duckdb", "CREATE TABLE out (k VARCHAR COLLATE NOCASE, s BIGINT)"),
        ("duckdb", "CREATE TABLE out (k VARCHAR COLLATE NOCASE.NOACCENT, s BIGINT, note VARCHAR)"),
        (
            "postgres",
            "CREATE EXTENSION IF NOT EXISTS citext SCHEMA public; CREATE TABLE out (k public.citext, s bigint)",
        ),
        ("postgres", f"{BLIND} CREATE TABLE out (k text COLLATE blind, s bigint)"),
    ],
    indirect=["table"],
)
@pytest.mark.parametrize("sql", [SUMS, "SELECT k || '' AS k, sum(v) AS s FROM e GROUP BY e.k"])
@pytest.mark.long
def test_keys_compare_as_in_the_query(job, table, made, sql):
    job = job(sql, emit="changes")
    table.run(made)
    job.run(("A", 1), ("a", 1), ("á", 1))
    assert job.gives_the_answer(("a", 2), columns="k, s") and job.gives_the_answer(("A", 4), columns="k, s")


@only_duckdb
@pytest.mark.long
def test_nested_keys_compare_as_in_the_query(job, table):
    job = job("SELECT {'a': k} AS key, sum(v) AS s FROM e GROUP BY 1")
    table.run("CREATE TABLE out AS SELECT {'a': '' COLLATE NOCASE} AS key, 0::BIGINT AS s LIMIT 0")
    job.run(("A", 1), ("a", 1))
    assert job.gives_the_answer(("a", 2))


@only_duckdb
@pytest.mark.long
def test_keys_compare_as_in_the_query_whatever_a_shared_database_has_set(job, table):
    job = job(SUMS, emit="changes")
    with duckdb.connect(table.path) as con:
        con.execute("SET GLOBAL default_collation = 'nocase'")
        job.run(("A", 1), ("a", 1))
        assert job.gives_the_answer(("a", 2))
        assert con.execute("SELECT 'a' = 'A'").fetchall() == [(True,)]


TRIGGER = """CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {}; RETURN NEW; END $$;
    CREATE TRIGGER t {} ON out FOR EACH ROW EXECUTE FUNCTION f()"""


@only_postgres
@pytest.mark.parametrize(
    ("body", "when"),
    every(
        2,
        [
            ("NEW.k = lower(NEW.k)", "BEFORE INSERT"),
            ("UPDATE {}.out SET k = lower(k)", "AFTER INSERT"),
            ("RETURN NULL", "BEFORE INSERT"),
        ],
    ),
)
def test_a_trigger_may_not_rewrite_the_key(job, table, body, when):
    job = job(SUMS)
    table.run("CREATE TABLE out (k text, s bigint);" + TRIGGER.format(body.format(table.schema), when))
    assert "trigger" in refusal("SINK_ERROR", job.run, ("A", 1)).hint and not table.current()
    table.run("DROP TRIGGER t ON out")
    assert job.gives_the_answer(("A", 1))


@only_postgres
@pytest.mark.parametrize(("lacking", "v"), every(2, [("DELETE", -1), ("UPDATE", 1)]))
def test_row_security_may_not_hold_a_change_back(job, table, lacking, v):
    role = f"role_{table.schema}"
    policies = (
        f"CREATE POLICY p{name} ON out FOR {name} USING (true)"
        for name in ("SELECT", "UPDATE", "DELETE")
        if name != lacking
    )
    table.run(f"""
        CREATE ROLE {role} LOGIN PASSWORD 'p'; GRANT ALL ON SCHEMA {table.schema} TO {role};
        GRANT TEMP ON DATABASE postgres TO {role}; CREATE TABLE out (k text, due bigint); ALTER TABLE out OWNER TO {role};
        ALTER TABLE out ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE POLICY adds ON out FOR INSERT WITH CHECK (true); {"; ".join(policies)}""")
    table.to = table.server.url(f"{table.schema}.out", role, "p")
    job = job(UNPAID)
    job.run(("a", 1))
    assert f"policy for {lacking}" in refusal("SINK_ERROR", job.run, ("a", v)).hint
    table.run(f"CREATE POLICY rest ON out FOR {lacking} USING (true)")
    assert job.gives_the_answer()


PARTITIONED = """CREATE TABLE out (k text, s bigint) PARTITION BY LIST (k);
    CREATE TABLE a PARTITION OF out FOR VALUES IN ('a'); CREATE TABLE rest PARTITION OF out DEFAULT"""


@only_postgres
@pytest.mark.parametrize("truncated", every(2, ["out", "a"]))
def test_a_running_job_notices_a_truncated_partition(job, table, truncated, monkeypatch):
    monkeypatch.setattr("ubik_duck.connectors.postgres.sink._SMALL_TABLE_ROWS", -100)
    table.run(PARTITIONED)
    with job("SELECT k, v AS s FROM e", batch_rows=1).stream(*[("a", 1)] * 4) as stream:
        next(stream), next(stream), next(stream)
        table.run(f"TRUNCATE {truncated}")
        assert "no longer has" in refusal("SINK_ERROR", next, stream).message


@pytest.mark.long
def test_a_running_job_notices_an_edited_key(job, table):
    with job(SUMS, emit="updates", batch_rows=1).stream(*[("a", 1)] * 4) as stream:
        next(stream), next(stream), next(stream)
        table.run("UPDATE out SET k = 'x'")
        assert "its keys" in refusal("SINK_ERROR", next, stream).message


@only_postgres
@pytest.mark.parametrize("made", every(2, ["", PARTITIONED]))
@pytest.mark.usefixtures("small_deliveries")
def test_every_table_may_be_published(job, table, made):
    job = job(UNPAID.replace("due", "s"))
    table.run(f"CREATE PUBLICATION everything FOR ALL TABLES; {made}")
    try:
        job.run(("a", 1), ("b", 1), ("c", 1))
        assert job.gives_the_answer(("a", 1), ("b", -1), ("c", 1))
    finally:
        table.run("DROP PUBLICATION everything")


@only_postgres
def test_an_inet_column_takes_addresses(job, table):
    job = job(SUMS)
    table.run("CREATE TABLE out (k inet, s bigint)")
    job.run(("10.0.0.1", 1), ("10.0.0.1/8", 1), ("::1", 1))
    assert job.gives_the_answer(("10.0.0.1", 2), columns="abbrev(k), s")


@only_postgres
@pytest.mark.parametrize(("kind", "same", "other"), [("inet", "10.0.0.1", "10.0.0.1/32"), ("jsonb", "[1, 2]", "[1,2]")])
def test_a_key_has_one_spelling_and_a_value_may_have_another(table, kind, same, other):
    table.run(f"CREATE TABLE out (k {kind}, v {kind})")
    sink = Direct(table, Revision.BY_KEY)
    assert list(sink.refuses(f"0, 0, '{same}', '{other}'", f"0, 0, '{other}', '{same}'").causes) == [1]


@pytest.mark.parametrize(
    ("column", "bad", "words"),
    every(
        2,
        [
            ("smallint", "100000", ""),
            ("integer CHECK (v < 9)", "9", "v"),
            ("integer NOT NULL", "NULL", "v"),
            ("integer REFERENCES parent", "7", "parent"),
            ("real", "16777217", "would change"),
        ],
    ),
)
@pytest.mark.parametrize("ends_commit", every(2, [True, False]))
@pytest.mark.parametrize("revision", every(3, list(Revision)))
def test_rows_that_the_table_cannot_take_are_refused(table, column, bad, words, ends_commit, revision):
    table.run(
        f"CREATE TABLE parent (v integer PRIMARY KEY); INSERT INTO parent VALUES (1); CREATE TABLE out (k text, v {column})"
    )
    sink = Direct(table, revision)
    sink.deliver("0, 0, 'a', 1")
    refused = sink.refuses(
        "1, 0, 'b', 1", f"1, 0, 'c', {bad}", "1, 0, 'd', 1", f"1, 0, 'e', {bad}", ends_commit=ends_commit
    )
    assert sorted(refused.causes) == [1, 3] and words in refused.causes[1] and refused.hint
    assert table.current() == [("a", 1)]
    sink.deliver("1, 0, 'b', 1", "1, 0, 'd', 1", has_refused=True)
    if revision is not Revision.NONE:
        sink.deliver(f"2, 1, 'c', {bad}", "2, 1, 'd', 1", "2, 0, 'd', 1", has_refused=True)
    assert table.current() == [("a", 1), ("b", 1), ("d", 1)]


def test_an_update_that_breaks_a_constraint_is_refused(table):
    table.run("CREATE TABLE out (k text PRIMARY KEY, v integer CHECK (v < 9))")
    sink = Direct(table, Revision.BY_KEY)
    sink.deliver("0, 0, 'a', 1", "0, 0, 'b', 1")
    assert list(sink.refuses("2, 0, 'a', 2", "2, 0, 'b', 9").causes) == [1]
    assert table.current() == [("a", 1), ("b", 1)]


def test_of_rows_with_one_unique_value_the_first_is_taken(table):
    table.run("CREATE TABLE out (k text, v integer UNIQUE)")
    sink = Direct(table)
    sink.deliver("0, 0, 'a', 1")
    assert sorted(sink.refuses("1, 0, 'b', 1", "1, 0, 'c', 2", "1, 0, 'd', 2").causes) == [0, 2]


@pytest.mark.parametrize("revision", [Revision.NONE, Revision.BY_KEY])
def test_a_fault_of_the_table_refuses_no_row(job, table, revision):
    table.run("CREATE TABLE out (k text, v bigint, mine integer NOT NULL)")
    job = job("SELECT k, v FROM e" if revision is Revision.NONE else "SELECT k, max(v) AS v FROM e GROUP BY k")
    assert "mine" in refusal("SINK_ERROR", job.run, ("a", 1)).message


@only_postgres
@pytest.mark.parametrize(
    ("good", "bad", "words"),
    [
        ("'x'", "'x' || chr(0)", '"v" has a NUL'),
        ("DATE '2026-01-01'", "DATE '5000-01-01 (BC)'", "out of range"),
        ("{'a': 'x'}", "{'a': chr(0)}", "u0000"),
    ],
)
@pytest.mark.parametrize("ends_commit", [True, False])
def test_values_that_postgres_cannot_hold_are_refused(table, good, bad, words, ends_commit):
    sink = Direct(table, Revision.BY_ROW if ends_commit else Revision.NONE)
    refused = sink.refuses(f"0, 0, 'a', {bad}", f"0, 0, 'b', {good}", f"0, 0, 'c', {bad}", ends_commit=ends_commit)
    assert sorted(refused.causes) == [0, 2] and words in refused.causes[0]
    sink.deliver(f"0, 0, 'b', {good}", has_refused=True)
    if ends_commit:
        sink.deliver(f"1, 1, 'a', {bad}", has_refused=True)
    assert table.run("SELECT k FROM out") == [("b",)]


@pytest.mark.parametrize("shape", every(2, ["{}", "[{}]"]))
@pytest.mark.parametrize("ends_commit", [True, False], ids=["stored", "staged"])
def test_widening_rounds_no_integer(table, shape, ends_commit):
    sink = Direct(table)
    sink.deliver(f"0, 0, 'a', {shape.format(BIG)}", ends_commit=ends_commit)
    assert str(BIG) in refusal("SINK_ERROR", sink.deliver, f"1, 0, 'b', {shape.format('0.5::DOUBLE')}").message


@only_duckdb
@pytest.mark.parametrize("shape", every(3, ["{{'id': {big}, 'x': {x}}}", "MAP {{{big}: [{x}]}}", "({big}, {x})"]))
def test_only_the_integers_that_widen_are_held_to_that(table, shape):
    sink = Direct(table)
    sink.deliver(f"0, 0, 'a', {shape.format(big=BIG, x=2**53)}")
    sink.deliver(f"1, 0, 'a', {shape.format(big=BIG, x='0.5::DOUBLE')}")
    refusal("SINK_ERROR", sink.deliver, f"2, 0, 'a', {shape.format(big='1::DOUBLE', x='1::DOUBLE')}")


@pytest.mark.long
def test_the_way_out_of_rounding_keeps_both_values(job, table):
    job = job("SELECT k, v FROM e")
    job.run(("a", BIG))
    table.run(refusal("SINK_ERROR", job.run, ("b", 0.5), schema="v DOUBLE").hint.split(": ")[-1])
    job.run(schema="v DOUBLE")
    assert spelled(table.current()) == [["a", str(BIG)], ["b", "0.5"]]


@pytest.mark.parametrize("emit", every(2, ["changes", "final"]))
@pytest.mark.slow
def test_a_refused_update_leaves_the_row_with_all_that_is_the_users(job, table, emit):
    table.run("CREATE TABLE out (k text PRIMARY KEY, v bigint CHECK (v < 10), note text)")
    job = job("SELECT k, sum(v)::BIGINT AS v FROM e GROUP BY k HAVING sum(v) <> 0", emit=emit, on_error="skip")
    job.run(("a", 1))
    table.run("UPDATE out SET note = 'mine'")
    with pytest.warns(UserWarning, match="skipped"):
        job.run(("a", 100))
    assert table.run("SELECT * FROM out") == [("a", 1, "mine")]
    job.run(("a", -99))
    assert table.run("SELECT * FROM out") == [("a", 2, "mine")]
    with pytest.warns(UserWarning, match="skipped"):
        job.run(("a", 100))
    job.run(("a", -102))
    assert table.run("SELECT * FROM out") == []


@pytest.mark.parametrize(
    ("selected", "emit"), every(2, [("k", "changes"), ("k", "final"), ("k || '' AS k", "changes")])
)
@pytest.mark.long
def test_a_row_that_is_refused_only_in_passing_stops_nothing(job, table, selected, emit):
    table.run("CREATE TABLE out (k text, v bigint CHECK (v >= 0))")
    job = job(f"SELECT {selected}, sum(v)::BIGINT AS v FROM e GROUP BY e.k", emit=emit, batch_rows=1)
    assert job.gives_the_answer(("a", -1), ("b", 1), ("a", 5))
    assert '"v":-5' in refusal("BAD_ROW", job.run, ("b", -6)).message
    assert job.gives_the_answer(("b", 7))


_RAISES = """CREATE FUNCTION picky() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN IF NEW.k = ''x'' THEN RAISE EXCEPTION ''no x''; END IF; RETURN NEW; END';
    CREATE TRIGGER picky BEFORE INSERT ON out FOR EACH ROW EXECUTE FUNCTION picky()"""


@pytest.mark.parametrize(
    ("table", "made", "bad"),
    every(
        2,
        [
            ("duckdb", "(k text, v bigint); CREATE UNIQUE INDEX one ON out (v)", ("x", 1)),
            ("duckdb", "(k text CHECK (k::int > 0), v bigint)", ("x", 9)),
            ("postgres", f"(k text, v bigint); {_RAISES}", ("x", 9)),
            ("duckdb", "(k text, v bigint, n int AS (k::int))", ("x", 9)),
        ],
    ),
    indirect=["table"],
)
def test_a_row_that_fails_in_any_other_way_is_refused(job, table, made, bad):
    table.run(f"CREATE TABLE out {made}")
    job = job("SELECT k, v FROM e", schema="k VARCHAR")
    assert '"k":"x"' in refusal("BAD_ROW", job.run, ("1", 1), bad, ("2", 2)).message
    with pytest.warns(UserWarning, match="skipped"):
        job.run(on_error="skip")
    assert sorted(table.run("SELECT k, v FROM out")) == [("1", 1), ("2", 2)]


@only_duckdb
def test_a_column_that_cannot_widen_refuses_the_rows_that_need_that(job, table):
    table.run("CREATE TABLE out (k text, v bigint CHECK (v > 0))")
    job = job("SELECT k, v FROM e")
    job.run(("a", 1))
    assert "ALTER TABLE" in refusal("BAD_ROW", job.run, ("b", 0.5), schema="v DOUBLE").hint
