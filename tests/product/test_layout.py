"""The package keeps its shape."""

import subprocess
import sys
from pathlib import Path

from support import ROOT


def test_imports_point_one_way():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_top_level_and_the_driver_stay_small():
    assert len(list(ROOT.glob("ubik_duck/*.py"))) <= 8
    assert len((ROOT / "ubik_duck" / "stream_driver.py").read_text().splitlines()) <= 120


def test_only_the_planner_knows_sqlglot_and_one_module_reads_duckdbs_tree():
    texts = {str(path.relative_to(ROOT / "ubik_duck")): path.read_text() for path in ROOT.glob("ubik_duck/**/*.py")}
    assert {name.split("/")[0] for name, text in texts.items() if "from sqlglot" in text} == {
        "syntax",
        "plan",
        "checkpoint",
    }
    assert [name for name, text in texts.items() if "json_serialize_sql" in text] == ["syntax/serialized.py"]
