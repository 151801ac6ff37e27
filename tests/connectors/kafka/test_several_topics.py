"""Several topics as one stream, and the columns that tell where a message came from."""

import json
import subprocess
import sys
import time

import pytest
from support import at, every, folded, refusal, run_rows, ubik

import ubik_duck

kafka = pytest.importorskip("confluent_kafka")
from confluent_kafka.admin import NewPartitions  # noqa: E402

from scripts import kafka_broker, local_ray  # noqa: E402

pytestmark = pytest.mark.xdist_group("kafka")
real = pytest.mark.skipif(not kafka_broker.can_run(), reason="needs a real broker, and so Java and Maven")
HEADERS = [("trace", b"old"), ("none", None), ("raw", b"\xff"), ("trace", b"new")]
AS_MAP = [("trace", "new"), ("none", None), ("raw", "\\xff")]


@pytest.fixture
def topics(cluster):
    return sorted(cluster.topic(partitions=2) for _ in range(2))


@pytest.fixture
def url(cluster, topics):
    return cluster.url(",".join(topics))


@pytest.mark.long
def test_each_topic_resumes_from_its_own_offsets(cluster, topics, url, tmp_path):
    (a, b), checkpoint = topics, tmp_path / "several.duckdb"
    sql = "SELECT v, _topic, _partition, _offset, _headers, _headers['trace'] AS trace FROM e"
    cluster.send(a, 1, [{"v": 1}, {"v": 2}])
    cluster.send(b, 1, [{"v": 3}], headers=HEADERS)
    got = sorted(run_rows(sql, url, checkpoint=checkpoint))
    assert got == [(1, a, 1, 0, [], None), (2, a, 1, 1, [], None), (3, b, 1, 0, AS_MAP, "new")]
    cluster.send(b, 1, [{"v": 4}])
    assert run_rows(sql, cluster.url(f"{b},{a}"), checkpoint=checkpoint) == [(4, b, 1, 1, [], None)]
    cluster.send(b, 0, ["{broken"])
    assert f"{b}, partition 0, offset 0" in refusal("BAD_ROW", run_rows, sql, url, checkpoint=checkpoint).message
    refusal("CHECKPOINT_JOB_MISMATCH", run_rows, sql, cluster.url(a), checkpoint=checkpoint)
    consumer = kafka.Consumer(cluster.settings | {"group.id": "ubik-several.duckdb"})
    assert [each.offset for each in consumer.committed([kafka.TopicPartition(t, 1) for t in topics], 30)] == [2, 2]


@pytest.mark.long
def test_each_partition_of_each_topic_has_its_own_watermark(cluster, topics, url):
    cluster.send(topics[0], 0, [at(10, v=1), at(310, v=2)])
    cluster.send(topics[1], 0, [at(20, v=3), at(300, v=4), at(5, v=5)])
    sql = "SELECT list(v) AS vs FROM e GROUP BY TUMBLE(ts, INTERVAL 1 MINUTE)"
    assert run_rows(sql, url, watermark_delay="0s") == [([1, 3],), ([2, 4],)]


@pytest.mark.parametrize(("key", "left"), every(3, [(None, [1]), ("_topic, id", [1]), ("id", [])]))
def test_a_tombstone_deletes_only_in_its_own_topic(cluster, topics, url, tmp_path, key, left):
    options = {"changelog": "upsert", "key": key, "emit": "changes", "checkpoint": tmp_path / "job.duckdb"}
    cluster.send(topics[0], 0, [{"id": 7, "v": 1}], key="7")
    first = run_rows("SELECT v FROM e", url, **options)
    cluster.send(topics[1], 0, [{"id": 7, "v": 2}, None], key="7")
    assert folded(first + run_rows("SELECT v FROM e", url, **options)) == [(v,) for v in left]


def test_a_sink_is_one_topic():
    assert "several" in refusal("USAGE", ubik_duck.stream, "FROM e", [{"v": 1}], to="kafka://127.0.0.1:1/a,b").message


@real
@pytest.mark.long
def test_a_partition_added_to_any_topic_is_read(cluster, topics, url, tmp_path):
    cluster.send(topics[0], 0, [{"v": 0}])
    job = "SELECT _topic, _partition FROM e", url
    with ubik_duck.stream(*job, follow=True, checkpoint=tmp_path / "job.duckdb") as stream:
        next(batches := iter(stream))
        for topic in topics:
            cluster.admin.create_partitions([NewPartitions(topic, 3)])[topic].result()
            time.sleep(0.5)
            cluster.send(topic, 2, [{"v": 1}], kafka.Producer(cluster.settings))
            assert next(batches).to_pylist() == [{"_topic": topic, "_partition": 2}]
    assert json.loads(ubik("inspect", tmp_path / "job.duckdb").stdout)["position"][f"{topics[1]}/2"] == 1


@real
@pytest.mark.long
def test_the_topic_that_has_changed_is_named(cluster, topics, url, tmp_path):
    b, options = topics[1], {"checkpoint": tmp_path / "job.duckdb"}
    cluster.send(b, 1, [{"v": 1}])
    run_rows("FROM e", url, **options)
    cluster.send(b, 1, [{"v": 2}])
    (deleted,) = cluster.admin.delete_records([kafka.TopicPartition(b, 1, 2)]).values()
    deleted.result()
    assert f"partition 1 of {b} is gone" in refusal("SOURCE_CHANGED", run_rows, "FROM e", url, **options).message
    cluster.delete(b)
    assert f"topic {b} does not exist" in refusal("SOURCE_ERROR", run_rows, "FROM e", url, **options).message
    cluster.topic(b, 2)
    assert f"topic {b} has another id" in refusal("SOURCE_CHANGED", run_rows, "FROM e", url, **options).message


@pytest.mark.long
@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_each_topic_has_its_own_subject(cluster, format):
    for module in ("fastavro", "pyruhvro", "grpc_tools", "confluent_kafka.schema_registry"):
        pytest.importorskip(module)
    from support.avro import StandIn, framed, record
    from support.framed import Topic

    def schema(*names):
        fields = "".join(f"int32 {name} = {ord(name)};" for name in names)
        return record(**dict.fromkeys(names, "int")) if format == "avro" else f'syntax="proto3";message M{{{fields}}}'

    with StandIn() as registry:
        one, other = Topic(cluster, registry), Topic(cluster, registry)
        for topic, newest in ((one, "x"), (other, "y")):
            topic.register(schema("v", newest), f"{topic.name}-value")
        one.send(framed(one.register(schema("v")), b"\2" if format == "avro" else b"\0\xb0\x07\x01"), headers=HEADERS)
        sql, options = "SELECT v, x, y, _topic, _headers FROM e", one.options | {"format": format}
        assert run_rows(sql, f"{one.url},{other.name}", **options) == [(1, None, None, one.name, AS_MAP)]


@pytest.mark.long
def test_on_ray(cluster, topics, url):
    pytest.importorskip("ray")
    for topic in topics:
        cluster.send(topic, 1, [{"v": 1}, {"v": 2}], key="k", headers=HEADERS)
    cluster.send(topics[1], 1, [{"v": 3}, None], key="other")
    sql = "SELECT _topic, _partition, _headers['trace'], sum(v)::INT FROM e GROUP BY ALL ORDER BY ALL"
    script = f"""import ubik_duck, {local_ray.__name__} as local_ray
with local_ray.start(num_cpus=2, object_store_memory=200 * 2**20):
    rows = ubik_duck.stream("{sql}", "{url}", executor="ray", changelog="upsert").rows()
    print("got", [tuple(row.values()) for row in rows])"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=140)
    assert f"got {[(topic, 1, 'new', 2) for topic in topics]}" in output
