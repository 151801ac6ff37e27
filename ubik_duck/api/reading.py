"""Reading a checkpoint: through its job while that runs, and else from the file."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from typing import TypeVar

from ..checkpoint import channel, migrate
from ..checkpoint.lock import is_held
from ..checkpoint.store import Store
from ..duck.results import Results
from ..errors import UbikError
from ..options import Options
from ..runtime.views import Views

T = TypeVar("T")
_RETRY_SECONDS = 0.02
_JOB_SECONDS = 60.0  # for a job to start or to stop
_CONNECTION_SECONDS = 2.0  # for another connection to let go of a file


def read_view(checkpoint: str, view: str) -> Results:
    """Return one of a checkpoint's `Views`."""
    return from_file_or_job(checkpoint, lambda path: _from_file(path, view), lambda path: channel.ask(path, view))


def from_file_or_job(
    checkpoint: str | os.PathLike[str], from_file: Callable[[str], T], from_job: Callable[[str], T | None]
) -> T:
    """Return what one of two functions makes of a checkpoint's path. The job's gives None if that does not answer."""
    path = os.path.realpath(os.path.expanduser(checkpoint))
    began = job_seen_at = time.monotonic()
    while True:
        try:
            if not is_held(path):
                return from_file(path)
            if (answer := from_job(path)) is not None:
                return answer
        except UbikError as error:
            if error.code != "STATE_LOCKED" or time.monotonic() > job_seen_at + _CONNECTION_SECONDS:
                raise
        else:
            job_seen_at = time.monotonic()
            _check_worth_waiting(path, job_seen_at - began)
        time.sleep(_RETRY_SECONDS)


def _from_file(path: str, view: str) -> Results:
    with contextlib.closing(Store(path, Options())) as store:
        store.read(migrate.upgrade)
        return Views().read(store, view)


def _check_worth_waiting(path: str, waited: float) -> None:
    if os.path.exists(path) and not os.access(path, os.R_OK, effective_ids=True):
        message = f"The checkpoint {path} cannot be read: permission denied."
        raise UbikError("CHECKPOINT_READ_FAILED", message, "Ask its owner for permission to read that file.")
    if waited > _JOB_SECONDS:
        message = f"The job that has the checkpoint {path} does not answer on {channel.socket_path(path)}."
        raise UbikError("STATE_LOCKED", message, "It may still be starting. A reader must be on the job's machine.")
