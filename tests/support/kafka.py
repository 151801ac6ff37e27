"""A real broker where Java and Maven are, and else librdkafka's own test cluster."""

import contextlib
import json
import time
import uuid

import confluent_kafka as kafka
from confluent_kafka.admin import AdminClient, NewTopic

from scripts import kafka_broker

QUIET = {"log_level": 0}


class Cluster:
    def __init__(self, address, broker=None):
        self.address, self.broker = address, broker
        self.settings = {"bootstrap.servers": address, **QUIET}
        if broker:  # the test cluster has no other way to make a topic
            self.settings["allow.auto.create.topics"] = False
        self.admin, self.producer = AdminClient(self.settings), kafka.Producer(self.settings)

    def topic(self, name=None, partitions=4, config=None):
        name = name or uuid.uuid4().hex
        if self.broker:
            self.admin.create_topics([NewTopic(name, partitions, 1, config=config or {})], request_timeout=60)[
                name
            ].result()
        while len(self.producer.list_topics(name, 30).topics[name].partitions) < partitions:
            time.sleep(0.05)
        return name

    def exists(self, topic):
        return topic in self.admin.list_topics(timeout=30).topics

    def delete(self, topic):
        self.admin.delete_topics([topic])[topic].result()
        while self.exists(topic):
            time.sleep(0.05)

    def url(self, topic):
        return f"kafka://{self.address}/{topic}"

    def send(self, topic, partition, rows, producer=None, **more):
        producer = self.producer if producer is None else producer
        # A new partition may refuse the first batch, whose retry would then come after the second.
        for part in (rows[:1], rows[1:]):
            for row in part:
                producer.produce(topic, json.dumps(row) if isinstance(row, dict) else row, partition=partition, **more)
            assert producer.flush(60) == 0

    def transactional(self):
        producer = kafka.Producer(self.settings | {"transactional.id": uuid.uuid4().hex})
        producer.init_transactions(60)
        return producer

    def committed(self, topic, decode=json.loads):
        """The keys and values that a read-committed consumer sees. A tombstone's value is None."""
        consumer = kafka.Consumer(
            self.settings | {"group.id": "test", "enable.partition.eof": True, "enable.auto.commit": False}
        )
        partitions = consumer.list_topics(topic, 30).topics[topic].partitions
        consumer.assign([kafka.TopicPartition(topic, number, 0) for number in partitions])
        found, ended = [], set()
        while len(ended) < len(partitions):
            message = consumer.poll(30)
            if message.error():
                ended.add(message.partition())
            else:
                found.append((message.key() and decode(message.key()), message.value() and decode(message.value())))
        consumer.close()
        return found


@contextlib.contextmanager
def cluster(*, real=True):
    if real and kafka_broker.can_run():
        with kafka_broker.Broker() as broker:
            yield Cluster(broker.address, broker)
    else:
        host = kafka.Producer({"test.mock.num.brokers": 1, **QUIET})
        (node,) = host.list_topics(timeout=10).brokers.values()
        yield Cluster(f"{node.host}:{node.port}")
