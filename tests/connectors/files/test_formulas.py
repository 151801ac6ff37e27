import pyarrow as pa
import pytest
from support import append, refusal

import ubik_duck
from ubik_duck.runtime.delivery import Deliverer

CELLS = {
    "=1+1": "'=1+1", "+a": "'+a", "-a": "'-a", "@a": "'@a", " =a": "' =a", "\ta": "'\ta", "\ra": "\"'\ra\"",
    '=f("a",1)': '"\'=f(""a"",1)"', "a=1": "a=1", "a\n=1": '"a\n=1"', "": '""', None: "",
}  # fmt: skip


def test_only_text_is_escaped(tmp_path):
    sql = 'SELECT t AS "=t", -1 AS i, -1.5 AS d, -INTERVAL 1 DAY AS span FROM e'
    ubik_duck.stream(sql, pa.table({"t": list(CELLS)}), to=tmp_path / "out.csv", escape_formulas=True).run()
    lines = ["'=t,i,d,span", *(f"{cell},-1,-1.5,-1 day" for cell in CELLS.values())]
    assert (tmp_path / "out.csv").read_bytes().decode() == "\n".join(lines) + "\n"


@pytest.mark.parametrize(("at_first", "text"), [(True, "t\n'=a\n'=b\n=c\n"), (False, "t\n=a\n=b\n'=c\n")])
def test_a_torn_delivery_is_finished_as_it_was_begun(tmp_path, monkeypatch, at_first, text):
    source, out = append(tmp_path / "e.ndjson", [{"t": "=a"}, {"t": "=b"}]), tmp_path / "out.csv"

    def run(escapes):
        ubik_duck.stream("FROM e", source, to=out, checkpoint=tmp_path / "job.duckdb", escape_formulas=escapes).run()

    def crash(*_):
        raise ubik_duck.UbikError("RUNTIME_ERROR", "The power is cut.")

    with monkeypatch.context() as patch:
        patch.setattr(Deliverer, "_acknowledge", crash)
        refusal("RUNTIME_ERROR", run, at_first)
    out.write_bytes(out.read_bytes()[:-2])
    append(source, [{"t": "=c"}])
    run(not at_first)
    assert out.read_text() == text
