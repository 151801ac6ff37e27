"""Spark with Delta Lake, as a second reader of the tables that tests write. It needs Java 17 and Maven.

python -m scripts.spark /tmp/spark        installs it in an environment of its own
UBIK_SPARK=/tmp/spark pytest tests/connectors/delta/test_delta_spark.py
"""

import json
import os
import subprocess
import sys
from pathlib import Path

PYSPARK = "pyspark==4.0.1"
JARS = ("io.delta:delta-spark_2.13:4.0.0", "io.delta:delta-storage:4.0.0")
HOME = os.environ.get("UBIK_SPARK")

_PROGRAM = """
import json, sys
from pyspark.sql import SparkSession

settings, statements = json.load(sys.stdin)
spark = SparkSession.builder.config(map=settings).getOrCreate()
with open("answers.json", "w") as file:
    json.dump([[list(row) for row in spark.sql(sql).collect()] for sql in statements], file, default=str)
"""


def install(home):
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    subprocess.run([home / "bin/python", "-m", "pip", "install", "-q", PYSPARK], check=True)
    for jar in JARS:
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy"
        subprocess.run(["mvn", "-q", "-B", goal, f"-Dartifact={jar}", "-DoutputDirectory=jars"], cwd=home, check=True)


def answers(statements, folder, zone):
    """Return the rows of each statement, from a session on loopback in that time zone."""
    settings = {
        "spark.master": "local[1]",
        "spark.ui.enabled": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraClassPath": f"{HOME}/jars/*",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.session.timeZone": zone,
        "spark.sql.shuffle.partitions": "1",
        "spark.databricks.delta.snapshotPartitions": "1",
    }
    python, given = f"{HOME}/bin/python", json.dumps([settings, statements])
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": python, "TZ": zone}
    subprocess.run([python, "-c", _PROGRAM], input=given, text=True, cwd=folder, env=environment, check=True)
    return json.loads(Path(folder, "answers.json").read_text())


if __name__ == "__main__":
    install(Path(sys.argv[1]).resolve())
