"""From a path to a `ModelProto`. For a file that is cut short, says where."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto

from sdfg_opt.errors import FormatError
from sdfg_opt.onnx_files.limits import DEEPEST_NESTING
from sdfg_opt.onnx_files.protos import label

_LARGEST_MESSAGE = 2**31
_VARINT, _BYTES = 0, 2


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    return 0, len(data)


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, bool]]:
    """The number and the bytes of each nested message, and whether those are complete."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        value, at = _varint(data, at)
        if key & 7 == _BYTES:
            yield key >> 3, data[at : at + value], at + value <= len(data)
            at += value
        elif key & 7 != _VARINT:
            return


def _damage(data: bytes) -> str:
    if data.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull`."
    if data.startswith(b"PK"):
        return "it is a ZIP archive, as a PyTorch checkpoint is. Export the model with torch.onnx.export."
    for number, graph, whole in _fields(memoryview(data)):
        if number != ModelProto.GRAPH_FIELD_NUMBER or whole:
            continue
        last, place = None, "after"
        for part, message, complete in _fields(graph):
            if part == GraphProto.NODE_FIELD_NUMBER and complete:
                last = message
            elif not complete:
                places = {GraphProto.NODE_FIELD_NUMBER: "the node", GraphProto.INITIALIZER_FIELD_NUMBER: "the weights"}
                place = f"inside {places.get(part, 'the declarations')} after"
        try:
            where = (
                "before its first node is complete"
                if last is None
                else f"{place} {label(NodeProto.FromString(bytes(last)))}"
            )
        except DecodeError:
            break
        return f"it is truncated, and ends {where}. Fetch or export it again."
    return (
        f"it is truncated, damaged, nested deeper than {DEEPEST_NESTING} graphs, or no ONNX model. "
        "Fetch or export it again."
    )


def _parsed(data: bytes, name: str) -> ModelProto:
    try:
        return ModelProto.FromString(data)
    except DecodeError:
        raise FormatError(f"Cannot read {name}: {_damage(data)}") from None


def read_model(source: Any) -> tuple[ModelProto, list[Path]]:
    """A model that we may edit, and the folders in which its external data may lie."""
    if isinstance(source, ModelProto):
        model = ModelProto()
        model.CopyFrom(source)
        return model, []
    if isinstance(source, bytes | bytearray):
        return _parsed(bytes(source), "the ONNX model"), []
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"An ONNX model is a path, an onnx.ModelProto or its bytes, not a {type(source).__name__}.")
    path = Path(source)
    if path.stat().st_size > _LARGEST_MESSAGE:
        raise FormatError(f"Cannot read {path}: an ONNX file has at most 2 GiB. Save it with external data.")
    return _parsed(path.read_bytes(), str(path)), [path.absolute().parent.resolve(), path.resolve().parent]
