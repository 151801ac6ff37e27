"""A stand-in for S3 on loopback, for what AWS does and SeaweedFS does not: keys with //, archives and any ETag."""

import hashlib
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote


@dataclass
class Stored:
    data: bytes
    etag: str
    error: tuple[int, str] | None  # the answer to a GET


class MemoryS3(ThreadingHTTPServer):
    """It has one bucket, whatever its name, and checks no signature."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.bytes_sent = {}, 0
        self.environment = {
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "hunter2",
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def put(self, key, data, etag=None, error=None):
        self.objects[key] = Stored(data, f'"{etag or hashlib.md5(data).hexdigest()}"', error)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        if query:
            return self._list(parse_qs(query).get("prefix", [""])[0])
        stored = self.server.objects.get(unquote(path[1:].partition("/")[2]))
        if not stored or stored.error:
            status, code = stored.error if stored else (404, "NoSuchKey")
            return self._answer(status, f"<Error><Code>{code}</Code><Message>hunter2</Message></Error>".encode())
        first, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{len(stored.data)}")))
        data = stored.data[first : last + 1]
        self.server.bytes_sent += len(data)
        extent = f"bytes {first}-{first + len(data) - 1}/{len(stored.data)}"
        return self._answer(
            206 if "Range" in self.headers else 200, data, {"ETag": stored.etag, "Content-Range": extent}
        )

    def do_HEAD(self):
        stored = self.server.objects.get(unquote(self.path[1:].partition("/")[2]))
        self._answer(200, stored.data, {"ETag": stored.etag}) if stored else self._answer(404, b"")

    def _list(self, prefix):
        entries = "".join(
            f"<Contents><Key>{quote(key)}</Key><Size>{len(each.data)}</Size><ETag>{each.etag}</ETag></Contents>"
            for key, each in sorted(self.server.objects.items())
            if key.startswith(prefix)
        )
        self._answer(200, f"<ListBucketResult><EncodingType>url</EncodingType>{entries}</ListBucketResult>".encode())

    def _answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
