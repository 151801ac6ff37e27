"""Opens a checkpoint of any format version in the terms of the present one. Nothing else knows of an older version.

An older version's records are upgraded as they are read, and its tables are described by planning its own query. The
first commit then stores those records, so a kill leaves the file wholly in one version or the other.
"""

from __future__ import annotations

from ..identity import Job
from ..journal import Journal
from ..progress import Progress
from ..records import FORMAT_VERSION, Record, Records
from ..store import Store
from .records import upgrade

__all__ = ["describe", "published", "read", "upgrade"]


def read(store: Store, *, verify: bool = False) -> None:
    """Open a checkpoint for reading, ready for a plan to find its state."""
    store.read(upgrade, verify=verify)
    describe(store)


def describe(store: Store) -> None:
    """Give the steps and the tables of an older version their ids, unless they have them."""
    if store.version < FORMAT_VERSION and not store.job.steps:
        from . import state

        store.redescribe(*state.described(store))


def published(status: Record, pages: list[str]) -> tuple[Job, Progress]:
    """Return the job and the progress in the lock file of a running job, which may be an older release's."""
    records = Records(status["job"], status["progress"], [])
    if (version := status.get("records", 2 if "version" in status else 1)) < FORMAT_VERSION:
        records = upgrade(version, records, {})
    return Job.from_record(records.job), Journal.of(pages).completed(Progress.from_record(records.progress))
