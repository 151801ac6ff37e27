"""The scanner and Arrow's casts give just what DuckDB's SQL gives, and the scanner takes what logs really hold."""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest
from support import ROOT, append, every, oracle, query, run_rows, ubik

import ubik_duck
from ubik_duck.duck.engine import open_threadless
from ubik_duck.formats import grammar
from ubik_duck.formats.csv_text import CsvText
from ubik_duck.formats.decoder import Decoder
from ubik_duck.formats.dialect import Dialect
from ubik_duck.formats.grammar import Delimited
from ubik_duck.formats.payloads import LINE, FileRange, JsonText, texts_of
from ubik_duck.formats.scanner import Scanner
from ubik_duck.native import compiled
from ubik_duck.schema.converter import ARROW_TYPES, Conversion
from ubik_duck.schema.fields import RECORD, Field, ReadSchema, paths

needs_scanner = pytest.mark.skipif(not compiled, reason="needs the scanner, and so a C compiler")

CLOCKS = ["", *map("".join, itertools.product("T t", ["12", "24:00:00", "12:30", "23:59:60", "12:30:05.123456789"]))]
ZONES = ["", "Z", "z", "+01", "-0130", "+05:45", "+15:59", "-23:59", "+24", " +01", "+01:", "+01:30:15", "+1"]
MOMENTS = list(map("".join, itertools.product(["2026-01-01", "0000-01-01", "2026-02-29", "2100-02-29"], CLOCKS, ZONES)))
WORDS = ["0x1f", "0X1F", "007", "+1", "1.", ".5", "1_0", "inf", "-Infinity", "NaN", "TRUE", "", "NA", "N/A", " 7 ", "t"]
NUMBERS = [
    "-0",
    "-0.0",
    "2.0",
    "1e3",
    "1E+2",
    "1e999",
    "1e-320",
    "0.1e-0",
    "9" * 19,
    "9" * 40,
    "1" + "0" * 400,
    "1.005",
]
NUMBERS += map(
    str,
    [
        2**31,
        -(2**31) - 1,
        2**53 + 1,
        2**63,
        -(2**63),
        10**8 - 1,
        10**11,
        10**14,
        10**17,
        "1767225600.1234567",
        1767225600.125,
        1767225600,
    ],
)
STRINGS = [r'"\u0000"', r'"\ud800"', r'"\udc00\ud800"', r'"\x"', r'"\u12"', '"\t"', '"\x7f"', r'"\u0037"', "'a'"]
OTHERS = [
    "null",
    "true",
    "false",
    "nul",
    "[]",
    "{}",
    "[1,]",
    '{"a":1,}',
    "[[1]]",
    '{"a":1,"a":2}',
    '{"A":1}',
    "[" * 70 + "]" * 70,
]
LEAVES = [*ARROW_TYPES, "BOOLEAN", "DECIMAL(9,2)", "DECIMAL(38,10)", '"NULL"']
KEYS = ["a", "ts", "Amount", "é", "k", 'q"', "a/b", "a_rather_long_key_name"]


def moment(rng):
    day = f"{rng.choice([1600, 1969, 2000, 2024, 9999, rng.randrange(100, 9999)]):04}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
    fraction = rng.choice(["", "." + "".join(rng.choices("059", k=rng.randint(1, 9)))])
    clock = f"{rng.choice('T ')}{rng.randrange(24):02}:{rng.randrange(60):02}:{rng.randrange(60):02}{fraction}"
    return day + clock + rng.choice(["", "", "Z", "+01", "-0330", "+05:45"])


def plain(rng, kind):
    """A value as logs have it."""
    if kind == '"NULL"' or rng.random() < 0.1:
        return None
    if isinstance(kind, dict):
        return record(rng, kind)
    if isinstance(kind, list):
        return [plain(rng, kind[0]) for _ in range(rng.choice([0, 1, 3, 20]))]
    size = rng.randint(0, 63)
    return rng.choice(
        {
            "BIGINT": [rng.getrandbits(size), -rng.getrandbits(size), str(size)],
            "INTEGER": [rng.getrandbits(size // 2), -(2**31)],
            "DOUBLE": [rng.random() * 10 ** rng.randint(-30, 30), round(rng.uniform(-999, 999), 2), 3**size, "0.25"],
            "VARCHAR": ["".join(rng.choices('ab ,"\\/\n\té€😀', k=size % 20)), "x" * size, size, True],
            "BOOLEAN": [True, False, "true"],
            "DATE": [moment(rng)[:10], "2000-02-29"],
            "DECIMAL(9,2)": [rng.randrange(-(10**8), 10**8) / 100, size, "1.50"],
            "DECIMAL(38,10)": [rng.randrange(1, 10**8) / 10**4, 2**62],
        }.get(
            kind, [moment(rng), moment(rng)[:10], rng.choice([-1, 1]) * rng.randrange(10**10, 10**13), 1767225600000.5]
        )
    )


def record(rng, kinds):
    members = [(key, plain(rng, kind)) for key, kind in kinds.items() if rng.random() < 0.9]
    members += rng.choice([[], [], [("unread", {"x": [1, -2.5e-3, None, "é\\"], "y": {}})], [("more", False)]])
    return dict(rng.sample(members, len(members)) if rng.random() < 0.3 else members)


def kinds_of(rng, depth):
    def kind():
        nested = [] if not depth else [kinds_of(rng, depth - 1), [rng.choice([*LEAVES, kinds_of(rng, depth - 1)])]]
        return rng.choice([*rng.sample(LEAVES, 4), *nested])

    return {key: kind() for key in rng.sample(KEYS, rng.randint(1, 4 if depth else 2))}


def type_of(kind):
    if isinstance(kind, dict):
        members = (f'"{key.replace(chr(34), 2 * chr(34))}" {type_of(inner)}' for key, inner in kind.items())
        return f"STRUCT({', '.join(members)})"
    return f"{type_of(kind[0])}[]" if isinstance(kind, list) else kind


def json_line(rng, row):
    return json.dumps(
        row, separators=rng.choice([(",", ":"), (", ", ": "), (" ,\t", " : ")]), ensure_ascii=rng.random() < 0.5
    )


def odd_json_line(rng, row):
    key = rng.choice([*row, "other"])
    odd = rng.choice(
        rng.choice([NUMBERS, STRINGS, OTHERS, WORDS, list(map(json.dumps, rng.choice([WORDS, NUMBERS, MOMENTS])))])
    )
    twin = rng.choice([key.upper(), key.replace("k", "\u212a")])
    text = json_line(rng, row)
    return rng.choice(
        [
            *[json_line(rng, row | {key: "@"}).replace('"@"', odd)] * 6,
            json_line(rng, {twin: row.get(key)} | row | {key: None}),
            json_line(rng, {twin if name == key else name: value for name, value in row.items()}),
            rng.choice(
                [text + text, f" {text}\r", f"{text[:-1]},{json.dumps(key)}:5}}", f"[{text}]", "\0" + text, "", "7"]
            ),
        ]
    )


def csv_line(rng, row, marks):
    def cell(value):
        text = rng.choice(["", '""']) if value is None else value if isinstance(value, str) else json.dumps(value)
        is_bare = value is None or (not set(text) & set(marks.delimiter + '"\n') and rng.random() < 0.8)
        return text if is_bare else '"' + text.replace('"', '""') + '"'

    return marks.delimiter.join(map(cell, row)) + rng.choice(["", "\r"])


def odd_csv_line(rng, row, marks):
    row[rng.randrange(len(row))] = rng.choice(rng.choice([NUMBERS, WORDS, MOMENTS]))
    return csv_line(rng, rng.choice([row, row, row, row[1:], [*row, None], [*row, 1], [" "] * len(row)]), marks)


def damaged(rng, line):
    at = rng.randrange(len(line) + 1)
    junk = rng.choice(
        [
            b"",
            b"\xc3",
            b"\xef\xbb\xbf",
            b"\xed\xa0\x80",
            b"\xc0\xaf",
            b"\xf4\x90\x80\x80",
            *(bytes([code]) for code in b'\0\r\x0c "\\,:{}[]-.e0'),
        ]
    )
    return line[:at] + junk + line[at + rng.choice([0, 1, 1, len(line)]) :]


def chunk(rng, kinds, marks, oddness):
    lines = []
    for _ in range(150):
        is_odd = rng.random() < oddness
        if marks:
            line = (odd_csv_line if is_odd else csv_line)(
                rng, [7, *(plain(rng, kind) for kind in kinds.values())], marks
            )
        else:
            line = (odd_json_line if is_odd else json_line)(rng, record(rng, kinds))
        lines.append(damaged(rng, line.encode()) if rng.random() < oddness / 2 else line.encode())
    data = b"\n".join(lines) + (b"" if oddness else b"\n")
    return CsvText(data, Dialect(marks, ("unread", *kinds), 1)) if marks else JsonText(data)


def wanted(con, kinds, epoch, *, is_closed):
    schema, closed = {}, {RECORD: frozenset([""])}
    for key, kind in kinds.items():
        within = dict(paths(parsed := con.sqltype(type_of(kind))))
        schema[key] = Field(str(parsed), epochs=tuple((path, epoch) for path in within if epoch is not None))
        closed[key] = frozenset(within)
    return ReadSchema(schema, closed if is_closed else {})


def outcome(con, decoded):
    con.register("decoded", decoded.table)
    rows = con.sql("SELECT COLUMNS(*)::VARCHAR FROM decoded").fetchall()
    return rows, sorted(decoded.bad, key=lambda row: row.line), decoded.misfits, decoded.span


def by_sql_alone(monkeypatch, con, schema, payload):
    with monkeypatch.context() as patch:
        patch.setattr(Conversion, "by_arrow", lambda *_: None)
        patch.setattr("ubik_duck.native.compiled", None)
        return Decoder(con, schema, explains=True).decode(payload)


@pytest.mark.parametrize("seed", every(29, range(int(os.environ.get("SEEDS", 200)))))
def test_every_way_gives_the_same_rows_and_rejects(seed, monkeypatch):
    rng, con = random.Random(seed), open_threadless()
    marks = Delimited(rng.choice(",;\t-"), '"', rng.choice('""\\')) if seed % 3 == 2 else None
    kinds = {key: rng.choice(LEAVES) for key in KEYS[:3]} if marks else kinds_of(rng, rng.choice([1, 1, 2]))
    schema = wanted(con, kinds, rng.choice([None, 0, 3, 6, 9]), is_closed=seed % 4 == 1)
    for oddness in (0, 0.4):
        payload = chunk(rng, kinds, marks, oddness)
        decoded = Decoder(con, schema, explains=True).decode(payload)
        assert outcome(con, decoded) == outcome(con, by_sql_alone(monkeypatch, con, schema, payload))
        assert len(decoded.table) + len(decoded.bad) > 100


@needs_scanner
@pytest.mark.parametrize("seed", range(12))
def test_the_scanner_is_certain_of_what_logs_hold(seed):
    rng, con = random.Random(seed), open_threadless()
    marks = Delimited(",") if seed % 3 == 2 else None
    kinds = {key: rng.choice(LEAVES) for key in KEYS[:3]} if marks else kinds_of(rng, 2)
    schema = wanted(con, kinds, 3, is_closed=False)
    records = chunk(rng, kinds, marks, 0).records(kinds)
    columns, is_certain = Scanner(schema, records.dialect).scan(texts_of(records.table))
    assert is_certain.all()
    pa.table(columns).validate(full=True)


@pytest.mark.parametrize("kind", ARROW_TYPES)
def test_what_arrow_casts_the_sql_reads_alike(kind, monkeypatch):
    cells, con, field = [*MOMENTS, *filter(None, WORDS), *NUMBERS, "1"], open_threadless(), Field(kind)
    payload = CsvText("\n".join(cells).encode(), Dialect(Delimited(","), ("v",), 1))
    expected = by_sql_alone(monkeypatch, con, ReadSchema({"v": field}), payload).table
    expected = dict(zip(expected[LINE].to_pylist(), expected["v"].cast(pa.string()).to_pylist(), strict=True))
    cast = {line: Conversion(field, "csv").by_arrow(pa.chunked_array([[cell]])) for line, cell in enumerate(cells)}
    got = {line: values.cast(pa.string())[0].as_py() for line, values in cast.items() if values is not None}
    assert got
    assert {cells[line]: expected.get(line) for line in got} == {cells[line]: value for line, value in got.items()}


@pytest.mark.parametrize("module", dict.fromkeys([None, compiled]), ids=bool)
@pytest.mark.parametrize("spacing", [1, 30, 64, 200])
def test_line_breaks_are_found_at_any_spacing(spacing, module, monkeypatch):
    monkeypatch.setattr(grammar, "compiled", module)
    rng = random.Random(spacing)
    data = b"".join(b"x" * rng.randrange(spacing - 1, spacing + 70) + b"\n" for _ in range(9000)) + b"xyz"
    assert grammar.where(data, 10).tolist() == [at for at, code in enumerate(data) if code == 10]


def test_a_number_in_a_text_column_is_spelled_as_read_json_spells_it(tmp_path):
    numbers = [
        "0.00001",
        "0.0001",
        "1e16",
        "-1e15",
        "1e21",
        "1E-7",
        "1.50",
        '"0.00001"',
        '"1e21"',
        "12345678901234567.5",
    ]
    source = append(tmp_path / "e.ndjson", [f'{{"v": {number}}}' for number in numbers])
    expected = query(oracle(), f"FROM read_json('{source}', columns = {{v: 'VARCHAR'}})")
    assert run_rows("FROM e", source, schema="v VARCHAR") == expected


@pytest.mark.parametrize("batch_rows", [None, 1])
def test_a_byte_order_mark_is_dropped_wherever_files_were_joined(tmp_path, batch_rows):
    source = append(tmp_path / "e.csv", ["a,b", "\ufeff2,y", "3,z", "\ufeff1,x"])
    assert run_rows("SELECT a FROM e", source, schema="a VARCHAR", batch_rows=batch_rows) == [("2",), ("3",), ("1",)]


def test_the_misfits_of_a_chunk_outlast_the_next_read(tmp_path):
    path = append(tmp_path / "e.ndjson", ['{"a":"x"}', '{"a":123}'])
    decoder = Decoder(open_threadless(), ReadSchema({"a": Field("BIGINT")}))
    first, _ = (decoder.decode(JsonText(FileRange(path, start, start + 10, b"\n"))) for start in (0, 10))
    assert first.excerpt.texts().column(1).to_pylist() == ['{"a":"x"}\n']


@needs_scanner
def test_explain_says_which_reader_runs():
    def reader(said):
        return next(line for line in said.splitlines() if line.startswith("reader"))[14:]

    sql, source = "SELECT sum(amount) FROM e", ROOT / "examples/sales.ndjson"
    assert reader(ubik_duck.stream(sql, source).explain()).startswith("the compiled scanner")
    assert (
        reader(ubik_duck.stream(sql, source, schema="amount HUGEINT").explain())
        == "DuckDB, as the scanner does not read HUGEINT"
    )
    without = ubik("--from", source, sql, "--explain", env=os.environ | {"UBIK_NO_SCANNER": "1"})
    assert reader(without.stdout).startswith("DuckDB, as UBIK_NO_SCANNER is set")


@pytest.mark.skipif(not shutil.which("cc") or bool(os.environ.get("UBIK_NO_SCANNER")), reason="needs a C compiler")
def test_the_scanner_is_built_where_there_is_a_compiler():
    assert compiled, "the install went on without it: see pip install -v -e ."


@pytest.mark.long
def test_an_install_with_no_compiler_gives_the_same_result(tmp_path):
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "ubik_duck", tmp_path / "source/ubik_duck", ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--target",
        tmp_path / "site",
        tmp_path / "source",
    ]
    subprocess.run(install, check=True, env=os.environ | {"CC": "no-such-compiler"})
    job = ["--from", ROOT / "examples/sales.ndjson", "SELECT region, sum(amount) FROM sales GROUP BY 1"]
    assert "the scanner is not built" in ubik(*job, "--explain", cwd=tmp_path / "site").stdout
    assert ubik(*job, cwd=tmp_path / "site").stdout == ubik(*job).stdout != ""
