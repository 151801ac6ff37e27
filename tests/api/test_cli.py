import json
import os
import pty
import subprocess
import sys

import pytest
from support import UBIK, append, at, every, refusal, ubik

from ubik_duck.api.command import arguments
from ubik_duck.connectors.secrets import Secrets
from ubik_duck.options import DECLARED

TOTALS = "SELECT k, sum(v) AS total FROM e GROUP BY k"


@pytest.fixture
def source(tmp_path):
    return append(tmp_path / "e.ndjson", [at(1, k='a,"b"', v=1), at(2, k=None, v=20)])


def with_source(args, source):
    return args if "--from" in args else ["--from", source, *args]


@pytest.mark.parametrize(
    ("output", "text"),
    every(
        2,
        [("csv", 'k,total\n"a,""b""",1\n,20\n'), ("table", 'k      total\n-----  -----\na,"b"      1\nNULL      20\n')],
    ),
)
def test_other_outputs(source, output, text):
    assert ubik("--from", source, TOTALS, "--output", output).stdout == text


@pytest.mark.parametrize(
    "flag", [*(f"--{name.replace('_', '-')}" for name, each in DECLARED.items() if not each.metadata["is_flag"]),
    "--from", "--stream", "-f", "--job", "--output", "--stats-every"]
)  # fmt: skip
def test_a_flag_that_takes_one_value_is_not_repeated(flag):
    values = ("csv", "table") if flag == "--output" else ("a=secret", "a=other")
    parser = arguments.for_job()
    given = [TOTALS, flag, values[0], f"{flag}={values[1]}"]
    error = refusal("USAGE", lambda: arguments.settings_of(parser.parse_args(given), parser, Secrets()))
    assert "given twice" in error.message and "secret" not in str(error)


def test_values_are_exact_json(source):
    values = "1::HUGEINT << 100 AS a, -0.10::DECIMAL(2, 2) AS b, ['nan'::DOUBLE, 1e300] AS c, {t: ts::DATE, m: MAP {1: []}} AS d, 'é' AS a"
    assert ubik("--from", source, f"SELECT {values} FROM e LIMIT 1").stdout == (
        '{"a":1267650600228229401496703205376,"b":-0.10,"c":["NaN",1e+300],"d":{"t":"2026-01-01","m":{"1":[]}},"a_1":"é"}\n'
    )


def test_a_query_file_a_table_stdin_and_stats(tmp_path):
    (tmp_path / "q.sql").write_text("SELECT name, v FROM e JOIN names USING (k);")
    (tmp_path / "names.csv").write_text("k;name\n1;one\n")
    done = ubik(
        "-f", "q.sql", "--from", "-", "--table", "names=names.csv", "--stats", input="k,v\n1,5\n2,6", cwd=tmp_path
    )
    stats = json.loads(done.stderr)
    assert (done.stdout, stats["rows_in"], stats["rows_out"]) == ('{"name":"one","v":5}\n', 2, 1)


def test_explain_runs_nothing(source, tmp_path):
    sql = "SELECT sum(v), median(v) FROM e GROUP BY HOP(ts, INTERVAL 1 MINUTE, INTERVAL 1 HOUR)"
    plan = ubik("--from", source, sql, "--explain", "--checkpoint", tmp_path / "job.duckdb").stdout
    assert all(
        words in plan
        for words in ("HOP(ts, 00:01:00, 01:00:00)", "so far, of a fixed size", "count, which grows", "GROUP BY __w0")
    )
    assert not (tmp_path / "job.duckdb").exists()


@pytest.mark.parametrize(
    ("args", "code", "status"),
    every(
        5,
        [
            ([], "USAGE", 2),
            (["FROM e", "--watermark-delay", "5"], "USAGE", 2),
            (["FROM e", "--to", "out.xlsx"], "USAGE", 2),
            (["FROM e", "--from", "absent.csv"], "SOURCE_ERROR", 2),
            (["SELECT k::INTEGER FROM e"], "BAD_ROW", 1),
        ],
    ),
)
def test_an_error_is_one_line_of_json(source, args, code, status):
    done = ubik(*with_source(args, source))
    (line,) = done.stderr.splitlines()
    error = json.loads(line)["error"]
    assert (done.returncode, done.stdout, error["code"]) == (status, "", code)
    assert error["message"] and error["hint"]


def test_every_option_is_a_flag():
    flags = ubik("--help").stdout
    assert all("--" + name.replace("_", "-") in flags for name in DECLARED)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_line(source):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*UBIK, "--from", source, TOTALS, "--follow"], stdout=subprocess.DEVNULL, stderr=theirs
    ) as process:
        shown = b""
        while b"rows/s" not in shown:
            shown += os.read(ours, 1000)
        process.terminate()
    assert b"2 rows" in shown


def test_a_plain_run_imports_no_extra(source):
    script = "import sys, ubik_duck; ubik_duck.stream(*sys.argv[1:]).rows(); "
    script += "print({'pandas', 'polars', 'ray', 'confluent_kafka'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script, TOTALS, source], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("extra", "modules", "args"),
    every(
        4,
        [
            ("kafka", ["confluent_kafka"], ["--from", "kafka://127.0.0.1:1/t"]),
            ("avro", ["confluent_kafka", "fastavro"], ["--from", "kafka://127.0.0.1:1/t", "--format", "avro"]),
            ("avro", ["fastavro"], ["--to", "kafka://127.0.0.1:1/t", "--schema-registry", "http://127.0.0.1:1"]),
            ("ray", ["ray"], ["--executor", "ray"]),
        ],
    ),
)
def test_a_missing_extra_says_how_to_install_it(source, extra, modules, args):
    script = f"import sys; sys.modules |= dict.fromkeys({modules}); from ubik_duck.api.command.main import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-c", script, TOTALS, *with_source(args, source)], capture_output=True, text=True
    )
    assert f"pip install '.[{extra}]'" in json.loads(done.stderr)["error"]["hint"]
