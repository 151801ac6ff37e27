import pytest

pytest.register_assert_rewrite("support", "plain_text", "crash")


@pytest.fixture(scope="session")
def cluster():
    pytest.importorskip("confluent_kafka")
    import kafka_support

    with kafka_support.cluster() as running:
        yield running
