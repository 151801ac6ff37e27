import contextlib
import datetime
import json
import shutil
import threading
import time
import uuid

import pyarrow as pa
import pytest
from support import at, every, refusal, run_rows, ubik

import ubik_duck

kafka = pytest.importorskip("confluent_kafka")
import support.kafka  # noqa: E402
from confluent_kafka.admin import NewPartitions  # noqa: E402
from crash import on_kafka  # noqa: E402

from scripts import kafka_broker  # noqa: E402
from scripts.loopback import free_port  # noqa: E402
from ubik_duck.connectors.kafka.client import Clients, within  # noqa: E402
from ubik_duck.connectors.kafka.sink import TopicSink  # noqa: E402
from ubik_duck.connectors.retry import Unavailable  # noqa: E402
from ubik_duck.connectors.sink import Delivery  # noqa: E402
from ubik_duck.duck.results import Results  # noqa: E402

pytestmark = pytest.mark.xdist_group("kafka")
real = pytest.mark.skipif(not kafka_broker.can_run(), reason="needs a real broker, and so Java and Maven")
NOW = int(time.time())
MINUTES = "SELECT minute(window_start) AS m, list(v) AS vs FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)"


@pytest.fixture
def topic(cluster):
    return cluster.topic()


def test_time_and_order_go_by_partition(cluster, topic, tmp_path):
    cluster.send(topic, 1, [at(300, v=3), at(5, v=4)])
    cluster.send(topic, 0, [at(10, v=1), None, at(310, v=2), "{broken"], key="a key")
    options = {"watermark_delay": "0s", "on_error": "skip", "changelog": "none", "checkpoint": tmp_path / "job.duckdb"}
    stream = ubik_duck.stream(MINUTES, cluster.url(topic), **options)
    assert stream.rows() == [{"m": 0, "vs": [1]}, {"m": 5, "vs": [2, 3]}]
    assert (stream.stats.late, stream.stats.tombstones, stream.stats.bad_row) == (1, 1, 1)
    assert run_rows(MINUTES, cluster.url(topic), **options) == []
    assert (
        "partition 0, offset 3" in refusal("BAD_ROW", run_rows, MINUTES, cluster.url(topic), changelog="none").message
    )
    consumer = kafka.Consumer(cluster.settings | {"group.id": "ubik-job.duckdb"})
    assert consumer.committed([kafka.TopicPartition(topic, 0)], 30)[0].offset == 4


def test_a_cluster_without_a_controller():
    with support.kafka.cluster(real=False) as stand_in:
        stand_in.send(name := stand_in.topic(), 0, [{"v": 1}])
        assert run_rows("SELECT v FROM e", stand_in.url(name)) == [(1,)]


def test_metadata_comes_on_request(cluster, topic):
    cluster.send(topic, 2, [{"v": 1}], key="k", timestamp=NOW * 1000)
    assert run_rows("FROM e", cluster.url(topic)) == [(1,)]
    got = run_rows("SELECT v, _key, _partition, _offset, _timestamp FROM e", cluster.url(topic))
    cluster.send(topic, 2, [{"v": 2}])
    cluster.send(topic, 2, [{"v": 3}], key=b"\xff")
    assert run_rows("SELECT _key FROM e", cluster.url(topic)) == [("k",), (None,), ("\\xff",)]
    assert got == [(1, "k", 2, 0, datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=NOW))]


@pytest.mark.parametrize("batch_rows", [None, 700])
def test_metadata_stays_with_its_row_among_tombstones_and_bad_rows(cluster, topic, batch_rows):
    for v in range(2000):
        value = None if v % 7 == 3 else b"\xff" if v % 900 == 800 else json.dumps({"v": v})
        cluster.producer.produce(topic, value, key=f"k{v}", partition=1)
        if v in (0, 1999):  # as in Cluster.send
            cluster.producer.flush(60)
    got = run_rows("SELECT v, _key, _offset FROM e", cluster.url(topic), on_error="skip", batch_rows=batch_rows)
    assert got == [(v, f"k{v}", v) for v in range(2000) if v % 7 != 3 and v % 900 != 800]


@pytest.mark.slow
def test_metadata_of_a_topic_that_was_empty(cluster, topic):
    with ubik_duck.stream("SELECT v, _key FROM e", cluster.url(topic), follow=True) as stream:
        cluster.send(topic, 0, [{"v": 1}], key="k")
        assert next(iter(stream)).to_pylist() == [{"v": 1, "_key": "k"}]


@pytest.mark.parametrize("follow", every(2, [False, True]))
def test_a_type_that_proves_too_narrow_is_widened(cluster, topic, follow):
    cluster.send(topic, 0, [{"v": 1}] * 500 + [{"v": 1.5}])
    with ubik_duck.stream("SELECT sum(v) AS s FROM e", cluster.url(topic), follow=follow) as stream:
        assert next(iter(stream)).to_pylist() == [{"s": 501.5}]


def test_a_field_amid_the_topic_is_found_and_keeps_its_name(cluster, topic):
    cluster.send(topic, 3, [{"v": 1}] * 500 + [{"v": 2, "_key": "inner"}] + [{"v": 1}] * 500, key="outer")
    assert run_rows("FROM e WHERE v = 2", cluster.url(topic)) == [(2, "inner")]
    assert run_rows("SELECT _key FROM e WHERE v = 2", cluster.url(topic)) == [("outer",)]


def test_latest_is_where_the_first_run_began(cluster, topic, tmp_path):
    options = {"start": "latest", "checkpoint": tmp_path / "job.duckdb"}
    cluster.send(topic, 0, [{"v": 1}])
    assert run_rows("SELECT v FROM e", cluster.url(topic), **options) == []
    cluster.send(topic, 0, [{"v": 2}])
    assert run_rows("SELECT v FROM e", cluster.url(topic), **options) == [(2,)]


@pytest.mark.slow
def test_an_empty_topic_waits_and_idle_timeout_frees_empty_partitions(cluster, topic):
    with ubik_duck.stream(MINUTES, cluster.url(topic), follow=True, idle_timeout="500ms") as stream:
        cluster.send(topic, 0, [at(1, v=1), at(61, v=2)])
        assert next(iter(stream)).to_pylist()[0] == {"m": 0, "vs": [1]}


@pytest.mark.slow
def test_a_sink_gets_json_keyed_by_group(cluster, topic):
    sink = cluster.topic()
    cluster.send(topic, 0, [{"k": "a", "v": 1}, {"k": "a", "v": 2}])
    ubik_duck.stream("SELECT k, sum(v) AS s FROM e GROUP BY k", cluster.url(topic), to=cluster.url(sink)).run()
    assert cluster.committed(sink) == [({"k": "a"}, {"k": "a", "s": 3})]


@pytest.mark.long
def test_an_unreachable_broker_is_named_and_secrets_are_not(tmp_path):
    settings = tmp_path / "client.properties"
    settings.write_text(
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.username=me\nsasl.password=hunter2\n"
    )
    done = ubik("--from", f"kafka://127.0.0.1:{free_port()}/t", "--kafka-config", settings, "FROM e")
    assert (done.returncode, json.loads(done.stderr)["error"]["code"]) == (2, "SOURCE_ERROR")
    assert "refused" in done.stderr and "hunter2" not in done.stderr
    assert "hunter2" not in str(refusal("USAGE", ubik_duck.stream, "FROM e", "kafka://me:hunter2@127.0.0.1:1/t"))


def test_secrets_stay_out_of_plans_and_checkpoints(cluster, topic, tmp_path):
    cluster.send(topic, 0, [{"v": 1}])
    stream = ubik_duck.stream(
        "FROM e", cluster.url(topic), kafka_config={"sasl.password": "hunter2"}, checkpoint=tmp_path / "job.duckdb"
    )
    assert stream.rows() == [{"v": 1}]
    assert "hunter2" not in stream.explain() + stream._repr_html_() + repr(stream._job.options)
    assert b"hunter2" not in (tmp_path / "job.duckdb").read_bytes()


@real
def test_a_missing_topic(cluster, topic):
    assert "does not exist" in refusal("SOURCE_ERROR", ubik_duck.stream, "FROM e", cluster.url("absent")).message
    refusal("SINK_ERROR", ubik_duck.stream("FROM e", cluster.url(topic), to=cluster.url("absent")).run)
    assert not cluster.exists("absent")


@real
def test_it_reads_only_what_is_committed_and_stops_at_markers(cluster, topic):
    producer = cluster.transactional()
    for v, end in ((1, producer.commit_transaction), (2, producer.abort_transaction), (3, lambda timeout: None)):
        producer.begin_transaction()
        cluster.send(topic, 0, [{"v": v}], producer)
        end(30)
    assert run_rows("SELECT v FROM e", cluster.url(topic)) == [(1,)]


@real
def test_offsets_skip_markers_and_aborted_messages(cluster, topic):
    producer = cluster.transactional()
    for v, end in enumerate([producer.commit_transaction, producer.abort_transaction, producer.commit_transaction]):
        producer.begin_transaction()
        cluster.send(topic, 0, [{"v": v}] * 2, producer)
        end(30)
    time.sleep(0.5)  # the broker writes a marker after it has answered
    assert run_rows("SELECT v, _offset FROM e", cluster.url(topic)) == [(0, 0), (0, 1), (2, 6), (2, 7)]


@real
def test_start_at_a_time(cluster, topic):
    for minute, v in ((1, "of an older type"), (2, 2)):
        cluster.send(topic, 0, [{"v": v}], timestamp=NOW * 1000 + minute * 60_000)
    assert run_rows(
        "SELECT v FROM e", cluster.url(topic), start=datetime.datetime.fromtimestamp(NOW + 90, datetime.UTC).isoformat()
    ) == [(2,)]


@real
@pytest.mark.slow
def test_a_partition_added_later_is_read(cluster, topic):
    cluster.send(topic, 0, [{"v": 1}])
    with ubik_duck.stream("SELECT v FROM e", cluster.url(topic), follow=True) as stream:
        batches = iter(stream)
        assert next(batches).to_pylist() == [{"v": 1}]
        cluster.admin.create_partitions([NewPartitions(topic, 5)])[topic].result()
        time.sleep(0.5)
        cluster.send(topic, 4, [{"v": 2}], kafka.Producer(cluster.settings))
        assert next(batches).to_pylist() == [{"v": 2}]


@real
@pytest.mark.parametrize("loss", ["retention", "recreation"])
def test_lost_offsets_are_never_skipped(cluster, topic, tmp_path, loss):
    job = ("SELECT v FROM e", cluster.url(topic))
    cluster.send(topic, 0, [{"v": 1}])
    run_rows(*job, checkpoint=tmp_path / "job.duckdb")
    if loss == "retention":
        cluster.send(topic, 0, [{"v": 2}, {"v": 3}])
        (done,) = cluster.admin.delete_records([kafka.TopicPartition(topic, 0, 2)]).values()
        done.result()
    else:
        cluster.delete(topic)
        cluster.send(cluster.topic(topic), 0, [{"v": 2}, {"v": 3}], kafka.Producer(cluster.settings))
    refusal("SOURCE_CHANGED", run_rows, *job, checkpoint=tmp_path / "job.duckdb")


def test_an_offset_past_the_end_is_refused(tmp_path):
    """The test cluster has no topic ids, so a second one stands for a log that has lost its tail."""

    def run_on(rows):
        with support.kafka.cluster(real=False) as stand_in:
            stand_in.send(stand_in.topic("t"), 0, [{"v": 1}] * rows)
            return run_rows("SELECT v FROM e", stand_in.url("t"), checkpoint=tmp_path / "job.duckdb")

    assert len(run_on(20)) == 20
    assert "read up to offset 20, and now ends at 10" in refusal("SOURCE_CHANGED", run_on, 10).message


@real
@pytest.mark.filterwarnings("ignore:.*does not know the topic")
@pytest.mark.long
def test_a_source_deleted_under_a_job_is_not_created_again(cluster, topic):
    cluster.send(topic, 0, [{"v": 1}])
    with ubik_duck.stream("SELECT v FROM e", cluster.url(topic), follow=True) as stream:
        next(batches := iter(stream))
        cluster.delete(topic)
        assert "deleted" in refusal("SOURCE_CHANGED", next, batches).message
    assert not cluster.exists(topic)


@pytest.mark.long
def test_brokers_may_be_added_but_the_topic_must_stay(cluster, topic, tmp_path):
    sink, more = cluster.topic(), f"{cluster.address},127.0.0.1:{free_port()}"

    def run_on(servers, to):
        source, to = f"kafka://{servers}/{topic}", f"kafka://{servers}/{to}"
        ubik_duck.stream("SELECT v FROM e", source, to=to, checkpoint=tmp_path / "job.duckdb").run()

    for v, servers in enumerate([cluster.address, more]):
        cluster.send(topic, 0, [{"v": v}])
        run_on(servers, sink)
    assert values(cluster, sink) == [0, 1]
    refusal("CHECKPOINT_JOB_MISMATCH", run_on, more, cluster.topic())


def values(cluster, topic):
    return sorted(row["v"] for _, row in cluster.committed(topic))


class SinkDriver:
    """Drives a sink as the runs of one job do."""

    def __init__(self, cluster, topic):
        self.cluster, self.topic, self.id = cluster, topic, uuid.uuid4().hex

    def run(self):
        return contextlib.closing(TopicSink(self.cluster.url(self.topic), {}))

    def delivery(self, first, end, receipt):
        return Delivery(
            self.id, first, Results(pa.table({"v": pa.array(range(first, end), "int64")}), ["v"], ["BIGINT"]), receipt
        )

    def deliver(self, first, end, receipt):
        with self.run() as sink:
            return sink.deliver(self.delivery(first, end, receipt))

    def expire(self):
        (deleted,) = self.cluster.admin.delete_consumer_groups([f"ubik-sink-{self.id}"]).values()
        deleted.result()


NEW = {"new": True}


@pytest.fixture
def job(cluster):
    return SinkDriver(cluster, cluster.topic(partitions=1))


@real
@pytest.mark.slow
def test_a_restored_checkpoint_repeats_nothing(cluster, topic, tmp_path):
    sink, checkpoint = cluster.topic(), tmp_path / "job.duckdb"

    def run_with(v):
        cluster.send(topic, 0, [{"v": v}])
        ubik_duck.stream("SELECT v FROM e", cluster.url(topic), to=cluster.url(sink), checkpoint=checkpoint).run()

    run_with(1)
    shutil.copy(checkpoint, tmp_path / "copy")
    run_with(2)
    shutil.copy(tmp_path / "copy", checkpoint)
    assert "older copy" in refusal("SINK_ERROR", run_with, 3).message
    assert values(cluster, sink) == [1, 2]


@real
def test_a_stale_copy_leaves_the_live_run_alone_and_an_equal_one_takes_over(cluster, job):
    with job.run() as live, job.run() as copy:
        receipt = live.deliver(job.delivery(0, 2, NEW))
        refusal("SINK_ERROR", copy.verify, job.delivery(0, 0, {}))
        receipt = live.deliver(job.delivery(2, 3, receipt))
        copy.verify(job.delivery(3, 3, receipt))
        assert "taken over" in refusal("SINK_ERROR", live.deliver, job.delivery(3, 4, receipt)).hint
    assert values(cluster, job.topic) == [0, 1, 2]


@real
@pytest.mark.long
def test_a_sink_that_was_deleted_is_refused_and_retention_is_not(cluster, job):
    receipt = job.deliver(0, 2, NEW)
    (done,) = cluster.admin.delete_records([kafka.TopicPartition(job.topic, 0, 2)]).values()
    done.result()
    job.expire()
    with job.run() as sink:
        receipt = sink.deliver(job.delivery(2, 3, receipt))
        cluster.delete(job.topic)
        assert "no longer has" in refusal("SINK_ERROR", sink.deliver, job.delivery(3, 4, receipt)).message
        assert not cluster.exists(job.topic)
        cluster.topic(job.topic, 1)
        assert "no longer has" in refusal("SINK_ERROR", sink.deliver, job.delivery(3, 4, receipt)).message
    for kept in (receipt, {}):  # version 1 kept no topic id
        assert "no longer has" in refusal("SINK_ERROR", job.deliver, 3, 4, kept).message


@real
@pytest.mark.parametrize("version", every(2, [1, 2]))
@pytest.mark.slow
def test_headers_give_the_count_once_the_offset_has_expired(cluster, job, version):
    receipts = [job.deliver(0, 2, NEW)]
    SinkDriver(cluster, job.topic).deliver(0, 9, NEW)
    receipts.append(job.deliver(2, 4, receipts[0]))
    receipt = receipts[0] if version == 2 else {}
    job.expire()
    assert "holds more" in refusal("SINK_ERROR", job.deliver, 2, 3, receipt).message
    job.deliver(2, 4, receipt)
    assert values(cluster, job.topic) == sorted([*range(4), *range(9)])


@real
@pytest.mark.long
def test_an_open_transaction_does_not_hide_a_delivery(cluster, job):
    receipt, other = job.deliver(0, 1, NEW), cluster.transactional()
    other.begin_transaction()
    cluster.send(job.topic, 0, [{"v": 99}], other)
    job.expire()
    job.deliver(1, 2, receipt)
    job.expire()
    with pytest.raises(Unavailable, match="open transaction"):
        job.deliver(1, 2, receipt)
    other.abort_transaction(30)
    job.deliver(1, 2, receipt)
    assert values(cluster, job.topic) == [0, 1]


@real
@pytest.mark.slow
def test_an_aborted_delivery_does_not_count(cluster, job):
    crashed = kafka.Producer(cluster.settings | {"transactional.id": f"ubik-{job.id}"})
    crashed.init_transactions(30)
    crashed.begin_transaction()
    cluster.send(job.topic, 0, [{"v": 0}], crashed, headers={"ubik-delivery": f"{job.id}:1"})
    job.deliver(0, 1, {})
    assert values(cluster, job.topic) == [0]


@real
@pytest.mark.slow
def test_a_start_does_not_read_what_the_topic_held_before(cluster, job, monkeypatch):
    cluster.send(job.topic, 0, [{"v": -1}] * 100)
    starts, read_range = [], Clients.read_range

    def spy(self, consumer, partition, start, end):
        starts.append(start)
        return read_range(self, consumer, partition, start, end)

    monkeypatch.setattr(Clients, "read_range", spy)
    with job.run() as sink:
        sink.verify(job.delivery(0, 0, NEW))
    receipt = job.deliver(0, 1, {})
    assert not starts
    job.expire()
    job.deliver(1, 2, receipt)
    assert min(starts) == 100


@real
@pytest.mark.filterwarnings("ignore:.*did not reach the sink")
@pytest.mark.long
def test_batches_shrink_to_the_topics_limit(cluster):
    sink = cluster.topic(partitions=1, config={"max.message.bytes": "100000"})
    ubik_duck.stream("FROM e", pa.table({"v": range(20_000)}), to=cluster.url(sink)).run()
    assert values(cluster, sink) == list(range(20_000))


@real
def test_a_compacted_topic_needs_keys(cluster):
    job = SinkDriver(cluster, cluster.topic(config={"cleanup.policy": "compact"}))
    assert "needs keys" in refusal("SINK_ERROR", job.deliver, 0, 3, NEW).hint


def test_a_call_that_overruns_its_timeout_is_left_behind():
    released = threading.Event()
    with pytest.raises(kafka.KafkaException, match="does not answer"):
        within(0.01, lambda timeout: released.wait(20))
    released.set()


@real
@pytest.mark.long
def test_kafka_to_kafka_survives_kills(cluster):
    assert on_kafka.torture(cluster, 6, restart_broker=False) == 6
