"""Reads the tensors of a model, from the model itself or from files beside it."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from sdfg_opt.errors import FormatError
from sdfg_opt.onnx_files.limits import check_table
from sdfg_opt.onnx_files.protos import quoted


def _external_bytes(tensor: TensorProto, folders: Sequence[Path]) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if not folders:
        raise ValueError(f"its data is in the file {quoted(location)}, so pass the model's path and not a ModelProto")
    # Links are followed before the check. A download cache links a model and its data into one folder.
    path = (folders[0] / location).resolve()
    if Path(location).is_absolute() or not any(path.is_relative_to(folder) for folder in folders):
        raise ValueError(f"its data is in {quoted(location)}, which is not a relative path inside the model's folder")
    if not path.is_file():
        raise ValueError(f"its data is in the file {quoted(location)}, which is missing from {folders[0]}")
    offset, size = int(entries.get("offset", 0)), path.stat().st_size
    # Types of less than a byte take less than this.
    most = math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    length = int(entries.get("length", min(most, max(size - offset, 0))))
    if min(offset, length) < 0 or offset + length > size or length > most:
        raise ValueError(
            f"it takes {length:,} bytes from offset {offset:,} of {quoted(location)}, which has {size:,}, "
            f"for the shape {list(tensor.dims)}"
        )
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def _dense(tensor: TensorProto, folders: Sequence[Path]) -> np.ndarray:
    if any(extent < 0 for extent in tensor.dims):
        raise ValueError(f"its shape {list(tensor.dims)} is negative")
    if tensor.data_location == TensorProto.EXTERNAL:
        tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=_external_bytes(tensor, folders))
    if math.prod(tensor.dims) > 8 * tensor.ByteSize():
        raise ValueError(f"its data is too short for the shape {list(tensor.dims)}")
    try:
        return numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ValueError(f"its data does not fit the shape {list(tensor.dims)}: {error}") from None


def _scattered(tensor: SparseTensorProto, folders: Sequence[Path]) -> np.ndarray:
    check_table(math.prod(tensor.dims))
    values, indices = _dense(tensor.values, folders), _dense(tensor.indices, folders)
    array = np.zeros(tuple(tensor.dims), values.dtype)
    if indices.ndim == 1:
        array.reshape(-1)[indices] = values
    else:
        array[tuple(indices.T)] = values
    return array


def read(tensor: TensorProto | SparseTensorProto, owner: str, folders: Sequence[Path] = ()) -> np.ndarray:
    """External data must lie in one of `folders`, and its path starts from the first."""
    try:
        return _scattered(tensor, folders) if isinstance(tensor, SparseTensorProto) else _dense(tensor, folders)
    except (ValueError, TypeError, KeyError, IndexError, OSError, RuntimeError) as error:
        cause = f"its type {error} is unknown" if isinstance(error, KeyError) else error
        raise FormatError(f"Cannot read {owner}: {cause}. Fetch or export the model again.") from None
