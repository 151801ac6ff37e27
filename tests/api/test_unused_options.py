import pyarrow as pa
import pytest
from support import append, at

import ubik_duck
from ubik_duck.runtime.cautions import about_options

TENS = "SELECT count(*) FROM e GROUP BY TUMBLE(ts, INTERVAL 10 SECOND)"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return append(tmp_path / "e.ndjson", [at(1)])


def unused(sql, source=None, **options):
    with ubik_duck.stream(sql, source, **options) as stream:
        return [warning.split(" has no effect")[0] for warning in about_options(stream._job)]


def test_each_is_named(source):
    options = {
        "evolve": True, "keep_rejects": 0, "watermark_delay": "0s", "max_skew": "1h",
        "idle_timeout": "1s", "state_ttl": "1h", "csv": {"delim": ";"}, "start": "latest",
        "kafka_config": {"client.id": "a"}, "table_refresh": "1s", "escape_formulas": True,
    }  # fmt: skip
    assert unused("FROM e", source, **options) == list(options)
    assert unused("FROM e", pa.table({"v": [1]}), on_idle="close", format="csv") == ["on_idle", "format"]


def test_none_that_applies_is_named(source):
    options = {
        "checkpoint": "job.duckdb", "evolve": True, "keep_rejects": 0, "watermark_delay": "0s", "max_skew": "1h",
        "idle_timeout": "1s", "on_idle": "close", "format": "ndjson", "csv": {"encoding": "utf-8"},
        "tables": {"t": source}, "table_refresh": "1s", "to": "out.csv", "escape_formulas": True,
    }  # fmt: skip
    assert unused(TENS, source, **options) == []


def test_one_stream_is_enough_for_an_option_of_the_job(source):
    streams = {"a": source, "b": {"source": [at(1)], "start": "latest"}}
    assert unused("FROM a UNION ALL FROM b", streams=streams, format="ndjson") == ["In the stream b: start"]
