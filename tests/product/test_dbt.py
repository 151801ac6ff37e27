"""The example project, in real dbt. `make test-dbt` installs that in an environment of its own."""

import os
import shutil
import subprocess

import duckdb
import pytest
from support import ROOT, append, query

DBT = ROOT / ".cache" / "dbt" / "bin" / "dbt"


@pytest.mark.long
@pytest.mark.skipif(not DBT.exists(), reason="needs `make test-dbt`")
def test_each_build_takes_in_what_is_new(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "dbt", tmp_path / "project"))
    for amount in (500, 900):
        done = subprocess.run([DBT, "build"], env=os.environ | {"DO_NOT_TRACK": "1"}, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
        with duckdb.connect("shop.duckdb") as con:
            con.execute("CREATE TEMP VIEW sales AS FROM read_json('sales/*', union_by_name = true)")
            assert query(con, "FROM regions ORDER BY 1") == query(
                con, "SELECT region, count(*), sum(amount) FROM sales GROUP BY 1 ORDER BY 1"
            )
            assert query(con, "FROM top_merchants") == query(
                con, "SELECT merchant, sum(amount) FROM sales WHERE amount >= 100 GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 3"
            )
        append("sales/later.ndjson", [{"region": "AP", "merchant": "kiwi", "amount": amount}])
