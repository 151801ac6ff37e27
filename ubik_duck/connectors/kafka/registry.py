"""A schema registry, through Confluent's client. No call blocks for long, and no secret gets into a message."""

from __future__ import annotations

import re
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from ...errors import UbikError, describe, missing_extra
from ..retry import Unavailable
from ..secrets import Secrets
from .client import TIMEOUT

T = TypeVar("T")
_USER_INFO = re.compile(r"(?<=://)(?:(?!,\s*https?://).)*@")  # a password may have any character
_NOT_FOUND = (40401, 40402, 40403)  # a subject, a version or a schema; a wrong path has none of these codes
_CREDENTIALS = "Give schema_registry as a dict with url and basic.auth.user.info, which is USER:PASSWORD."


class Schemas(NamedTuple):
    format: str
    texts: dict[str, str]  # by name: the references, each after those that it uses, and last the schema itself


class _NotFound(Exception):
    pass


def _client_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the client's settings, with no retries and no credentials in the URL, which the HTTP client logs."""
    urls = _USER_INFO.sub("", str(given["url"]))
    if not all(re.match(r"\s*https?://", url) for url in urls.split(",")):
        raise UbikError("USAGE", "Invalid schema_registry: its url is not a URL.", "Start it with http:// or https://.")
    settings = {"timeout": TIMEOUT, "max.retries": 0, **given, "url": urls}
    if found := _USER_INFO.search(str(given["url"])):
        settings.setdefault("basic.auth.user.info", urllib.parse.unquote(found[0].removesuffix("@")))
    numbers = (name for name in settings if re.search(r"timeout|retries|^cache\.", name))  # a file has them as text
    return settings | {name: float(settings[name]) for name in numbers if str(settings[name]).isdecimal()}


class Registry:
    """A client of a schema registry. `code` is that of its errors, and one that is `Unavailable` may pass."""

    def __init__(self, settings: Mapping[str, Any], format: str, code: str) -> None:
        try:
            from confluent_kafka import schema_registry
        except ImportError:
            raise missing_extra(format, "schema_registry") from None
        self._library, self._code = schema_registry, code
        self._form = "serialized" if format == "protobuf" else None  # a registry that lacks it gives text
        own = _client_settings(settings)
        self.name = f"The schema registry {own['url']}"
        self._secrets = Secrets({name: setting for name, setting in own.items() if name != "url"})
        try:
            self._client = schema_registry.SchemaRegistryClient(own)
            return
        except (ValueError, TypeError, OSError, AttributeError) as error:
            cause = self._secrets.redact(describe(error))
        hint = "It takes the settings of Confluent's Python client. What may be a secret is shown as ***."
        raise UbikError("USAGE", f"Invalid schema_registry: {cause}.", hint)

    def schemas(self, schema_id: int | str) -> Schemas | None:
        """Return the schema with this number or GUID and those that it refers to, or None if the registry lacks any."""
        texts: dict[str, str] = {}

        def add(name: str, schema: Any) -> None:
            for each in schema.references or ():
                if each.name not in texts:
                    found = self._ask(self._client.get_version, each.subject, each.version, True, self._form)
                    add(each.name, found.schema)
            texts[name] = schema.schema_str

        if isinstance(schema_id, int) and schema_id >= 2**31:  # ids are signed, and a registry fails to parse this one
            return None
        try:
            if isinstance(schema_id, str):
                schema = self._ask(self._client.get_schema_by_guid, schema_id, self._form)
            else:
                schema = self._ask(self._client.get_schema, schema_id, None, self._form)
            add(f"schema {schema_id}", schema)
        except _NotFound:
            return None
        return Schemas((schema.schema_type or "avro").lower(), texts)

    def latest(self, subject: str) -> int | None:
        """Return the id of a subject's newest schema, if it has one."""
        try:
            return self._ask(self._client.get_latest_version, subject).schema_id
        except _NotFound:
            return None

    def register(self, subject: str, text: str) -> int:
        """Register an Avro schema, and return its id."""
        try:
            return self._ask(self._client.register_schema, subject, self._library.Schema(text, "AVRO"))
        except _NotFound:
            raise UbikError(self._code, f"{self.name} cannot make the subject {subject}.", "Check its URL.") from None

    def _ask(self, call: Callable[..., T], *args: Any) -> T:
        try:
            return call(*args)
        except Exception as error:  # the client lets through those of its HTTP, OAuth and JSON libraries
            failure = self._explained(error)
        raise failure  # out here it has no context, which might show a secret

    def _explained(self, error: Exception) -> Exception:
        status, cause = getattr(error, "http_status_code", None), self._secrets.redact(describe(error))
        if status == 404 and getattr(error, "error_code", None) in _NOT_FOUND:
            return _NotFound()
        if status in (401, 403):
            refusal = "wants a password, or another one" if status == 401 else "does not permit this"
            return UbikError(self._code, f"{self.name} {refusal}: {cause}.", _CREDENTIALS)
        if status == 409:
            hint = "Give the result the subject's columns and types, relax its compatibility, or use another topic."
            return UbikError(self._code, f"{self.name} finds the result's schema incompatible: {cause}.", hint)
        is_lasting = status < 500 and status not in (408, 429) if status else "CERTIFICATE_VERIFY" in cause
        if is_lasting:
            return UbikError(self._code, f"{self.name} cannot be used: {cause}.", "Check schema_registry.")
        return Unavailable(self._code, f"{self.name} does not answer: {cause}.", "Check its URL, and that it is up.")

    def close(self) -> None:
        self._client.__exit__()
