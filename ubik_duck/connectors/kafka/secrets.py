"""Takes what may be a secret out of librdkafka's messages, which quote the settings that it refuses."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile("password|passphrase|secret|key|token|jaas|username|oauthbearer.config|pem")
_USUAL_NAME = re.compile(
    r"(auto|batch|bootstrap|client|compression|enable|fetch|group|linger|max|message|metadata|queue|request|sasl"
    r"|security|session|socket|ssl|transaction)(\.[a-z0-9]+)+"
)
_PLAIN_VALUE = re.compile(r"[\w./-]*")
_WORD = re.compile(r"""[^\s"'`,;=:()]+""")
_TELLING_LENGTH = 8  # a long value is quoted only in part


def _suspects(config: Mapping[str, Any]) -> Iterator[str]:
    """In a malformed file, a secret can end up as a name, or in the value of another setting."""
    for name, setting in config.items():
        if not _USUAL_NAME.fullmatch(str(name)):
            yield str(name)
        if _SECRET_NAME.search(str(name)) or not _PLAIN_VALUE.fullmatch(str(setting)):
            yield str(setting)


def redacted(text: str, config: Mapping[str, Any]) -> str:
    suspects = sorted(filter(None, _suspects(config)), key=len, reverse=True)
    for suspect in suspects:
        text = re.sub(rf"(?<!\w){re.escape(suspect)}(?!\w)", "***", text)

    pieces = {piece for suspect in suspects for piece in _WORD.findall(suspect)}

    def is_quoted(word: str) -> bool:
        return word in pieces or (len(word) >= _TELLING_LENGTH and any(piece.startswith(word) for piece in pieces))

    return _WORD.sub(lambda word: "***" if is_quoted(word[0]) else word[0], text)
