"""What a sink's messages have for keys, where they land, and which can never be sent."""

import contextlib
import random
import time
import uuid

import pyarrow as pa
import pytest
from support import append, compacted, every, run_rows

kafka = pytest.importorskip("confluent_kafka")
from scripts import kafka_broker  # noqa: E402
from ubik_duck.checkpoint.migrate.connectors import receipt as migrated  # noqa: E402
from ubik_duck.connectors.kafka import sink as kafka_sink  # noqa: E402
from ubik_duck.connectors.sink import Delivery, Refused  # noqa: E402
from ubik_duck.duck.engine import scratch  # noqa: E402
from ubik_duck.duck.results import Results  # noqa: E402

pytestmark = [
    pytest.mark.xdist_group("kafka"),
    pytest.mark.skipif(not kafka_broker.can_run(), reason="needs a real broker, and so Java and Maven"),
]
NEW = {"new": True}
KEYS = "SELECT range AS k FROM range(20)"


def results(sql):
    relation = scratch().sql(sql)
    table = relation.to_arrow_table()
    return Results(
        table.rename_columns([f"c{i}" for i in range(table.num_columns)]),
        relation.columns,
        list(map(str, relation.types)),
    )


def opened(cluster, topic, config=None, registry=None):
    return contextlib.closing(kafka_sink.TopicSink(cluster.url(topic), config or {}, registry))


def placed(cluster, topic):
    """The partition and the key of each message."""
    time.sleep(0.3)  # the broker writes a transaction's marker after it has answered
    return run_rows("SELECT _partition, _key FROM e", cluster.url(topic))


def placed_by(cluster, partitioner):
    topic, producer = cluster.topic(), kafka.Producer(cluster.settings | {"partitioner": partitioner})
    for k in range(20):
        producer.produce(topic, "{}", f'{{"k":{k}}}')
    producer.flush(60)
    return set(placed(cluster, topic))


@pytest.mark.long
def test_a_new_job_places_keys_as_java_does_and_a_stored_one_as_it_did(cluster):
    for receipt, partitioner in (({}, "murmur2_random"), (migrated(2, "kafka://", {"since": {}}), "consistent_random")):
        topic, job = cluster.topic(), uuid.uuid4().hex
        first = 0
        if receipt:
            with opened(cluster, topic, {"partitioner": partitioner}) as sink:
                sink.deliver(Delivery(job, 0, results(KEYS), NEW, (0,)))
            first = 20
        for start in (first, first + 20):
            with opened(cluster, topic) as sink:
                receipt = sink.deliver(Delivery(job, start, results(KEYS), receipt, (0,)))
        assert set(placed(cluster, topic)) == placed_by(cluster, partitioner)


@pytest.mark.long
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_first_delivery_with_no_receipt_tells_how_keys_were_placed(cluster, monkeypatch, is_stored):
    topic, job = cluster.topic(), uuid.uuid4().hex
    with monkeypatch.context() as patch:
        if is_stored:
            patch.setattr(kafka_sink, "headers", lambda delivery: [])
        with opened(cluster, topic, {"partitioner": "consistent_random"} if is_stored else {}) as sink:
            sink.deliver(Delivery(job, 0, results(KEYS), NEW, (0,)))
    with opened(cluster, topic) as sink:
        receipt = migrated(2, "kafka://", {}) if is_stored else {}
        receipt = sink.deliver(Delivery(job, 0, results(KEYS), receipt, (0,)))
        sink.deliver(Delivery(job, 20, results(KEYS), receipt, (0,)))
    messages = placed(cluster, topic)
    assert (len(messages), len(set(messages))) == (40, 20)


def test_a_group_has_one_key(cluster):
    def keys(zero, span):
        return f"SELECT {zero} AS a, [{{x: {zero}::FLOAT}}, NULL] AS b, MAP {{{zero}: [INTERVAL {span}]}} AS c, ({zero}, 1) AS d"

    rows = results(keys("'0.0'::DOUBLE", "1 DAY") + " UNION ALL " + keys("'-0.0'::DOUBLE", "24 HOUR"))
    with opened(cluster, topic := cluster.topic()) as sink:
        sink.deliver(Delivery(uuid.uuid4().hex, 0, rows, NEW, (0, 1, 2, 3)))
    ((_, key),) = set(placed(cluster, topic))
    assert key == '{"a":0.0,"b":[{"x":0.0},null],"c":{"0.0":["1 day"]},"d":[0.0,1]}'


@pytest.mark.long
def test_a_stored_job_deletes_a_key_that_is_spelled_anew(cluster):
    rows, job = results("SELECT unnest(['0.0', '-0.0']::DOUBLE[]) AS k"), uuid.uuid4().hex
    changes = {"deletes": pa.chunked_array([[1, 0]]), "superseded": frozenset([0])}
    with opened(cluster, topic := cluster.topic(partitions=1)) as sink:
        sink.deliver(Delivery(job, 0, rows, NEW | {"partitioner": "consistent_random"}, (0,), **changes))
    assert [(repr(key["k"]), bool(row)) for key, row in cluster.committed(topic)] == [("0.0", False), ("-0.0", True)]


@pytest.mark.long
def test_the_tombstone_of_a_zero_finds_its_row(cluster, tmp_path):
    topic, sql = cluster.topic(), "SELECT k, count(*) AS n FROM e GROUP BY k HAVING n < 4"
    for k in (-0.0, 0.0, -0.0, 0.0):
        source = append(tmp_path / "e.ndjson", [{"k": k}])
        run_rows(sql, source, to=cluster.url(topic), emit="changes", checkpoint=tmp_path / "job.duckdb")
    time.sleep(0.3)
    messages = cluster.committed(topic)
    assert [repr(key["k"]) for key, _ in messages] == ["0.0"] * 4 and compacted(messages) == []


@pytest.mark.parametrize(
    "emit, sql",
    every(2, [("changes", "SELECT count(*) AS n FROM e GROUP BY k"), ("updates", "SELECT count(*) AS n FROM e")]),
)
@pytest.mark.slow
def test_changes_with_no_key_stay_in_order(cluster, tmp_path, emit, sql):
    topic, source = cluster.topic(), append(tmp_path / "e.ndjson", [{"k": 1}] * 8)
    config = {"sticky.partitioning.linger.ms": 0}
    run_rows(sql, source, to=cluster.url(topic), emit=emit, batch_rows=1, kafka_config=config)
    assert len(set(placed(cluster, topic))) == 1


@pytest.mark.parametrize(
    "limit, config",
    [
        pytest.param(100_000, {}, id="the topic's"),
        pytest.param(1_000_000, {"message.max.bytes": 100_000}, id="the producer's", marks=pytest.mark.long),
        pytest.param(100_000, {"compression.type": "zstd"}, id="compressed", marks=pytest.mark.long),
    ],
)
@pytest.mark.long
def test_a_message_over_the_limit_is_refused(cluster, limit, config):
    topic, job = cluster.topic(config={"max.message.bytes": str(limit)}), uuid.uuid4().hex
    texts = ["a", random.Random(0).randbytes(150_000).hex(), "b", "x" * 400_000]
    too_large = {1} if "compression.type" in config else {1, 3}

    def delivery(places):
        rows = " UNION ALL ".join(f"SELECT {place} AS i, '{texts[place]}' AS v" for place in places)
        return Delivery(job, 0, results(rows), NEW)

    with opened(cluster, topic, config) as sink:
        with pytest.raises(Refused) as caught:
            sink.deliver(delivery(range(4)))
        assert caught.value.causes.keys() == too_large and "max.message.bytes" in caught.value.hint
        sink.deliver(delivery(kept := sorted({0, 1, 2, 3} - too_large)))
    time.sleep(0.3)
    assert sorted(row["i"] for _, row in cluster.committed(topic)) == kept


@pytest.mark.slow
def test_a_value_that_avro_cannot_hold_is_refused(cluster):
    pytest.importorskip("fastavro")
    from support.avro import StandIn
    from support.framed import Topic

    rows = results(f"""SELECT range AS k, [{{n: if(k = 1, {10**38}, {10**38 - 1})::HUGEINT}}] AS n,
        if(k = 2, 'infinity', '2026-01-02')::DATE AS d, MAP {{'a': if(k = 3, '-infinity', NULL)::TIMESTAMP_NS}} AS m,
        if(k = 4, '24:00', '23:59')::TIME AS t FROM range(6)""")
    with StandIn() as registry:
        topic, job = Topic(cluster, registry), uuid.uuid4().hex
        with opened(cluster, topic.name, registry={"url": registry.url}) as sink:
            with pytest.raises(Refused) as caught:
                sink.deliver(Delivery(job, 0, rows, NEW, (0,)))
            assert [cause.split()[2] for _, cause in sorted(caught.value.causes.items())] == ["n", "d", "m", "t"]
            sink.deliver(Delivery(job, 0, rows, NEW, (0,), deletes=pa.chunked_array([[0, 1, 1, 1, 1, 0]])))
        time.sleep(0.3)
        assert [key["k"] for key, row in topic.written() if not row] == [1, 2, 3, 4]
