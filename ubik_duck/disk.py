"""Putting files on disk so that a power cut leaves them whole or absent."""

from __future__ import annotations

import os


def sync(path: str) -> None:
    """A file's bytes, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(temporary: str, path: str) -> None:
    sync(temporary)
    os.replace(temporary, path)
    sync(os.path.dirname(path))


def make_folder(path: str) -> None:
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        sync(os.path.dirname(path))
