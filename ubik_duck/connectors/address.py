"""The parts of an address that every connector shares. Each one reads for itself what follows its scheme."""

from __future__ import annotations

import re

from .. import disk
from ..errors import UbikError


def split_scheme(address: str) -> tuple[str, str]:
    """Return the two parts of SCHEME://REST. The scheme of a plain path is empty."""
    found = re.match(r"([\w+:]+)://", address)
    return (found[1], address[found.end() :]) if found else ("", address)


def s3_path(url: str) -> str:
    """Return the BUCKET/KEY of an s3:// address, with no slash at its end."""
    path = url.removeprefix("s3://").rstrip("/")
    if not re.fullmatch(r"[\w.-]+(/[^/]*)*", path, re.ASCII):  # it may hold a secret, so it is not repeated
        hint = "Keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and another server in AWS_ENDPOINT_URL."
        raise UbikError("USAGE", "An address on S3 is s3://BUCKET/PREFIX, with no keys.", hint)
    return path


def folder_location(kind: str, place: str) -> tuple[str, str]:
    """Return the full address of the folder in KIND://PLACE, and its path if it is on this machine."""
    scheme, _ = split_scheme(place)
    if scheme == "s3":
        return f"s3://{s3_path(place)}", ""
    if scheme:
        hint = f"Use {kind}://DIR or {kind}://s3://BUCKET/PREFIX."
        raise UbikError("USAGE", f"{kind.title()} cannot be written to {scheme}://.", hint)
    return disk.absolute(place), disk.absolute(place)
