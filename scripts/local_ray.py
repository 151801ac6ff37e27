"""A Ray cluster for tests and benchmarks, which talks to nothing but loopback."""

import os
import tempfile
from pathlib import Path
from unittest import mock

_HOME = tempfile.TemporaryDirectory(prefix="ray-home-")


def start(**settings):
    """A head node asks the clouds' metadata addresses where it runs, unless its HOME has this file."""
    Path(_HOME.name, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    os.environ |= {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }  # the second is for loopback
    import ray

    with mock.patch.dict(os.environ, HOME=_HOME.name):
        return ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **settings)
