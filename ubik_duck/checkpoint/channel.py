"""The Unix socket beside a checkpoint, on which its running job answers readers.

A reader sends one line, the name of a view. The job sends a line of JSON, with an error or with the columns and a
number of bytes, and then that many bytes of an Arrow stream. For COPY they are a checkpoint file, as the job must not
write where a reader says.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import socket
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa

from .. import disk
from ..duck.results import Results
from ..errors import UbikError
from . import access

COPY = "copy"
_ADDRESS_BYTES = 100  # systems allow 104 or 108
_NAME_BYTES = 32  # what is left of those under a temporary folder
_REQUEST_BYTES = 4096
_MOST_READERS = 128
_TICK_SECONDS = 1.0
_READER_SECONDS = 60.0  # for a reader to ask, and again to take its answer


def socket_path(checkpoint: str) -> str:
    folder, name = os.path.split(checkpoint)
    if len(os.fsencode(name)) > _NAME_BYTES:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()[:_NAME_BYTES]
    return os.path.join(folder, f"{name}.sock")


@contextlib.contextmanager
def _address(path: str) -> Iterator[str]:
    """Yield a socket's address. A path that is too long for one is reached through a link to its folder."""
    if len(os.fsencode(path)) <= _ADDRESS_BYTES:
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="") as short:
        os.symlink(os.path.dirname(path), link := os.path.join(short, "d"))
        yield os.path.join(link, os.path.basename(path))


def encode(answer: Results | UbikError) -> bytes:
    if isinstance(answer, UbikError):
        return json.dumps({"error": [answer.code, answer.message, answer.hint]}).encode() + b"\n"
    with pa.ipc.new_stream(stream := pa.BufferOutputStream(), answer.table.schema) as writer:
        writer.write_table(answer.table)
    rows = stream.getvalue()
    header = {"names": list(answer.names), "types": list(answer.types), "bytes": rows.size}
    return b"".join([json.dumps(header).encode(), b"\n", rows])


@contextlib.contextmanager
def _asking(checkpoint: str, request: str) -> Iterator[tuple[dict[str, Any], IO[bytes]]]:
    """Yield the header of the running job's answer, and the rest of it."""
    with socket.socket(socket.AF_UNIX) as peer, peer.makefile("rb") as answer:
        with _address(socket_path(checkpoint)) as address:
            peer.connect(address)
        peer.sendall(f"{request}\n".encode())
        header = json.loads(answer.readline())
        if "error" in header:
            raise UbikError(*header["error"])
        yield header, answer


def ask(checkpoint: str, view: str) -> Results | None:
    """Return the running job's answer, or None if no job listens or it went away before it had answered."""
    try:
        with _asking(checkpoint, view) as (header, answer):
            rows = answer.read(header["bytes"])
    except (OSError, ValueError):
        return None
    if len(rows) < header["bytes"]:
        return None
    return Results(pa.ipc.open_stream(rows).read_all(), header["names"], header["types"])


def fetch_copy(checkpoint: str, path: str) -> bool | None:
    """Write the running job's copy of its checkpoint to a path. Return None if it does not give all of one."""
    with (
        contextlib.suppress(ConnectionError, FileNotFoundError, ValueError),
        _asking(checkpoint, COPY) as (header, answer),
    ):
        with open(path, "wb") as file:
            shutil.copyfileobj(answer, file)
        return os.path.getsize(path) == header["bytes"] or None
    return None


class Listener:
    """Serves each reader on a thread of its own. Only the holder of the checkpoint's lock may make one."""

    def __init__(self, checkpoint: str, answer: Callable[[str], bytes | IO[bytes]], tick: Callable[[], None]) -> None:
        """`answer` takes a view's name, and gives what `encode` does, or a file. `tick` is called at least once a second."""
        self._checkpoint, self._path, self._answer, self._tick = checkpoint, socket_path(checkpoint), answer, tick
        self._places = threading.Semaphore(_MOST_READERS)
        self._allowed: tuple[int, int, int] | None = None
        self._is_closed = False
        with contextlib.suppress(FileNotFoundError):
            if stat.S_ISSOCK(os.lstat(self._path).st_mode):  # of a job that was killed
                os.unlink(self._path)
        with contextlib.ExitStack() as on_failure:
            self._socket = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            with _address(self._path) as address:
                self._socket.bind(address)
            on_failure.callback(disk.remove, self._path)
            self._follow_access()
            self._socket.listen(_MOST_READERS)
            on_failure.pop_all()
        self._socket.settimeout(_TICK_SECONDS)
        threading.Thread(target=self._accept, name="ubik-readers", daemon=True).start()

    def _follow_access(self) -> bool:
        """Let those connect who may read the checkpoint, and return whether they are others than before."""
        file = os.stat(self._checkpoint)
        if (allowed := (file.st_uid, file.st_gid, file.st_mode)) == self._allowed:
            return False
        access.follow(self._checkpoint)  # a job with nothing to commit would not notice
        os.chmod(self._path, 0)
        may_read = access.adopt_owner(self._path, file) & 0o444
        os.chmod(self._path, may_read | may_read >> 1)  # connecting counts as writing
        self._allowed = allowed
        return True

    def _accept(self) -> None:
        with self._socket:
            while not self._is_closed:
                with contextlib.suppress(OSError):
                    self._admit()
                self._tick()

    def _admit(self) -> None:
        """Take a reader's connection, or turn it away to ask again."""
        try:
            peer, _ = self._socket.accept()
        except TimeoutError:
            self._follow_access()
            return
        with peer:
            if not self._is_closed and not self._follow_access() and self._places.acquire(blocking=False):
                threading.Thread(target=self._serve, args=[peer.dup()], name="ubik-reader", daemon=True).start()

    def _serve(self, peer: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError), peer, peer.makefile("rb") as request:
                peer.settimeout(_READER_SECONDS)
                view = request.readline(_REQUEST_BYTES).decode(errors="replace").strip()
                if isinstance(answer := self._answer(view), bytes):
                    return peer.sendall(answer)
                with answer:
                    peer.sendall(json.dumps({"bytes": os.fstat(answer.fileno()).st_size}).encode() + b"\n")
                    peer.sendfile(answer)
        finally:
            self._places.release()

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as peer, _address(self._path) as address:
            peer.setblocking(False)
            peer.connect(address)  # wakes the thread that accepts
        disk.remove(self._path)
