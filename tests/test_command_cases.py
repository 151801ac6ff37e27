"""Cases of files, a command and its output, from tests/cases."""

import base64
import json

import pytest
from support import CASES, assert_close, ubik

ALL = json.loads((CASES / "queries.json").read_text())


def flags(options):
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, bool):
            yield flag if value else flag.replace("--", "--no-")
        else:
            yield from (flag, json.dumps(value) if isinstance(value, dict) else value)


def write(folder, step):
    files = {name: text.encode() for name, text in step.get("files", {}).items()}
    for name, data in (
        files | {name: base64.b64decode(text) for name, text in step.get("files_base64", {}).items()}
    ).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.mark.parametrize("case", ALL, ids=lambda case: case["name"])
def test_case(case, tmp_path):
    write(tmp_path, case)
    done = ubik("--from", case["source"], case["sql"], *flags(case.get("options", {})), cwd=tmp_path)
    if case["expect"] is None:
        assert done.returncode and case["or_message"] in done.stderr
    elif case.get("or_message", "\0") not in done.stderr:
        assert (done.returncode, done.stderr) == (0, "")
        assert_close([json.loads(line) for line in done.stdout.splitlines()], case["expect"])
