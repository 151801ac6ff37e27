import dataclasses
import os
import signal

import pytest

pytest.register_assert_rewrite("support", "crash")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # no test may ask a metadata address for keys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore it


def pytest_addoption(parser):
    parser.addoption("--shards", type=int, help="split the state of every job in the tests' own process among so many")


@pytest.fixture
def inline_ray(monkeypatch):
    pytest.importorskip("ray")
    from support import inline_ray

    inline_ray.install(monkeypatch)
    return inline_ray


@pytest.fixture(autouse=True)
def _sharded_if_asked(request, monkeypatch):
    if count := request.config.getoption("--shards"):
        request.getfixturevalue("inline_ray")
        from ubik_duck.runtime.shards.sharded_state import ShardedState

        def sharded(store, options):
            return ShardedState(store, dataclasses.replace(options, executor="ray", shards=count))

        monkeypatch.setattr("ubik_duck.runtime.run._state", sharded)


@pytest.fixture
def small_deliveries(monkeypatch):
    monkeypatch.setattr("ubik_duck.checkpoint.outbox.DELIVERY_ROWS", 2)


@pytest.fixture(scope="session")
def cluster():
    pytest.importorskip("confluent_kafka")
    import support.kafka

    with support.kafka.cluster() as running:
        yield running


@pytest.fixture(scope="session")
def s3_server():
    from scripts import s3_server

    if not s3_server.can_run():
        pytest.skip("needs an S3 server: SeaweedFS's weed")
    with s3_server.S3() as running:
        yield running


@pytest.fixture
def s3(s3_server, monkeypatch):
    """With AWS's variables set for it, in this process and its children."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture
def memory_s3(monkeypatch):
    from support.memory_s3 import MemoryS3

    with MemoryS3() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg")
    from scripts import postgres_server

    if not postgres_server.can_run():
        pytest.skip("needs a PostgreSQL server")
    with postgres_server.Postgres(wal_level="logical", max_replication_slots=100) as running:
        yield running


@pytest.fixture(scope="session")
def apicurio():
    from scripts import schema_registry

    if not schema_registry.can_run():
        pytest.skip("needs a real schema registry, and so Java and Maven")
    with schema_registry.Registry() as running:
        yield running
