"""Running and timing whole processes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from . import data

PEER = "ubik-sql==1.3.0"


@dataclass
class Usage:
    seconds: float
    cpu: float
    megabytes: float
    output: str = ""


def timed(command, **variables):
    # Linux gives a child the peak memory of the process that starts it, so a small one does.
    script = """import os, subprocess, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(bool(status))"""
    environment = os.environ | variables
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is not compiled at each start
    output = subprocess.check_output([sys.executable, "-c", script, *map(str, command)], text=True, env=environment)
    *printed, last = output.splitlines()
    seconds, cpu, peak = map(float, last.split())
    return Usage(seconds, cpu, peak / (2**20 if sys.platform == "darwin" else 2**10), "\n".join(printed))


def middle(usages):
    return Usage(
        *(statistics.median(getattr(usage, name) for usage in usages) for name in ("seconds", "cpu", "megabytes"))
    )


def python_with(name, *requirements):
    """The interpreter of a cached environment, which is made on first use."""
    home = data.CACHE / name
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/python", "-m", "pip", "install", "-q", *requirements], check=True)
        (home / "ready").touch()
    return home / "bin/python"


def contend(engine, source, sql, variables=None, **settings):
    """`source` is the orders, or a dict of named streams. ubik-duck always gets a new checkpoint.

    `variables` are for the environment.
    """
    streams = json.dumps(source if isinstance(source, dict) else {"orders": source}, default=str)
    # ubik-sql is proprietary. It runs as a black box, in an environment of its own.
    python = python_with("peer", PEER, "pyarrow") if engine == "ubik-sql" else sys.executable
    with tempfile.TemporaryDirectory(dir=data.CACHE) as folder:
        if engine == "ubik-duck":
            settings["checkpoint"] = f"{folder}/job.duckdb"
        elif engine == "duckdb":
            settings.setdefault("columns", {"orders": data.COLUMNS})
        if "partition_by" in settings:
            settings["to"] = f"parquet://{settings.pop('save', None) or f'{folder}/out'}"
        script = Path(__file__).with_name("contender.py")
        return timed(
            [python, "-W", "ignore", script, engine, streams, sql, json.dumps(settings, default=str)], **variables or {}
        )


def clocked(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began
