"""Reads the SQL cases that sql/cases/README.md describes."""

import json
import re
from dataclasses import dataclass, replace

import pyarrow as pa

import ubik_duck

from . import ROOT, append, assert_close, in_any_order, refusal, rows_of

FOLDER = ROOT / "sql" / "cases"
_DIRECTIVES = {
    "suite", "options", "seeds", "same as", "result", "error", "input", "source", "stats", "states", "unordered",
    "late rows count where", "note",
}  # fmt: skip
# What a word in braces is for the stream, and for DuckDB
_WORDS = {
    "{tie}": ("", ", id"),
    "{arrival}": ("", " ORDER BY id"),
    "{order}": ("", " ORDER BY a.id, b.id"),
    "{by side}": ("", " ORDER BY side, id"),
    "{part}": ("", ", part"),
    "{minute}": ("TUMBLE(ts, INTERVAL 1 MINUTE)", "time_bucket(INTERVAL 1 MINUTE, ts)"),
}


def spellings(text):
    """Return a query as the stream runs it, and as DuckDB does."""
    return tuple(re.sub(r"\{[a-z ]+\}", lambda word, side=side: _WORDS[word[0]][side], text) for side in (0, 1))


@dataclass(frozen=True)
class Case:
    file: str
    title: str
    text: str  # the query, with its words in braces
    directives: dict[str, list[str]]  # each one's values, in order
    options: dict  # those of one run, as is the seed
    seed: str = "0"

    def get(self, directive, default=None):
        return self.directives.get(directive, [default])[0]

    @property
    def sql(self):
        return spellings(self.text)[0]

    @property
    def oracle(self):
        return spellings(self.get("same as", self.text))[1]

    @property
    def one_line(self):
        """The query with its white space folded, so that wrapping it does not change the rows that it seeds."""
        return " ".join(self.text.split())

    @property
    def result(self):
        return [json.loads(line) for line in self.get("result").splitlines()]

    @property
    def error(self):
        """The code, and some words of the message."""
        code, _, words = self.get("error").partition(" ")
        return code, words

    def runs(self):
        """Return a copy for each of its seeds and each of its sets of options."""
        options = self.directives.get("options", ["{}"])
        seeds = self.get("seeds", "0").split()
        return [replace(self, seed=seed, options=json.loads(each)) for seed in seeds for each in options]

    def assert_refused(self, function, *args, **kwargs):
        code, words = self.error
        assert words in str(refusal(code, function, *args, **kwargs))


def read_cases(path):
    header, *blocks = re.split(r"^-- # ", path.read_text(), flags=re.MULTILINE)
    _, defaults = _parse(header)
    for block in blocks:
        title, body = block.split("\n", 1)
        text, directives = _parse(body)
        yield Case(f"{path.parent.name}/{path.stem}", title, text, defaults | directives, {})


def _parse(block):
    """Return the query and the directives of a case, or of a file's header."""
    query, directives = [], {}
    sql = rows = query  # where the next line of each kind belongs
    for line in block.splitlines():
        if found := re.fullmatch(r"-- ([a-z][a-z ]*):(?: (.*))?", line):
            assert found[1] in _DIRECTIVES, f"no such directive: {line}"
            directives.setdefault(found[1], []).append(rows := [found[2]] if found[2] else [])
            sql = rows if found[1] == "same as" else sql
        elif line.startswith("-- {"):
            rows.append(line.removeprefix("-- "))
        elif not line.startswith("--"):
            sql.append(line)
    return _joined(query), {name: list(map(_joined, values)) for name, values in directives.items()}


def _joined(lines):
    return "\n".join(lines).strip()


def stream_with_restart(sql, lines, folder, cut, **options):
    """Return the results of a run that stops after `cut` lines, and of the run that resumes it."""
    source = append(folder / "events.ndjson", lines[:cut])
    options["checkpoint"] = folder / "job.duckdb"
    first = ubik_duck.stream(sql, source, flush=False, **options).arrow()
    append(source, lines[cut:])
    return pa.concat_tables([first, ubik_duck.stream(sql, source, **options).arrow()])


def assert_same_result(got, con, oracle_sql):
    expected = con.sql(oracle_sql).to_arrow_table()
    assert got.schema == expected.schema
    outer = re.sub(r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)", "", oracle_sql)
    arrange = list if "ORDER BY" in outer else in_any_order
    assert_close(arrange(rows_of(got)), arrange(rows_of(expected)), oracle_sql)
