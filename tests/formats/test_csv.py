"""CSV and plain text as they are really written."""

import encodings.aliases
import gzip
import io
import random

import pytest
from support import every, oracle, refusal, run_rows

import ubik_duck
from ubik_duck.formats import csv_text, text
from ubik_duck.formats.compression import Sequential, decoded_blocks
from ubik_duck.formats.payloads import readable
from ubik_duck.options import Options

AB = [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]
FILES = {
    "a header with spaces": ("a, b\n1,x\n2,y\n", AB),
    "a header with gaps": ("a,,,b\n1,p,q,x\n", [{"a": 1, "column1": "p", "column2": "q", "b": "x"}]),
    "a header alone": ("a,b\n", []),
    "a short column": ("a\nx\n", [{"a": "x"}]),
    "a column with semicolons": ("a\nx\ny\np;q\n", [{"a": "x"}, {"a": "y"}, {"a": "p;q"}]),
    "a column of decimals": ("a\n1,5\n2,5\n3\n", [{"a": 1.5}, {"a": 2.5}, {"a": 3}]),
    "a title": ("Sales\n\na;b\n1;x\n2;y\n", AB),
    "a title with a comma": ("Sales, by city\na,b\n1,x\n2,y\n", AB),
    "a padded title": ("Sales,\n,\na,b\n1,x\n2,y\n", AB),
    "two titles": ("Sales, all; of it\nMay, 2026\na\tb\n1\tx\n2\ty\n", AB),
    "comments": ("# one\n# two, three, four\na,b\n1,x\n2,y\n", AB),
    "a delimiter after each row": ("a,b\n1,x,\n2,y,\n", [row | {"column2": None} for row in AB]),
    "a delimiter after some rows": ("a,b\n1,x\n2,y,\n", AB),
    "a delimiter after the header": ("a,b,\n1,x\n2,y\n", AB),
    "backslashes": ('a,b\n1,"x \\"y\\", \\\\"\n2,C:\\y\n', [{"a": 1, "b": 'x "y", \\'}, {"a": 2, "b": "C:\\y"}]),
    "a path in quotes": ('a,b\n1,"C:\\x\\"\n2,"p,q"\n', [{"a": 1, "b": "C:\\x\\"}, {"a": 2, "b": "p,q"}]),
    "single quotes": ("a,b\n1,'x,y'\n2,'z'\n", [{"a": 1, "b": "x,y"}, {"a": 2, "b": "z"}]),
    "apostrophes": ("a,b\n1,'tis\n2,dogs'\n", [{"a": 1, "b": "'tis"}, {"a": 2, "b": "dogs'"}]),
    "commas between pipes": ("a|b\n1|x,y,z\n2|x,y,z\n", [{"a": 1, "b": "x,y,z"}, {"a": 2, "b": "x,y,z"}]),
    "comments among the rows": ("# logger 7\na,b\n1,x\n# paused, resumed\n#it's \"on\n2,y\n#\n", AB),
    "a comment only among the rows": ("a,b\n1,x\n# paused\n2,y\n", AB),
    "rows that start like comments": ("# colours\nb,a\n#f00,1\n", [{"b": "#f00", "a": 1}]),
    "a space before a quote": ('a, b\n1, "x, y"\n2, "z\n""w"""\n', [{"a": 1, "b": "x, y"}, {"a": 2, "b": 'z\n"w"'}]),
    "a space only before a quote": ('a,b\n1, "x, y"\n2,y\n', [{"a": 1, "b": "x, y"}, AB[1]]),
    "stray quotes between tabs": (
        'a\tb\n1\t"Go" home\n2\t"y\n3\t5"\n',
        [{"a": 1, "b": '"Go" home'}, {"a": 2, "b": '"y'}, {"a": 3, "b": '5"'}],
    ),
    "a line break between tabs": ('a\tb\n1\t"x\ny"\n2\t"y"\n', [{"a": 1, "b": "x\ny"}, AB[1]]),
    "no header": ("1,x\n2,y\n", [{"column0": 1, "column1": "x"}, {"column0": 2, "column1": "y"}]),
    "groups above the header": ("Key,,Value,\na,b,c,d\n1,x,2,y\n", [{"a": 1, "b": "x", "c": 2, "d": "y"}]),
    "years in the header": ("city,2025,2026\nOslo,1,2\n", [{"city": "Oslo", "2025": 1, "2026": 2}]),
    "a comment's look within quotes": ('b,a\n"x\n# y",1\n# z,2\n', [{"b": "x\n# y", "a": 1}, {"b": "# z", "a": 2}]),
    "a line break in the header": ('"a\nb",c\n1,2\n', [{"a\nb": 1, "c": 2}]),
    "mixed line ends": ("a,b\r\n1,x\n2,y\r\n", AB),
    "many blank lines": ("\n" * 300_000 + "a,b\n1,x\n2,y\n", AB),
}


@pytest.mark.parametrize("name", every(5, FILES))
def test_a_file_is_read_as_it_was_meant(name, tmp_path):
    content, rows = FILES[name]
    (tmp_path / "t.csv").write_bytes(content.encode())
    for batch_rows in (None, 1):
        assert ubik_duck.stream("FROM t", tmp_path / "t.csv", batch_rows=batch_rows).rows() == rows


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("1,a\n2,b\n", {"header": False}),
        ("1,a\n2,b\n", {"header": False, "names": ["n"]}),
        ("x,y\n\n3,4\nn,s\n1,a\n", {"skip": 3}),
        ("n s\n1 ~a b~\n2 ~c!~d~\n", {"delim": " ", "quote": "~", "escape": "!"}),
        ('n,s\n1,"a"\n', {"quote": ""}),
        ("n;s,t\n1;a,b\n", {"delim": ";"}),
        ("n,s\n%1,a\n2,b\n", {"comment": "%"}),
        (",".join("1" * 12), {"header": False}),
    ],
)
def test_settings_mean_what_they_mean_to_read_csv(content, settings, tmp_path):
    (path := tmp_path / "t.csv").write_text(content)
    expected = oracle().sql(f"FROM read_csv('{path}', {', '.join(f'{k} = {v!r}' for k, v in settings.items())})")
    assert ubik_duck.stream("FROM t", path, csv=settings).rows() == expected.to_arrow_table().to_pylist()


def test_a_named_encoding_across_a_restart(tmp_path):
    for content, new in (("名前\n東京\n", "東京"), ("名前\n東京\n大阪\n", "大阪")):
        (path := tmp_path / "t.csv").write_bytes(content.encode("shift_jis"))
        assert run_rows("SELECT 名前 FROM t", path, csv={"encoding": "shift_jis"}, checkpoint=tmp_path / "j") == [
            (new,)
        ]


@pytest.mark.parametrize("settings", [{"sep": ";"}, {"header": "no"}, {"delim": ""}, {"encoding": "hex"}, "{"])
def test_a_wrong_setting_is_refused(settings):
    assert "csv" in refusal("USAGE", run_rows, "FROM t", "t.csv", csv=settings).message


def test_a_first_row_that_reads_like_the_others_is_a_header_if_the_job_names_it(tmp_path):
    (path := tmp_path / "t.csv").write_text("city,7\nOslo,1\n")
    assert run_rows("FROM t", path) == [("city", 7), ("Oslo", 1)]
    assert run_rows("SELECT city FROM t", path) == [("Oslo",)]
    assert run_rows("FROM t", path, csv={"header": True}, checkpoint=tmp_path / "job") == [("Oslo", 1)]
    path.write_text("city,7\nOslo,1\nRome,2\n")
    assert run_rows("FROM t", path, checkpoint=tmp_path / "job") == [("Rome", 2)]


def test_a_header_that_is_too_short_is_no_title(tmp_path):
    (path := tmp_path / "t.csv").write_text("name,city\nann,Oslo,x\nbob,Rome,y\n")
    assert "line 2: it has 3 fields, and the header 2" in refusal("BAD_ROW", run_rows, "FROM t", path).message
    assert run_rows("SELECT c FROM t", path, csv={"names": ["a", "b", "c"]}) == [("x",), ("y",)]
    path.write_text("Report,Spring\nname,city,land\nann,Oslo,x\nbob,Rome,y\n")
    assert run_rows("SELECT land FROM t", path) == [("x",), ("y",)]


def test_a_row_that_starts_with_a_hash_and_does_not_fit_is_bad(tmp_path):
    (path := tmp_path / "t.csv").write_text("tag,n\n#a,1\n#b,2,3\nd,5\n")
    assert "line 3" in refusal("BAD_ROW", run_rows, "FROM t", path).message


def test_a_broken_character_in_a_log_spoils_nothing_else(tmp_path):
    (path := tmp_path / "t.log").write_bytes("€\n".encode() + "café ".encode() + b"\xe2\x82\n" + "é\n".encode())
    assert run_rows("FROM t", path, format="lines") == [("€",), ("café \ufffd",), ("é",)]


@pytest.mark.parametrize(
    "encoding",
    every(8, sorted({*encodings.aliases.aliases.values(), "idna", "punycode", "unicode_escape", "undefined"})),
)
def test_no_encoding_gives_a_traceback(tmp_path, encoding):
    (path := tmp_path / "t.csv").write_bytes(b"a,b\n1,x\n2," + bytes(range(128, 256)) + b"\\u\x1b$+\x81")
    try:
        rows = run_rows("SELECT count(*) FROM t", path, csv={"encoding": encoding}, on_error="skip")
    except ubik_duck.UbikError as error:
        assert error.code in ("USAGE", "SOURCE_ERROR")
    else:
        assert len(rows) == 1


def test_a_bad_row_near_the_top_costs_no_other(tmp_path):
    (path := tmp_path / "t.csv").write_text("Title\na,b\n1,x\n4,5,6\n2,y\n")
    assert ubik_duck.stream("FROM t", path, on_error="skip").rows() == AB
    assert "line 4" in refusal("BAD_ROW", run_rows, "FROM t", path).message


def test_lines(tmp_path):
    (path := tmp_path / "t.log").write_bytes(b'\xef\xbb\xbf12:00:00,1 "a\r\n\n\0\0{"b": 1}\n  \xc3\xa9\nhalf')
    options = {"format": "lines", "checkpoint": tmp_path / "j", "flush": False}
    assert run_rows("FROM t", path, **options) == [('12:00:00,1 "a',), ('{"b": 1}',), ("  é",)]
    path.write_bytes(path.read_bytes() + b" and half\n")
    assert run_rows("FROM t", path, **options) == [("half and half",)]


@pytest.mark.parametrize(
    "line", ["2026-05-04 12:00:00,123 INFO up", '::1 - - [04/May/2026:00:00:00 +0000] "x, y"', "INFO up"]
)
def test_a_log_is_not_taken_for_a_table(line, tmp_path):
    (path := tmp_path / "t.log").write_text(f"{line}\n" * 3)
    assert "format='lines'" in refusal("SOURCE_ERROR", run_rows, "SELECT count(*) FROM t", path).hint


@pytest.mark.slow
def test_limits(tmp_path):
    (path := tmp_path / "t.csv").write_text(",".join("c" * 40_000) + "\n")
    assert "columns" in refusal("LIMIT_EXCEEDED", run_rows, "FROM t", path).message
    # The file is cut short, which a search for the line's end would find.
    (path := tmp_path / "t.ndjson.gz").write_bytes(gzip.compress(b'{"a":1}\n{"a":"' + b"x" * 2**26, 1)[:-100])
    assert "line 2" in refusal("LIMIT_EXCEEDED", run_rows, "FROM t", path).message


PIECES = [b",", b",", b"\n", b"\n", b'"', b'"', b"\\", b"\r", b"\r\n", b"a", b"1", b" ", b"\0", b"\xff", "é".encode()]
KINDS = {
    "csv": (b"a,b\n", {"delim": ",", "quote": '"', "escape": '"', "skip": 0}, PIECES),
    "escaped": (b"a,b\n", {"delim": ",", "quote": '"', "escape": "\\", "skip": 0}, PIECES),
    "lines": (b"a\n", None, PIECES),
    "ndjson": (b'{"a":1}\n', None, [*PIECES, b'{"a":1}\n', b"{", b"}"]),
    "json": (b'[\n{"a":1},', None, [*PIECES, b'{"a":1}', b'{"a":"}"}', b"{", b"}", b"]"]),
}


def read_in_pieces(data, cuts, options, most_rows):
    """Each record's line with its cells or its fault, as the bytes arrive up to one cut after another."""
    found, offset, line, layout = [], None, 0, None
    for end in [*cuts, len(data)]:
        stream, is_last = Sequential(decoded_blocks(io.BytesIO(data[:end]).read)), end == len(data)
        layout = layout or text.sniff("t", stream, options, whole=is_last)
        for payload, after in text.cut(
            stream, layout, offset or layout.start, most_rows, "take" if is_last else "wait"
        ):
            records = payload.records(["a", "b"])
            records = records if payload.kind == "typed" else readable(records)
            records = csv_text.cells(records, ["a", "b"]) if records.dialect else records
            rows = [[*row.values()] for row in records.table.to_pylist()] + [
                [bad.line, bad.cause] for bad in records.bad
            ]
            found += sorted([line + number, *rest] for number, *rest in rows if rest != [None] and str(rest[0]).strip())
            line, offset = line + records.span, after
    return found


@pytest.mark.parametrize("kind", every(5, KINDS))
def test_any_bytes_cut_anywhere_give_the_same_rows_and_rejects(kind):
    start, settings, pieces = KINDS[kind]
    options = Options(format="csv" if settings else kind, csv=settings, on_error="skip")
    for seed in range(150):
        rng = random.Random(seed)
        data = start + b"".join(rng.choices(pieces, k=rng.randint(1, 40)))
        cuts = sorted(rng.choices(range(len(start), len(data)), k=3))
        whole = read_in_pieces(data, [len(start)], options, None)
        assert read_in_pieces(data, [len(start), *cuts], options, rng.choice([None, 1, 2])) == whole, data


@pytest.mark.parametrize("seed", every(3, range(3)))
@pytest.mark.long
def test_any_bytes_give_rows_or_a_message(seed, tmp_path):
    rng = random.Random(seed)
    for _ in range(25):
        (path := tmp_path / "t.csv").write_bytes(
            b"".join(rng.choices([*PIECES, b";", b"\t", b"'"], k=rng.randint(1, 40)))
        )
        try:
            whole, single = (run_rows("SELECT count(*) FROM t", path, on_error="skip", batch_rows=n) for n in (None, 1))
        except ubik_duck.UbikError as error:
            assert error.code == "SOURCE_ERROR", path.read_bytes()
        else:
            assert whole == single, path.read_bytes()
