"""A topic whose messages have a schema registry's framing."""

import io
import json
import uuid

import fastavro
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

import ubik_duck
from support import rows_of
from support.avro import encoded, framed
from ubik_duck.formats.protobuf import descriptors


class Topic:
    def __init__(self, cluster, registry, partitions=1):
        self.cluster, self.registry, self.name = cluster, registry, cluster.topic(partitions=partitions)
        self.url, self.client = cluster.url(self.name), SchemaRegistryClient({"url": registry.url})
        self.options = {"format": "avro", "schema_registry": registry.url}

    def register(self, schema, subject=None, **references):
        """References are subjects, by name."""
        text, kind = (schema, "PROTOBUF") if isinstance(schema, str) else (json.dumps(schema), "AVRO")
        kind = "JSON" if "properties" in schema else kind
        listed = [SchemaReference(name, each, 1) for name, each in references.items()]
        return self.client.register_schema(subject or uuid.uuid4().hex, Schema(text, kind, listed))

    def avro(self, schema, *rows):
        number = self.register(schema)
        return [framed(number, encoded(schema, row)) for row in rows]

    def send(self, *messages, **more):
        self.cluster.send(self.name, 0, messages, **more)

    def stream(self, sql, **options):
        return ubik_duck.stream(sql, self.url, **self.options | options)

    def rows(self, sql="FROM e", **options):
        return rows_of(self.stream(sql, **options).arrow())

    def written(self):
        """Keys and values, as another consumer decodes them."""

        def decoded(data):
            assert data[0] == 0
            schema = json.loads(self.client.get_schema(int.from_bytes(data[1:5])).schema_str)
            return fastavro.schemaless_reader(io.BytesIO(data[5:]), schema)

        return self.cluster.committed(self.name, decoded)


def message_class(files, name):
    """`files` are .proto texts, by name."""
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(descriptors.described(files)).file:
        pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
