"""Files that grow at a constant cost per item, and are whole after every addition."""

import json
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cycleworld_core.errors import Refusal

HEADER = 248  # bytes: room for any shape


def _splice(path: Path, tail: bytes, addition: bytes) -> None:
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
        self.path, self.separator = path, "\n"
        path.write_bytes(json.dumps({**fields, name: []}, indent=1).removesuffix("]\n}").encode() + self.TAIL)

    def append(self, item: object) -> None:
        _splice(self.path, self.TAIL, (self.separator + json.dumps(item)).encode())
        self.separator = ",\n"


class GrowingTensor:
    """A safetensors file with one float32 tensor, which grows along its first axis."""

    def __init__(self, path: Path, name: str, row: tuple[int, ...]) -> None:
        self.path, self.name, self.shape = path, name, [0, *row]
        path.write_bytes(self._header())

    def append(self, rows: Tensor) -> None:
        _splice(self.path, b"", rows.numpy().astype("<f4").tobytes())
        self.shape[0] += len(rows)
        with self.path.open("r+b") as file:
            file.write(self._header())

    def _header(self) -> bytes:
        entry = {"dtype": "F32", "shape": self.shape, "data_offsets": [0, 4 * math.prod(self.shape)]}
        return HEADER.to_bytes(8, "little") + json.dumps({self.name: entry}).encode().ljust(HEADER)


def read_grown(path: Path, name: str) -> Tensor:
    """Unlike safetensors' reader, this accepts rows that a kill left behind the header's count."""
    try:
        with path.open("rb") as file:
            shape = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 2**20)))[name]["shape"]
            values = np.fromfile(file, "<f4")
        rows = min(shape[0], len(values) // math.prod(shape[1:]))
        return torch.from_numpy(values[: rows * math.prod(shape[1:])]).view(rows, *shape[1:])
    except (OSError, ValueError, KeyError) as error:
        raise Refusal(f"{path} is missing or damaged.") from error
