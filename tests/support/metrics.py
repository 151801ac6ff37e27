"""Reads the Prometheus metrics that a job serves."""

import contextlib
import http.client

from prometheus_client.parser import text_string_to_metric_families


def scrape(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
