"""The ubik command, killed with SIGKILL at its Nth step of committing and delivering: victim.py N ARGS...

A step is the instant before or after anything that changes what is on disk or in a sink, and the middle of a write.
DELIVERY_ROWS in the environment makes deliveries smaller, so that a commit takes several.
With DELIVERING_SECONDS, steps count from the start of the first delivery, and the kill comes at most so long after that.
"""

import os
import signal
import sys
import threading

from ubik_duck.api.command.main import main
from ubik_duck.checkpoint import outbox, store
from ubik_duck.connectors import storage
from ubik_duck.connectors.duckdb import sink as table_sink
from ubik_duck.connectors.files import text_sink
from ubik_duck.runtime import delivery

left = int(sys.argv[1])
outbox.DELIVERY_ROWS = int(os.environ.get("DELIVERY_ROWS") or outbox.DELIVERY_ROWS)
delivering_seconds = os.environ.get("DELIVERING_SECONDS")
is_armed = not delivering_seconds


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def step():
    global left
    if is_armed:
        left -= 1
        if left == 0:
            die()


def arming(*args, deliver=delivery.Deliverer._deliver, **kwargs):
    global is_armed
    if not is_armed:
        is_armed = True
        threading.Timer(float(delivering_seconds), die).start()
    return deliver(*args, **kwargs)


def around(owner, name, when=lambda *args: True):
    original = getattr(owner, name)

    def stepped(*args, **kwargs):
        counts = when(*args)
        if counts:
            step()
        result = original(*args, **kwargs)
        if counts:
            step()
        return result

    setattr(owner, name, stepped)


def in_halves(descriptor, data, offset, write=os.pwrite):
    written = write(descriptor, data[: (len(data) + 1) // 2], offset)
    step()
    return written + write(descriptor, data[written:], offset + written)


os.pwrite = in_halves
delivery.Deliverer._deliver = arming
around(os, "replace")
around(text_sink.TextFile, "write", lambda sink, delivery: delivery.cut)
around(storage.LocalStorage, "remove")
around(delivery.Deliverer, "_acknowledge")
for module in (store, table_sink):
    around(module, "run", lambda con, sql: sql.endswith("COMMIT") or "DETACH" in sql)
addresses = " ".join(sys.argv)
if "postgresql://" in addresses:
    from ubik_duck.connectors.postgres.session import Session

    around(Session, "run", lambda session, sql, *parameters: sql == "COMMIT")
if "delta://" in addresses:
    from ubik_duck.connectors.delta import data_files, log

    around(data_files, "write")
    around(log.Log, "_commit")
if "parquet://s3://" in addresses:
    from ubik_duck.connectors.s3.client import Client

    around(Client, "put")
sys.exit(main(sys.argv[2:]))
