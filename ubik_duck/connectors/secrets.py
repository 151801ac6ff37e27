"""Keeps secrets out of messages, including those of client libraries, which quote the settings that they refuse."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

_URL_PASSWORD = re.compile(r"(://[^:/@\s]*:(?!\d+/))\S+(?=@)|([?&](?:ssl)?password=)[^&\s]+")
_SECRET_SETTING = re.compile("password|passphrase|secret|key|token|jaas|username|oauthbearer.config|pem")
_USUAL_SETTING = re.compile(
    r"(auto|batch|bootstrap|client|compression|enable|fetch|group|linger|max|message|metadata|queue|request|sasl"
    r"|security|session|socket|ssl|transaction)(\.[a-z0-9]+)+"
)
_PLAIN_VALUE = re.compile(r"[\w./-]*")
_WORD = re.compile(r"""[^\s"'`,;=:()]+""")
_TELLING_LENGTH = 8  # a long value is quoted only in part


class Secrets:
    """What no message may show: the password of any URL, secret variables, and the suspect parts of a client's settings."""

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        self._variables: dict[str, str] = {}  # their names, by each way in which a message may spell a value
        self._suspects = sorted(filter(None, _suspects(settings or {})), key=len, reverse=True)
        self._pieces = {piece for suspect in self._suspects for piece in _WORD.findall(suspect)}

    def add(self, name: str, value: str) -> None:
        """Add the value of an environment variable, which messages then show as ${NAME}."""
        spellings = (value, repr(value)[1:-1], value.replace("'", "''"), " ".join(value.split()))
        self._variables |= dict.fromkeys(filter(None, spellings), name)

    def redact(self, text: str) -> str:
        if values := "|".join(map(re.escape, sorted(self._variables, key=len, reverse=True))):
            text = re.sub(values, lambda found: f"${{{self._variables[found[0]]}}}", text)
        for suspect in self._suspects:
            text = re.sub(rf"(?<!\w){re.escape(suspect)}(?!\w)", "***", text)
        text = _WORD.sub(lambda word: "***" if self._is_piece(word[0]) else word[0], text)
        return _URL_PASSWORD.sub(r"\1\2***", text)  # as in a message about an address after a mistyped flag

    def _is_piece(self, word: str) -> bool:
        is_telling = len(word) >= _TELLING_LENGTH
        return word in self._pieces or (is_telling and any(piece.startswith(word) for piece in self._pieces))


def _suspects(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield what may be a secret. In a malformed file, one can end up as a name, or in the value of another setting."""
    for name, setting in settings.items():
        if not _USUAL_SETTING.fullmatch(str(name)):
            yield str(name)
        if _SECRET_SETTING.search(str(name)) or not _PLAIN_VALUE.fullmatch(str(setting)):
            yield str(setting)


def may_hold_password(address: str) -> bool:
    """Return whether an address, which may be malformed, must not be quoted at all."""
    return bool(re.search(r":.*@|password\W*=", re.sub(r"^[\w+]+://", "", address), re.IGNORECASE | re.DOTALL))
