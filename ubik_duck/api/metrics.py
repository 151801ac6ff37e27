"""A job's stats, served to Prometheus."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from ..checkpoint.progress import Stats
from ..errors import UbikError, describe, missing_extra
from ..options import Address

# Each metric's key in the stats, and its help. A name that ends in _total is a counter's, and any other a gauge's.
_OF_EACH_STREAM = {
    "ubik_rows_in_total": ("rows_in", "Rows read."),
    "ubik_late_rows_total": ("late", "Rows left out because they were late."),
    "ubik_rejected_rows_total": ("rejected", "Rows left out because they were bad, had no time or were too far ahead."),
    "ubik_watermark_seconds": ("watermark", "The watermark, in seconds since 1970."),
    "ubik_source_backlog": ("backlog", "What is yet to be committed: bytes of files, messages of a topic, or rows."),
}
_OF_THE_JOB = {
    "ubik_rows_out_total": ("rows_out", "Results produced, deletes among them."),
    "ubik_state_rows": ("state_rows", "Rows in the state."),
    "ubik_state_bytes": ("state_bytes", "The size of the checkpoint and its log, or of the state in memory."),
    "ubik_commit_seconds": ("commit_seconds", "How long the last batch took to commit."),
    "ubik_undelivered_rows": ("undelivered", "Results that wait for the sink or the reader."),
    "ubik_slot_bytes": ("slot_bytes", "How much of PostgreSQL's log the job's slots hold."),
}
_OF_EACH_RESULT = {
    "ubik_result_rows_out_total": ("rows_out", "Results produced for a sink of a script."),
    "ubik_result_undelivered_rows": ("undelivered", "Results that wait for a sink of a script."),
    "ubik_result_rows": ("rows", "Rows that a table of a script keeps."),
}


class _Collector:
    def __init__(self, read: Callable[[], Stats]) -> None:
        self._read = read

    def collect(self) -> Iterator[Any]:
        stats = self._read()
        for name, (key, summary) in _OF_EACH_STREAM.items():
            yield _family(name, summary, [({"stream": stream}, share[key]) for stream, share in stats.streams.items()])
        for name, (key, summary) in _OF_THE_JOB.items():
            yield _family(name, summary, [({}, stats[key])])
        for name, (key, summary) in _OF_EACH_RESULT.items() if stats.results else ():
            yield _family(name, summary, [({"result": result}, own.get(key)) for result, own in stats.results.items()])


def _family(name: str, summary: str, samples: list[tuple[dict[str, str], Any]]) -> Any:
    from prometheus_client import Metric

    family = Metric(name.removesuffix("_total"), summary, "counter" if name.endswith("_total") else "gauge")
    for labels, reading in samples:
        if isinstance(reading, datetime):
            family.add_sample(name, labels, reading.replace(tzinfo=UTC).timestamp())
        elif reading is not None:
            family.add_sample(name, labels, reading)
    return family


def _with_health(metrics: Any, outages: Callable[[], list[str]]) -> Any:
    """Return a WSGI application that answers /healthz, and leaves any other path to `metrics`."""

    def application(request: dict[str, Any], respond: Callable[..., object]) -> Any:
        if request["PATH_INFO"] != "/healthz":
            return metrics(request, respond)
        causes = outages()
        respond("503 Service Unavailable" if causes else "200 OK", [("Content-Type", "text/plain; charset=utf-8")])
        return ["".join(f"{line}\n" for line in causes or ["ok"]).encode()]

    return application


@contextlib.contextmanager
def serving(address: Address, read: Callable[[], Stats], outages: Callable[[], list[str]]) -> Iterator[None]:
    """Serve the stats and /healthz over HTTP, from a registry of its own, so that a process can run several jobs."""
    try:
        import prometheus_client
    except ImportError:
        raise missing_extra("metrics", "Serving metrics") from None
    registry = prometheus_client.CollectorRegistry(auto_describe=False)
    registry.register(_Collector(read))
    try:
        server, _ = prometheus_client.start_http_server(address.port, address.host, registry)
    except (OSError, UnicodeError) as error:
        message = f"Metrics cannot be served at port {address.port} of {address.host}: {describe(error)}."
        raise UbikError("USAGE", message, "Give metrics a free port, and a host that is this machine.") from None
    server.set_app(_with_health(server.get_app(), outages))
    server.handle_error = lambda *_: None  # type: ignore[method-assign]  # no traceback for a client that hangs up
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # this wakes the server, which would else take half a second to stop
            server.socket.shutdown(socket.SHUT_RDWR)
        server.shutdown()
        server.server_close()
