"""A PostgreSQL address means what it does to libpq, and never gives its password away. No server is asked."""

import importlib.util
import traceback

import pytest
from support import append, refusal, ubik

import ubik_duck
from ubik_duck.api.job_file import read_job
from ubik_duck.connectors.schemes import parse_target
from ubik_duck.connectors.secrets import Secrets


@pytest.mark.parametrize(
    "address",
    [
        "postgresql://u:hunter2@h:5/db?sslmode=require",
        "postgres://u%40x:hunter2%2F:#+@[::1]:5,h2,h3:7/d%20b?password=hunter2+%26",
        "postgresql://%2Fvar%2Frun/db?user=u&options=-c%20a%3Db",
        "postgresql:///db?host=/var/run&port=5&sslpassword=hunter2",
        "postgresql://?service=s",
    ],
)
def test_an_address_is_read_as_libpq_reads_it(address):
    conninfo = pytest.importorskip("psycopg.conninfo")
    target = parse_target(f'{address}&table=Sales."A.b%26"')
    assert target.parameters == conninfo.conninfo_to_dict(address)
    assert (target.schema, target.table) == ("sales", "A.b&")
    assert "hunter2" not in repr(target) and parse_target(target.name).name == target.name


@pytest.mark.parametrize(
    "to",
    [
        "postgresql://u:hunter2@h/db",
        "postgresql://u:hunter2/db?table=t",
        "postgresql://u:hunter2/x@h/db?table=t",
        "postgresql://u:1/hunter2@h/db?table=t",
        "postgresql://u:1?hunter2@h/db?table=t",
        "postgresql://u:x@hunter2/y@h/db?table=t",
        "postgresql://u:hunter2%@h/db?table=t",
        "postgresql://u:hunter2%00@h/db?table=t",
        "postgresql://u:hunter2@[h/db?table=t",
        "postgresql://h/db?table=t&password=x&hunter2",
        "postgresql://h/db?table=t&password=x&hunter2=y",
        "postgresql://h/db?table=t&pasword=hunter2",
        "postgresql://h/db?table=t?password=hunter2",
        "postgresql://h/db;password=hunter2?table=t",
        "postgresql:/u:hunter2@h/db?table=t",
        "postgresql+psycopg://u:hunter2@h/db?table=t.csv",
        "jdbc:postgresql://h/db?password=hunter2",
        " postgresql://u:hunter2@h/db?table=t",
        "host=h password=hunter2",
    ],
)
def test_a_malformed_address_is_not_quoted(to):
    error = refusal("USAGE", ubik_duck.stream, "FROM e", [{"k": 1}], to=to)
    assert "hunter2" not in "".join(traceback.format_exception(error))


@pytest.mark.long
@pytest.mark.parametrize("flag", ["--too", "--from", "--threads"])
def test_the_command_hides_the_password_of_a_misplaced_address(tmp_path, flag):
    source = append(tmp_path / "e.ndjson", [{"k": 1}])
    done = ubik("--from", source, "FROM e", flag, "postgresql://u:hunter2@h/db?table=t&password=hunter2")
    assert done.returncode == 2 and "hunter2" not in done.stderr


def test_the_ledger_is_no_sink():
    assert "record their deliveries" in refusal("USAGE", parse_target, "postgresql://h/db?table=s.ubik_staged").message


def test_a_missing_extra_is_named(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "psycopg" else find(name))
    error = refusal("USAGE", ubik_duck.stream, "FROM e", [{"k": 1}], to="postgresql://h/db?table=t")
    assert "[postgres]" in error.hint


@pytest.fixture
def read(tmp_path, monkeypatch):
    def settings(text):
        (tmp_path / "job.toml").write_text(f'checkpoint = "j"\n{text}')
        return read_job(str(tmp_path / "job.toml"), {}, Secrets())

    monkeypatch.setenv("A_SECRET", "a/b@c&d%")
    monkeypatch.setenv("NAME", "n")
    return settings


@pytest.mark.parametrize("to", ["${NAME}:${A_SECRET}@${NAME}/db?table=t", "h/db?password=${A_SECRET}&table=${NAME}"])
def test_a_job_file_may_have_a_secret_as_the_password(read, to):
    assert parse_target(read(f'to = "postgresql://{to}"')["to"]).parameters["password"] == "a/b@c&d%"


@pytest.mark.parametrize(
    "to", ["${A_SECRET}@h/db?table=t", "h:${A_SECRET}/db?table=t", "u:p@h/db?password=p&table=${A_SECRET}"]
)
def test_a_job_file_may_have_no_secret_in_the_rest_of_the_address(read, to):
    assert "looks like a secret" in refusal("USAGE", read, f'to = "postgresql://{to}"').message


def test_a_job_file_may_have_a_secret_for_the_registry_and_its_file_is_nearby(read, tmp_path):
    assert read('[schema_registry]\nurl = "${A_SECRET}"')["schema_registry"] == {"url": "a/b@c&d%"}
    assert read('[streams.a]\nschema_registry = "r.json"')["streams"]["a"]["schema_registry"] == f"{tmp_path}/r.json"
    for kept in ("https://u:p@h", '{"url": "http://h"}'):
        assert read(f"schema_registry = '{kept}'")["schema_registry"] == kept
