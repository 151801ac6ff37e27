"""A Delta table as tests see it: through deltalake, with none of our code."""

import shutil

import pyarrow as pa
import pytest


class Delta:
    """In a folder, or with `s3` under a new prefix of that server."""

    def __init__(self, path, s3=None):
        self.deltalake = pytest.importorskip("deltalake")
        self.s3, self.path = s3, s3.prefix() if s3 else path
        self.uri = f"s3://{self.path}" if s3 else str(path)
        self.settings = {"allow_http": "true"} if s3 else None
        self.to = f"delta://{self.uri}"

    def open(self, version=None):
        return self.deltalake.DeltaTable(self.uri, version, storage_options=self.settings)

    def arrow(self, version=None):
        return pa.table(self.open(version).scan())

    def polars(self):
        return pytest.importorskip("polars").read_delta(self.uri, storage_options=self.settings)

    def rows(self, version=None):
        return list(zip(*(column.to_pylist() for column in self.arrow(version).columns), strict=True))

    def ids(self):
        return sorted(number for (number,) in self.rows())

    def current(self):
        return sorted(self.rows())

    def empty(self):
        if self.s3:
            self.s3.files.delete_dir(self.path)
        else:
            shutil.rmtree(self.path)
