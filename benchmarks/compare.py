"""The working tree, with and without its scanner, in turns with another commit and with DuckDB."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import data
from .costs import IMPORT_DUCKDB, SIX_ROWS
from .measure import contend, middle, timed
from .speed import COMPARED, check, queries_to_time

WORKLOADS = (*COMPARED, "csv", "startup")


def git(*args):
    return subprocess.check_output(["git", *args], cwd=data.ROOT, text=True).strip()


def install(requirement, folder):
    """Only the package itself, so that all contenders have the same libraries."""
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, requirement], check=True
    )


def installed_commit(commit):
    full = git("rev-parse", "--verify", f"{commit}^{{commit}}")
    if not (folder := data.CACHE / f"commit-{full}").exists():
        install(f"git+{data.ROOT.as_uri()}@{full}", folder)
    return folder


def installed_tree(scratch):
    """From a copy, in which no earlier build has left files."""
    names = git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    for name in (name for name in names if (data.ROOT / name).is_file()):
        (scratch / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(data.ROOT / name, scratch / "tree" / name)
    install(scratch / "tree", scratch / "installed")
    return scratch / "installed"


def rounds(name, contenders, rows, repeats):
    """For each round, the usage of each contender and then DuckDB's."""
    if name == "startup":
        return [[*(timed(SIX_ROWS, **each) for each in contenders), timed(IMPORT_DUCKDB)] for _ in range(5 * repeats)]
    name, source = ("tumble", data.orders(rows, "csv")) if name == "csv" else (name, data.orders(rows))
    check(name, source, source, variables=contenders[0])
    streaming, one_shot = queries_to_time(name)
    return [
        [*(contend("ubik-duck", source, streaming, each) for each in contenders), contend("duckdb", source, one_shot)]
        for _ in range(repeats)
    ]


def compare(commit, names, rows, repeats):
    if unknown := set(names) - set(WORKLOADS):
        raise SystemExit(f"There is no workload {unknown.pop()}. There are {', '.join(WORKLOADS)}.")
    with tempfile.TemporaryDirectory(dir=data.CACHE) as scratch:
        tree, other = {"PYTHONPATH": str(installed_tree(Path(scratch)))}, {"PYTHONPATH": str(installed_commit(commit))}
        print(
            f"| Workload | This tree | With no scanner | {commit} | DuckDB | Over DuckDB | Over {commit} | The same with no scanner |"
        )
        print("|---" * 8 + "|")
        for name in names or WORKLOADS:
            found = rounds(name, [tree, tree | {"UBIK_NO_SCANNER": "1"}, other], rows, repeats)
            ours, bare, theirs, duck = usages = [middle(each) for each in zip(*found, strict=True)]
            cells = [f"{usage.seconds:.2f} s, {usage.megabytes:.0f} MB" for usage in usages]
            cells += [f"{one.seconds / by.seconds:.2f}x" for one, by in ((ours, duck), (ours, theirs), (bare, theirs))]
            print("|", " | ".join([name, *cells]), "|", flush=True)
