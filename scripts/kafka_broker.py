"""One Apache Kafka node on loopback, for tests and for trying things out. It needs Java 17 and Maven.

python scripts/kafka_broker.py           runs it on port 9092 until Ctrl-C
python scripts/kafka_broker.py fetch     only downloads it, from Maven Central into .cache/
"""

import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

VERSION = "4.1.1"
HOME = Path(__file__).resolve().parent.parent / ".cache" / f"kafka-{VERSION}"
POM = f"""<project><modelVersion>4.0.0</modelVersion><groupId>local</groupId><artifactId>broker</artifactId><version>1</version>
<dependencies><dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{VERSION}</version>
</dependency></dependencies></project>"""
SETTINGS = """process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller}
listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}{more_listeners}
controller.listener.names=CONTROLLER
log.dirs={data}
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
"""


def can_run():
    return bool(shutil.which("java") and ((HOME / "libs").exists() or shutil.which("mvn")))


def fetch():
    if not (HOME / "libs").exists():
        HOME.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=HOME) as folder:
            Path(folder, "pom.xml").write_text(POM)
            goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
            subprocess.run(["mvn", "-q", "-B", goal, "-DoutputDirectory=libs"], cwd=folder, check=True)
            Path(folder, "libs").rename(HOME / "libs")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Broker:
    """It has Kafka's defaults, but for what a single node needs. `listeners` and `settings` add to them."""

    def __init__(self, port=None, *, listeners=(), settings=""):
        fetch()
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self._folder = Path(tempfile.mkdtemp(prefix="kafka-"))
        self._settings = self._folder / "server.properties"
        self.data = self._folder / "data"
        more = "".join(f",{listener}" for listener in listeners)
        self._settings.write_text(
            SETTINGS.format(port=self.port, controller=free_port(), data=self.data, more_listeners=more) + settings
        )
        self._process = None
        self._java("kafka.tools.StorageTool", "format", "-t", "dWJpay1kdWNrLWJyb2tlcg", "-c", self._settings).wait()

    def _java(self, *args):
        with open(self._folder / "log", "a") as log:
            command = ["java", "-Xmx1g", "-XX:TieredStopAtLevel=1", "-cp", f"{HOME}/libs/*", *map(str, args)]
            return subprocess.Popen(command, stdout=log, stderr=log)

    def start(self):
        self._process = self._java("kafka.Kafka", self._settings)
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            try:
                return socket.create_connection(("127.0.0.1", self.port), 1).close()
            except OSError:
                time.sleep(0.2)
        raise RuntimeError("Kafka did not start:\n" + (self._folder / "log").read_text()[-2000:])

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.wait()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        if self._process:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self._folder)


if __name__ == "__main__":
    if not can_run():
        sys.exit("This needs java and mvn on the PATH.")
    if sys.argv[1:] == ["fetch"]:
        fetch()
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with Broker(9092) as broker:
                print(f"Kafka {VERSION} is at {broker.address}. Ctrl-C stops it and deletes its data.", flush=True)
                signal.pause()
        except KeyboardInterrupt:
            pass
