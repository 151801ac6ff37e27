"""Messages whose key the user has chosen."""

import time

import pytest
from support import append, at, compacted, folded, oracle, query, refusal, run_rows

import ubik_duck

pytest.importorskip("confluent_kafka")
from scripts import kafka_broker
from ubik_duck.runtime.cautions import about_options

pytestmark = pytest.mark.xdist_group("kafka")
real = pytest.mark.skipif(not kafka_broker.can_run(), reason="needs a real broker, and so Java and Maven")
SUMS = "SELECT k, j, sum(v)::INT AS s FROM e GROUP BY k, j"
WINDOWS = "SELECT window_start, k, sum(v) AS s FROM e GROUP BY k, TUMBLE(ts, INTERVAL 1 MINUTE)"


@pytest.fixture
def source(tmp_path):
    return append(tmp_path / "e.ndjson", [at(v, k=v % 3, j=v % 2, v=v) for v in range(12)])


def sent(cluster, topic):
    time.sleep(0.3)  # the broker writes a transaction's marker after it has answered
    return cluster.committed(topic)


def by_duckdb(sql, source):
    return sorted(query(oracle(), f"WITH e AS (FROM '{source}') {sql}"), key=repr)


@real
@pytest.mark.slow
def test_appended_rows_are_only_keyed_and_the_key_stays(cluster, source, tmp_path):
    topic = cluster.topic()
    options = {"to": cluster.url(topic), "checkpoint": tmp_path / "job.duckdb"}
    run_rows("SELECT v, k FROM e", source, to_key="K", **options)
    messages = sorted(sent(cluster, topic), key=lambda message: message[0]["k"])
    assert messages == [({"k": k}, {"v": v, "k": k}) for k in range(3) for v in range(k, 12, 3)]
    for changed in ({}, {"to_key": "v"}, {"to_key": "v", "evolve": True}):
        error = refusal("CHECKPOINT_JOB_MISMATCH", run_rows, "SELECT v, k FROM e", source, **options | changed)
        assert "to_key was 'k'" in error.message


@real
@pytest.mark.long
def test_a_new_sink_may_have_another_key(cluster, source, tmp_path):
    old, new = cluster.topic(), cluster.topic()
    for v, (topic, to_key) in enumerate([(old, "k"), (new, "v"), (new, "v")]):
        options = {"to": cluster.url(topic), "checkpoint": tmp_path / "job.duckdb", "evolve": v == 1}
        run_rows("SELECT v, k FROM e", append(source, [{"k": 0, "v": v}]), to_key=to_key, **options)
    assert sorted(key["v"] for key, _ in sent(cluster, new)) == [1, 2]


@real
@pytest.mark.long
@pytest.mark.parametrize(
    ("sql", "to_key", "emit"),
    [
        (SUMS, "j, k", "updates"),
        (SUMS, "j, k", "final"),
        (f"{SUMS} HAVING s < 20", "k, j", "changes"),
        (f"{SUMS} HAVING s < 20", "s, k, j", "changes"),
        (f"{SUMS} ORDER BY s DESC LIMIT 2", "j, k", "final"),
    ],
)
def test_a_compacted_topic_equals_the_result(cluster, source, tmp_path, sql, to_key, emit):
    topic = cluster.topic()
    options = {"to": cluster.url(topic), "to_key": to_key, "emit": emit, "checkpoint": tmp_path / "job.duckdb"}
    for v in (1, 9):
        run_rows(sql, append(source, [{"k": k, "j": 0, "v": v + k} for k in range(3)]), **options)
    messages = sent(cluster, topic)
    assert {", ".join(key) for key, _ in messages} == {to_key}
    assert compacted(messages) == by_duckdb(sql, source)


@real
@pytest.mark.long
def test_changes_with_no_key_of_their_own_are_keyed_with_their_op(cluster, source, tmp_path):
    topic, sql = cluster.topic(), "SELECT k, sum(v)::INT AS s FROM e GROUP BY k, j"
    options = {"to": cluster.url(topic), "to_key": "k", "emit": "changes", "checkpoint": tmp_path / "job.duckdb"}
    for v in (1, 9):
        run_rows(sql, append(source, [{"k": k, "j": 0, "v": v} for k in range(3)]), **options)
    messages = sent(cluster, topic)
    assert all(key == {"k": row["k"]} for key, row in messages)
    assert folded(row.values() for _, row in messages) == by_duckdb(sql, source)


@real
@pytest.mark.long
def test_final_windows_take_any_key(cluster, source, tmp_path):
    topic, options = cluster.topic(), {"to_key": "k", "flush": False, "checkpoint": tmp_path / "job.duckdb"}
    for minute in (1, 2):
        run_rows(WINDOWS, append(source, [at(60 * minute, k=0, v=1)]), to=cluster.url(topic), **options)
    assert sorted((key["k"], row["s"]) for key, row in sent(cluster, topic)) == [(0, 1), (0, 18), (1, 22), (2, 26)]


@pytest.mark.parametrize(
    ("sql", "options", "said"),
    [
        (SUMS, {"to_key": "shop"}, "choose among k, j, s"),
        (SUMS, {"to_key": "k"}, "lacks j"),
        (SUMS, {"to_key": "k", "emit": "changes"}, "to_key='k, j'"),
        (SUMS, {"to_key": "k, j, s", "follow": True}, "would not delete the old key"),
        ("SELECT sum(v) AS s FROM e", {"to_key": "s"}, "emit='changes'"),
        (WINDOWS, {"to_key": "k"}, "flush=False"),
    ],
)
def test_a_key_that_would_spoil_a_compacted_topic_is_refused(source, tmp_path, sql, options, said):
    options = options | {"to": "kafka://127.0.0.1:1/t", "checkpoint": tmp_path / "job.duckdb"}
    error = refusal("USAGE", ubik_duck.stream, sql, source, **options)
    assert said in f"{error.message} {error.hint}"


@pytest.mark.parametrize(
    ("sql", "options"), [(SUMS, {"checkpoint": None}), (WINDOWS, {"follow": True}), (WINDOWS, {"flush": True})]
)
def test_a_result_that_is_sent_once_takes_any_key(source, tmp_path, sql, options):
    options = {"to": "kafka://127.0.0.1:1/t", "checkpoint": tmp_path / "job.duckdb"} | options
    ubik_duck.stream(sql, source, to_key="k", **options).close()


@real
@pytest.mark.long
def test_a_provisional_window_is_amended_under_a_wider_key(cluster, source, tmp_path):
    topic = cluster.topic()
    options = {"to": cluster.url(topic), "to_key": "k, window_start, s", "checkpoint": tmp_path / "job.duckdb"}
    for v in (1, 2):
        run_rows(WINDOWS, append(source, [at(30, k=0, v=v)]), **options)
    assert [row[1:] for row in compacted(sent(cluster, topic))] == by_duckdb(
        "SELECT k, sum(v) FROM e GROUP BY k", source
    )


def test_it_is_for_topics(source, tmp_path):
    stream = ubik_duck.stream(SUMS, source, to=tmp_path / "out.csv", to_key="k")
    assert list(about_options(stream._job)) == ["to_key has no effect: no Kafka topic is written."]
