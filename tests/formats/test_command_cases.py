"""Files as people leave them, and what the command prints for them: the cases in tests/cases."""

import base64
import json
import shutil

import pytest
from support import CASES, assert_close, every, flags, ubik

ALL = [case for name in ("files.json", "readers.json") for case in json.loads((CASES / name).read_text())]


def write(folder, step):
    files = {name: text.encode() for name, text in step.get("files", {}).items()}
    for name, data in (
        files | {name: base64.b64decode(text) for name, text in step.get("files_base64", {}).items()}
    ).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def change(folder, action, name, other=None):
    if action == "remove":
        (folder / name).unlink()
    elif action == "copy":
        shutil.copy(folder / name, folder / other)
    else:
        with open(folder / name, {"append": "a", "write": "w"}[action]) as file:
            file.write(other)


@pytest.mark.parametrize("case", every(11, ALL), ids=lambda case: case["name"])
def test_case(case, tmp_path):
    write(tmp_path, case)
    runs = []
    for step in [[], *case.get("then", [])]:
        for action in step:
            change(tmp_path, *action)
        runs.append(ubik("--from", case["source"], case["sql"], *flags(case.get("options", {})), cwd=tmp_path))
    failed, said = any(done.returncode for done in runs), "".join(done.stderr for done in runs)
    if case["expect"] is None:
        assert failed and case["or_message"] in said
    elif case.get("or_message", "\0") not in said:
        assert not failed, said
        assert case["warns"] in said if "warns" in case else not said
        assert_close([json.loads(line) for done in runs for line in done.stdout.splitlines()], case["expect"])
