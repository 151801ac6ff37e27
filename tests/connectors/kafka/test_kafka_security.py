import shutil
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import every, refusal

import ubik_duck
from ubik_duck.options import parse_options

pytest.importorskip("confluent_kafka")
import support.kafka_security
from support.kafka_security import PASSWORD

from scripts import kafka_broker
from scripts.loopback import free_port

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kafka_security")]

# As in docs/kafka.md.
ACLS = {
    "source": ("TOPIC", "in-*", "READ"),
    "lag": ("GROUP", "ubik-job.duckdb", "READ"),
    "write": ("TOPIC", "out-*", "WRITE"),
    "read back": ("TOPIC", "out-*", "READ"),
    "transactions": ("TRANSACTIONAL_ID", "ubik-*", "WRITE"),
    "count": ("GROUP", "ubik-sink-*", "READ"),
}
LACKS = {"groupless": "lag", "no_write": "write", "no_transactions": "transactions", "no_sink_group": "count"}
ROWS = [{"v": 1}, {"v": 2}, {"v": 3}]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not (kafka_broker.can_run() and shutil.which("openssl")):
        pytest.skip("needs a real broker, and so Java and Maven, and openssl")
    with support.kafka_security.cluster(tmp_path_factory.mktemp("certificates")) as running:
        for user in ("plain", "scram", "CN=certified", *LACKS):
            running.allow(user, [grant for name, grant in ACLS.items() if name != LACKS.get(user)])
        running.send(running.topic("in-rows", 1), 0, ROWS)
        yield running


def login(user, mechanism="PLAIN", password=PASSWORD):
    return {"sasl.mechanism": mechanism, "sasl.username": user, "sasl.password": password}


def copy(cluster, folder, protocol, settings):
    """Runs a job from topic to topic, and gives the rows that arrive."""
    sink, address = cluster.topic(f"out-{folder.name}", 1), cluster.addresses[protocol]
    file = folder / "client.properties"
    file.write_text(
        "".join(f"{name}: {value}\n" for name, value in {"security.protocol": protocol, **settings}.items())
    )
    options = {"to": f"kafka://{address}/{sink}", "kafka_config": file, "checkpoint": folder / "job.duckdb"}
    ubik_duck.stream("FROM e", f"kafka://{address}/in-rows", **options).run()
    return [row for _, row in cluster.committed(sink)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("protocol", every(3, ["SASL_SSL", "SASL_PLAINTEXT", "SSL"]))
def test_the_documented_acls_are_enough(cluster, tmp_path, protocol):
    trust = {"ssl.ca.location": cluster.folder / "certificate.pem"}
    own = {
        "ssl.certificate.location": cluster.folder / "certificate.pem",
        "ssl.key.location": cluster.folder / "key.pem",
    }
    settings = {
        "SASL_PLAINTEXT": login("plain"),
        "SASL_SSL": login("scram", "SCRAM-SHA-512") | trust,
        "SSL": trust | own,
    }
    assert copy(cluster, tmp_path, protocol, settings[protocol]) == ROWS


def test_a_source_needs_no_group(cluster, tmp_path):
    began = time.monotonic()
    with pytest.warns(UserWarning, match="lacks Read on the group ubik-job.duckdb"):
        assert copy(cluster, tmp_path, "SASL_PLAINTEXT", login("groupless")) == ROWS
    assert time.monotonic() - began < 20


@pytest.mark.long
def test_refusals_name_their_cause(cluster, tmp_path):
    """They run together, as several take a timeout."""
    scenes = [
        ("SOURCE_ERROR", "Invalid username or password", "SASL_PLAINTEXT", login("plain", password="hunter2")),
        ("SOURCE_ERROR", "certificate verify failed", "SASL_SSL", login("plain")),
        ("SINK_ERROR", "needs Write and Read on the topic", "SASL_PLAINTEXT", login("no_write")),
        ("SINK_ERROR", "needs Write on the transactional ids", "SASL_PLAINTEXT", login("no_transactions")),
        ("SINK_ERROR", "needs Read on the groups", "SASL_PLAINTEXT", login("no_sink_group")),
    ]

    def play(number, scene):
        code, cause, *client = scene
        (folder := tmp_path / f"refused{number}").mkdir()
        said = str(refusal(code, copy, cluster, folder, *client))
        assert cause in said and "hunter2" not in said

    with ThreadPoolExecutor(len(scenes)) as threads:
        list(threads.map(play, range(len(scenes)), scenes))


def test_a_settings_file_may_use_colons(tmp_path):
    (file := tmp_path / "client.properties").write_text("# note\nsasl.password: xxx=\nsasl.username = a:b\n")
    assert parse_options({"kafka_config": file}).kafka_config == {"sasl.password": "xxx=", "sasl.username": "a:b"}


@pytest.mark.parametrize(
    "text",
    [
        "sasl.password hunter2=",
        "sasl.pasword: hunter2=",
        "sasl.password=\nhunter2==",
        "sasl.password=\nhunter2.lower=x\nclient.id",
        "security.protocol=SASL_SSL sasl.password=hunter2",
        "security.protocol=SASL_SSL sasl.password=" + "hunter2" * 200,
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN;sasl.password=hunter2",
        "debug=all,sasl.password=hunter2",
        'sasl.jaas.config=a.PlainLoginModule required \\\n  username="me" \\\n  password="hunter2";',
        '{"sasl.password": "hunter2",}',
        '{"sasl.password=hunter2": ""}',
        '{"sasl": {"password": "hunter2"}}',
        '{"security.protocol": ["SASL_SSL", "hunter2"]}',
    ],
    ids=range(13),
)
def test_no_malformed_file_shows_a_secret(tmp_path, text):
    (file := tmp_path / "client.properties").write_text(text)
    with pytest.raises(ubik_duck.UbikError) as caught:
        ubik_duck.stream("FROM e", f"kafka://127.0.0.1:{free_port()}/t", kafka_config=file)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_misspelt_setting_is_named():
    source = f"kafka://127.0.0.1:{free_port()}/t"
    error = refusal("SOURCE_ERROR", ubik_duck.stream, "FROM e", source, kafka_config={"sasl.pasword": "x"})
    assert "sasl.pasword" in error.message
