"""From the schemas that a registry serves, as serialized descriptors or as .proto text, to a set of descriptors."""

from __future__ import annotations

import base64
import contextlib
import importlib
import importlib.util
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from ...errors import missing_extra

try:
    from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet
    from google.protobuf.message import DecodeError
except ImportError:
    raise missing_extra("protobuf", "Protobuf") from None

_IMPORT = re.compile(r"""\bimport\s*(?:public\s*|weak\s*)?["']([^"']+)["']""")
_WELL_KNOWN = re.compile(r"google/(protobuf|type)/\w+\.proto")
# A registry may spell a map's entry out, which protoc refuses. So this option, which has no effect here, stands in.
_MAP_ENTRY, _STAND_IN = re.compile(r"\boption\s+map_entry\b"), "option no_standard_descriptor_accessor"
_OF_CONFLUENT = {
    "confluent/meta.proto": "confluent_kafka.schema_registry.confluent.meta_pb2",
    "confluent/type/decimal.proto": "confluent_kafka.schema_registry.confluent.type.decimal_pb2",
}
Files = dict[str, FileDescriptorProto]  # by name, each after those that it imports


def described(schemas: Mapping[str, str]) -> bytes:
    """Return the schemas as a serialized FileDescriptorSet.

    `schemas` are by name, each after those that it imports. Raises ValueError.
    """
    files: Files = {}
    for name, text in schemas.items():
        file = _deserialized(text)
        _add_built_in(files, file.dependency if file else _IMPORT.findall(text))
        files[name] = file or _compiled(text, files)
        files[name].name = name
    return bytes(FileDescriptorSet(file=files.values()).SerializeToString())


def _deserialized(text: str) -> FileDescriptorProto | None:
    try:
        return FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
    except (ValueError, DecodeError):
        return None


def _add_built_in(files: Files, names: Iterable[str]) -> None:
    """Add those of the named files that a schema may import without a reference."""
    for name in names:
        if name not in files and (name in _OF_CONFLUENT or _WELL_KNOWN.fullmatch(name)):
            module = _OF_CONFLUENT.get(name) or name.replace("/", ".").removesuffix(".proto") + "_pb2"
            with contextlib.suppress(ImportError):  # the import is then reported as missing
                file = FileDescriptorProto.FromString(importlib.import_module(module).DESCRIPTOR.serialized_pb)
                _add_built_in(files, file.dependency)
                file.name, files[name] = name, file


def _compiled(text: str, imports: Files) -> FileDescriptorProto:
    """Compile .proto text, in a process of its own, as protoc writes its complaints to stderr."""
    if not importlib.util.find_spec("grpc_tools"):
        raise missing_extra("protobuf", "A schema in .proto text")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "__ubik.proto").write_text(_MAP_ENTRY.sub(_STAND_IN, text), encoding="utf-8")
        Path(folder, "imports").write_bytes(FileDescriptorSet(file=imports.values()).SerializeToString())
        protoc = "import sys; from grpc_tools import protoc; sys.exit(protoc.main(sys.argv))"
        arguments = ["-I.", "--descriptor_set_in=imports", "--descriptor_set_out=compiled", "__ubik.proto"]
        done = subprocess.run([sys.executable, "-c", protoc, *arguments], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise ValueError(done.stderr.replace("__ubik.proto:", "line "))
        file = FileDescriptorSet.FromString(Path(folder, "compiled").read_bytes()).file[0]
    _order_as_written(file.message_type, has_entries=bool(_MAP_ENTRY.search(text)))
    return file


def _order_as_written(messages: Iterable[DescriptorProto], *, has_entries: bool) -> None:
    """Put the entries that protoc has made for maps last, as indexes count only the messages that the text has."""
    for each in messages:
        each.nested_type.sort(key=lambda nested: nested.options.map_entry)
        if has_entries and each.options.no_standard_descriptor_accessor:
            each.options.map_entry = True
        _order_as_written(each.nested_type, has_entries=has_entries)
