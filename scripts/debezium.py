"""Debezium's PostgreSQL connector on Kafka Connect, on loopback, for tests. It needs Java 17 and Maven.

python -m scripts.debezium fetch     downloads it, from Maven Central into .cache/
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import postgres_server
from .loopback import CACHE, Server

VERSION = "3.0.8.Final"
HOME = CACHE / f"debezium-{VERSION}"
# Confluent's converters are not on Maven Central, so Avro's is Apicurio's, less a part that needs another repository.
POM = f"""<project><modelVersion>4.0.0</modelVersion><groupId>local</groupId><artifactId>connect</artifactId>
<version>1</version><dependencies>
<dependency><groupId>org.apache.kafka</groupId><artifactId>connect-runtime</artifactId><version>3.9.0</version></dependency>
<dependency><groupId>io.debezium</groupId><artifactId>debezium-connector-postgres</artifactId><version>{VERSION}</version>
</dependency><dependency><groupId>io.apicurio</groupId><artifactId>apicurio-registry-utils-converter</artifactId>
<version>2.3.1.Final</version><exclusions><exclusion><groupId>io.apicurio</groupId>
<artifactId>apicurio-registry-serdes-jsonschema-serde</artifactId></exclusion></exclusions></dependency>
<dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version></dependency>
</dependencies></project>"""


def is_fetched():
    return bool(shutil.which("java") and HOME.exists())


def fetch():
    if HOME.exists():
        return
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        Path(folder, "pom.xml").write_text(POM)
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
        subprocess.run(["mvn", "-q", "-B", goal, "-DoutputDirectory=libs"], cwd=folder, check=True)
        Path(folder, "libs").rename(HOME)


def as_json(*, schemas):
    return _converters({"": "org.apache.kafka.connect.json.JsonConverter", ".schemas.enable": str(schemas).lower()})


def as_avro(registry):
    """Return the settings for Avro in Confluent's framing."""
    return _converters(
        {
            "": "io.apicurio.registry.utils.converter.AvroConverter",
            ".apicurio.registry.url": f"http://{registry.address}/apis/registry/v2",
            ".apicurio.registry.auto-register": "true",
            ".apicurio.registry.as-confluent": "true",
            ".apicurio.registry.use-id": "contentId",
            ".apicurio.registry.headers.enabled": "false",
        }
    )


def _converters(settings):
    return {f"{part}.converter{name}": value for part in ("key", "value") for name, value in settings.items()}


class Connect(Server):
    """It has a connector for each keyword, with those settings. A table goes to the topic KEYWORD.public.TABLE."""

    def __init__(self, broker, postgres, **connectors):
        fetch()
        super().__init__()
        worker = {
            "bootstrap.servers": broker.address,
            "listeners": f"http://{self.address}",
            "offset.storage.file.filename": self.folder / "offsets",
            "plugin.discovery": "service_load",
            **as_json(schemas=True),
        }
        source = {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "plugin.name": "pgoutput",
            "database.hostname": "127.0.0.1",
            "database.port": postgres.port,
            "database.user": postgres_server.USER,
            "database.password": postgres_server.PASSWORD,
            "database.dbname": postgres_server.DATABASE,
            "poll.interval.ms": 50,
        }
        self._files = [self._written("worker", worker)]
        for name, settings in connectors.items():
            names = dict.fromkeys(("name", "topic.prefix", "slot.name", "publication.name"), name)
            self._files.append(self._written(name, source | names | settings))

    def _written(self, name, settings):
        path = self.folder / f"{name}.properties"
        path.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        return path

    def launch(self):
        main = "org.apache.kafka.connect.cli.ConnectStandalone"
        quiet = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
        return self.spawn("java", "-Xmx512m", "-XX:TieredStopAtLevel=1", quiet, "-cp", f"{HOME}/*", main, *self._files)


if __name__ == "__main__":
    if sys.argv[1:] != ["fetch"]:
        sys.exit(__doc__)
    if not (shutil.which("java") and shutil.which("mvn")):
        sys.exit("This needs java and mvn on the PATH.")
    fetch()
