"""Running and timing whole processes."""

import json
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


def timed(command):
    # Linux gives a child the peak memory of the process that starts it, so a small one does.
    script = """import os, subprocess, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(bool(status))"""
    output = subprocess.check_output([sys.executable, "-c", script, *map(str, command)], text=True)
    *printed, last = output.splitlines()
    seconds, cpu, peak = map(float, last.split())
    return Usage(seconds, cpu, peak / (2**20 if sys.platform == "darwin" else 2**10), "\n".join(printed))


def middle(usages):
    return Usage(
        *(statistics.median(getattr(usage, name) for usage in usages) for name in ("seconds", "cpu", "megabytes"))
    )


def peer_python():
    """ubik-sql is proprietary. It runs as a black box, in an environment of its own."""
    home = data.CACHE / "peer"
    if not (home / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/python", "-m", "pip", "install", "-q", PEER, "pyarrow"], check=True)
        (home / "ready").touch()
    return home / "bin/python"


def contend(engine, source, sql, **settings):
    """ubik-duck always gets a new checkpoint."""
    python = peer_python() if engine == "ubik-sql" else sys.executable
    with tempfile.TemporaryDirectory(dir=data.CACHE) as folder:
        settings |= {"checkpoint": f"{folder}/job.duckdb"} if engine == "ubik-duck" else {"columns": data.COLUMNS}
        script = Path(__file__).with_name("contender.py")
        return timed([python, "-W", "ignore", script, engine, source, sql, json.dumps(settings)])


def clocked(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began
