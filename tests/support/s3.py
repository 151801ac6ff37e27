"""The Parquet sinks that have partitions or are on S3, as the sinks' contract sees them."""

import shutil
import tempfile
from pathlib import Path

import duckdb
from pyarrow import fs

from support import folded, query


class PartitionedParquet:
    def __init__(self, path):
        self.path, self.to = path, f"parquet://{path}"

    def files(self):
        return sorted(str(file.relative_to(self.path)) for file in self.path.rglob("*.parquet"))

    def read(self, select="*", types=""):
        files = f"read_parquet('{self.path}/**/*.parquet', hive_partitioning = true {types})"
        return query(duckdb.connect(), f"SELECT {select} FROM {files}") if self.files() else []

    def remove(self, file):
        (self.path / file).unlink()


class ParquetOnS3:
    def __init__(self, s3, prefix=None):
        self.s3, self.prefix = s3, prefix or s3.prefix()
        self.to = f"parquet://s3://{self.prefix}"

    def files(self):
        listed = self.s3.files.get_file_info(fs.FileSelector(self.prefix, recursive=True, allow_not_found=True))
        return sorted(info.path.removeprefix(f"{self.prefix}/") for info in listed if info.is_file)

    def read(self, select="*", types=""):
        with tempfile.TemporaryDirectory() as copy:
            for file in self.files():
                (path := Path(copy, file)).parent.mkdir(parents=True, exist_ok=True)
                with self.s3.files.open_input_file(f"{self.prefix}/{file}") as stored, open(path, "wb") as local:
                    shutil.copyfileobj(stored, local)
            return PartitionedParquet(Path(copy)).read(select, types)

    def remove(self, file):
        self.s3.files.delete_file(f"{self.prefix}/{file}")

    def ids(self):
        return [number for (number,) in self.read("id")]

    def empty(self):
        for file in self.files():
            self.remove(file)

    def current(self):
        return folded(self.read())
