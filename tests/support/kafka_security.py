"""A real broker with SASL, TLS and ACLs. Its plain listener is the administrator's."""

import contextlib
import subprocess

from confluent_kafka import admin

from scripts import kafka_broker
from scripts.loopback import free_port
from support.kafka import Cluster

PASSWORD = "hunter2:x="
PLAIN_USERS = ("plain", "groupless", "no_transactions", "no_sink_group", "no_write")
SETTINGS = """authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL
super.users=User:ANONYMOUS
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512
ssl.keystore.type=PEM
ssl.keystore.location={folder}/both.pem
ssl.truststore.type=PEM
ssl.truststore.location={folder}/certificate.pem
listener.name.ssl.ssl.client.auth=required
"""
LOGINS = """listener.name.{listener}.plain.sasl.jaas.config={package}.plain.PlainLoginModule required {users};
listener.name.{listener}.scram-sha-512.sasl.jaas.config={package}.scram.ScramLoginModule required;
"""


class Secured(Cluster):
    def __init__(self, broker, addresses, folder):
        super().__init__(broker.address, broker)
        self.addresses, self.folder = addresses, folder
        mechanism = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_512, 4096)
        user = admin.UserScramCredentialUpsertion("scram", mechanism, PASSWORD.encode())
        self.admin.alter_user_scram_credentials([user], request_timeout=60)["scram"].result()

    def allow(self, user, grants):
        """Each grant is a kind of resource, its name or a prefix with a star, and an operation."""
        bindings = [
            admin.AclBinding(
                kind, name.rstrip("*"), "PREFIXED" if name.endswith("*") else "LITERAL", f"User:{user}", "*", operation, "ALLOW"
            )
            for kind, name, operation in grants
        ]  # fmt: skip
        for created in self.admin.create_acls(bindings).values():
            created.result()
        # The broker learns of them from the controller, in order with what is created after.
        self.topic(partitions=1)


@contextlib.contextmanager
def cluster(folder):
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem -subj /CN=certified"
    command = ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    (folder / "both.pem").write_text((folder / "key.pem").read_text() + (folder / "certificate.pem").read_text())
    addresses = {name: f"127.0.0.1:{free_port()}" for name in ("SASL_PLAINTEXT", "SASL_SSL", "SSL")}
    users = " ".join(f'user_{name}="{PASSWORD}"' for name in PLAIN_USERS)
    settings = SETTINGS.format(folder=folder)
    for listener in ("sasl_plaintext", "sasl_ssl"):
        settings += LOGINS.format(listener=listener, package="org.apache.kafka.common.security", users=users)
    listeners = [f"{name}://{address}" for name, address in addresses.items()]
    with kafka_broker.Broker(listeners=listeners, settings=settings) as broker:
        yield Secured(broker, addresses, folder)
