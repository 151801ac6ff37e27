"""Requests to S3, set up by AWS's usual variables, and what their failures mean."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...errors import UbikError, describe
from ..retry import Unavailable

_PASSING = frozenset({"RequestTimeout", "NoSuchUpload", "ConditionalRequestConflict", "OperationAborted"})
_BAD_TOKEN = frozenset({"ExpiredToken", "InvalidToken", "TokenRefreshRequired"})
_SETTINGS = "Check the address, AWS_REGION and AWS_ENDPOINT_URL."
_RIGHTS = (
    "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. "
    "A source needs s3:ListBucket and s3:GetObject, and a sink also s3:PutObject and, for Delta Lake, s3:DeleteObject."
)


class ObjectVersion(NamedTuple):
    """One version of an object."""

    path: str
    size: int
    etag: str

    @property
    def url(self) -> str:
        return f"s3://{self.path}"


class Archived(UbikError):
    """An object is in a storage class, such as GLACIER, from which it must be restored before it can be read."""


def other_endpoint() -> str | None:
    """Return the URL of a server that takes the place of AWS's."""
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def _connect() -> Any:
    """Return a client of boto3, which finds the credentials itself. With none, it can read public buckets."""
    import boto3
    import botocore.config

    session, endpoint = boto3.Session(region_name=os.environ.get("AWS_REGION") or None), other_endpoint()
    config = botocore.config.Config(
        signature_version="s3v4" if session.get_credentials() else botocore.UNSIGNED,
        connect_timeout=3,
        read_timeout=10,
        retries={"mode": "standard", "total_max_attempts": 2},  # a longer outage is the caller's to wait out
        request_checksum_calculation="when_required",  # not every server takes the newer checksums
        response_checksum_validation="when_required",
    )
    if endpoint and "://" not in endpoint:
        endpoint = f"https://{endpoint}"
    return session.client("s3", endpoint_url=endpoint or None, config=config)


def _named(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}


def unavailable(error_code: str, path: str, cause: str) -> Unavailable:
    return Unavailable(error_code, f"s3://{path} cannot be reached ({cause}).", _SETTINGS)


def failure(error_code: str, path: str, status: int, code: str) -> UbikError:
    """Return the error for a server's answer. Its own words are left out, as they may repeat a session token."""
    answer = f"{status} {code}" if code not in ("", str(status)) else str(status)
    if (status >= 500 and status != 501) or status in (408, 429) or code in _PASSING:
        return unavailable(error_code, path, answer)
    if code == "NoSuchBucket":
        return UbikError(error_code, f"There is no bucket {path.partition('/')[0]}.", f"Create it. {_SETTINGS}")
    if code == "InvalidObjectState":
        return Archived(error_code, f"s3://{path} is archived, and cannot be read.", "Restore it, and run again.")
    if status in (401, 403) or code in _BAD_TOKEN:
        return UbikError(error_code, f"Access to s3://{path} is denied ({answer}).", _RIGHTS)
    hint = f"{_SETTINGS} Delta Lake needs a server with conditional puts." if status == 501 else _SETTINGS
    return UbikError(error_code, f"A request for s3://{path} failed ({answer}).", hint)


class Client:
    """Requests to S3, for paths of the form BUCKET/KEY.

    A request raises `Unavailable` if it may succeed later, FileNotFoundError if the object is not there, and else an
    error with the given code.
    """

    def __init__(self, code: str) -> None:
        self._code = code

    @functools.cached_property
    def _s3(self) -> Any:
        try:
            return _connect()
        except ValueError:  # its text has the URL, which may hold a password
            raise UbikError(self._code, "The endpoint for S3 is not a valid URL.", _SETTINGS) from None

    @contextlib.contextmanager
    def _asking_for(self, path: str) -> Iterator[None]:
        from botocore import exceptions

        try:
            yield
        except exceptions.ClientError as error:
            status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code", "")
            if status in (404, 416) and code != "NoSuchBucket":
                raise FileNotFoundError(f"s3://{path} is gone") from None
            if status == 412:
                raise FileExistsError(f"s3://{path} is there already") from None
            raise failure(self._code, path, status, code) from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError) as error:
            raise unavailable(self._code, path, type(error).__name__) from None
        except exceptions.BotoCoreError as error:
            raise UbikError(self._code, f"A request for s3://{path} failed: {describe(error)}", _RIGHTS) from None

    def _pages(self, folder: str, *, recursive: bool) -> list[dict[str, Any]]:
        bucket, _, prefix = f"{folder}/".partition("/")
        depth = {} if recursive else {"Delimiter": "/"}
        with contextlib.suppress(FileNotFoundError), self._asking_for(folder):
            return list(self._s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, **depth))
        return []

    def objects_under(self, folder: str, *, recursive: bool = True) -> list[ObjectVersion]:
        return [
            ObjectVersion(f"{folder.partition('/')[0]}/{each['Key']}", each["Size"], each.get("ETag", ""))
            for page in self._pages(folder, recursive=recursive)
            for each in page.get("Contents", ())
            if not each["Key"].endswith("/")
        ]

    def names_in(self, folder: str) -> list[str]:
        """Return the names of the objects and folders that are directly within a folder."""
        pages = self._pages(folder, recursive=False)
        keys = [each["Key"] for page in pages for each in page.get("Contents", ())]
        keys += [each["Prefix"].removesuffix("/") for page in pages for each in page.get("CommonPrefixes", ())]
        return [name for key in keys if (name := key.rpartition("/")[2])]

    def find(self, path: str) -> ObjectVersion | None:
        if "/" not in path:
            return None
        with contextlib.suppress(FileNotFoundError), self._asking_for(path):
            answer = self._s3.head_object(**_named(path))
            return ObjectVersion(path, answer["ContentLength"], answer.get("ETag", ""))
        return None

    def get(self, path: str) -> bytes:
        with self._asking_for(path):
            return bytes(self._s3.get_object(**_named(path))["Body"].read())

    def read(self, path: str, offset: int, size: int) -> tuple[bytes, ObjectVersion]:
        """Return a range of an object's bytes, and the version that they are of."""
        with self._asking_for(path):
            answer = self._s3.get_object(**_named(path), Range=f"bytes={offset}-{offset + size - 1}")
            data = answer["Body"].read()
        if "ContentRange" not in answer:  # a server may send the whole
            return data[offset : offset + size], ObjectVersion(path, len(data), answer.get("ETag", ""))
        return data, ObjectVersion(path, int(answer["ContentRange"].rpartition("/")[2]), answer.get("ETag", ""))

    def put(self, path: str, data: bytes) -> None:
        """Store an object whole or not at all, in parts if it is large."""
        from boto3.s3.transfer import TransferConfig

        with self._asking_for(path):
            self._s3.upload_fileobj(io.BytesIO(data), **_named(path), Config=TransferConfig(use_threads=False))

    def put_new(self, path: str, data: bytes) -> None:
        """Store an object, or raise FileExistsError if its key is taken."""
        with self._asking_for(path):
            self._s3.put_object(**_named(path), Body=data, IfNoneMatch="*")

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._asking_for(path):
            self._s3.delete_object(**_named(path))
