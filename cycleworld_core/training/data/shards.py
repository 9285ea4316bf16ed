"""Sampled data on disk, in pieces, so that sampling resumes and spreads over processes."""

from collections.abc import Callable

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm.auto import tqdm

from cycleworld_core.io.files import replacing
from cycleworld_core.processes import processes, rank, together
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.job import Job
from cycleworld_core.worlds.parts import read_tensors

Shard = dict[str, Tensor]


def make_shards(job: Job, count: int, make: Callable[[int], Shard]) -> list[Shard]:
    """Make the missing pieces, and map them all into memory, in float16."""
    job.folder.mkdir(parents=True, exist_ok=True)
    paths = [job.folder / f"{number:06}.safetensors" for number in range(count)]
    missing = [number for number in range(rank(), count, processes()) if not paths[number].exists()]
    for number in tqdm(missing, job.folder.name, mininterval=1, disable=rank() > 0 or not missing):
        torch.manual_seed(seed_for(job.seed, job.folder.name, number))
        with replacing(paths[number]) as partial:
            save_file({key: x.to("cpu", torch.float16).contiguous() for key, x in make(number).items()}, partial)
    together()
    return [read_tensors(path) for path in paths]
