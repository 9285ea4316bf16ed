"""Files that grow at a constant cost per item, and are whole after every addition."""

import json
import math
import struct
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cycleworld_core.errors import Refusal, require

HEADER = 248  # bytes: room for any shape
DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


def append(path: Path, addition: bytes, tail: bytes = b"") -> None:
    """Put `addition` before the file's `tail`, in one write. On a full disk the file stays as it was."""
    with path.open("r+b", buffering=0) as file:
        end = file.seek(-len(tail), 2)
        try:
            left = memoryview(addition + tail)
            while left:
                left = left[file.write(left) :]
        except BaseException:
            file.truncate(end + len(tail))
            file.seek(end)
            file.write(tail)
            raise


class GrowingJson:
    """A JSON object whose last entry is a list."""

    TAIL = b"\n]}\n"

    def __init__(self, path: Path, fields: dict[str, object], name: str) -> None:
        self.path, self.count = path, 0
        path.write_bytes(json.dumps({**fields, name: []}, indent=1).removesuffix("]\n}").encode() + self.TAIL)

    def append(self, item: object) -> None:
        separator = ",\n" if self.count else "\n"
        append(self.path, (separator + json.dumps(item)).encode(), self.TAIL)
        self.count += 1


class GrowingTensor:
    """A safetensors file with one float32 tensor, which grows along its first axis."""

    def __init__(self, path: Path, name: str, row: tuple[int, ...]) -> None:
        self.path, self.name, self.shape = path, name, [0, *row]
        path.write_bytes(self._header())

    def append(self, rows: Tensor) -> None:
        append(self.path, rows.numpy().astype("<f4").tobytes())
        self.shape[0] += len(rows)
        with self.path.open("r+b") as file:
            file.write(self._header())

    def _header(self) -> bytes:
        entry = {"dtype": "F32", "shape": self.shape, "data_offsets": [0, 4 * math.prod(self.shape)]}
        return HEADER.to_bytes(8, "little") + json.dumps({self.name: entry}).encode().ljust(HEADER)


def read_grown(path: Path, name: str) -> Tensor:
    """As float32. Unlike safetensors' reader, this accepts a file with more or fewer rows than its header counts."""
    try:
        with path.open("rb") as file:
            entry = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 2**20)))[name]
            (count, *row), (start, end), dtype = entry["shape"], entry["data_offsets"], DTYPES[entry["dtype"]]
            row_bytes = math.prod(row) * dtype.itemsize
            require(min(row) > 0 and start >= 0 and end - start == count * row_bytes, "The header contradicts itself.")
            file.seek(start, 1)
            values = np.fromfile(file, np.uint8)
        rows = min(count, len(values) // row_bytes)
        return torch.from_numpy(values)[: rows * row_bytes].view(dtype).view(rows, *row).float()
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise Refusal(f"{path} is missing or damaged: it must hold the floating-point tensor `{name}`.") from error


def trim_mp4(path: Path) -> None:
    """Cut off a fragment that a full disk left half written, at which players would fail.

    An MP4 is a row of boxes, each beginning with its size and kind. A fragment is a `moof` and then an `mdat`.
    """
    size, position, whole = path.stat().st_size, 0, 0
    with path.open("r+b") as file:
        while position + 8 <= size:
            file.seek(position)
            length, kind = struct.unpack(">I4s", file.read(8))
            position += length
            if length < 8 or position > size:
                break
            if kind != b"moof":
                whole = position
        file.truncate(whole)
