"""ODE initialisation: sample the teacher's trajectories, then teach a causal network to jump to their ends."""

import math
from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cycleworld_core.errors import Refusal, require
from cycleworld_core.models.schedule import Sampler, shifted
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import World
from cycleworld_core.training.data.prompts import embed
from cycleworld_core.training.data.shards import Shard, make_shards
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Learner, Optimiser
from cycleworld_core.training.loop import fit_one
from cycleworld_core.training.settings import Count, Settings, Steps, Weight
from cycleworld_core.training.stages.self_forcing import Supervision
from cycleworld_core.training.stages.teacher import classifier_free

CAUSVID_SIGMAS = (1.0, 0.7567567, 0.5217391)


@dataclass(frozen=True)
class OdeSampling(Settings):
    pairs: Steps = 0
    batch: Count = 64
    solver_steps: Count = 24
    cfg_weight: Weight = 0.0
    """Of the teacher's classifier-free guidance."""
    causvid: Path | None = None
    """A folder of CausVid's published ODE data, to read instead of sampling."""
    guidance: InitVar[float | None] = None
    """Another name for cfg_weight."""

    def __post_init__(self, guidance: float | None) -> None:
        if guidance is not None:
            object.__setattr__(self, "cfg_weight", guidance)
        super().__post_init__()

    def check(self, has_teacher: bool) -> None:
        """Refuse what would give no trajectories. Recipes call it before their first stage."""
        require(self.causvid or self.pairs, "The ODE stages need ode_pairs.pairs above 0, or ode_pairs.causvid.")
        require(self.causvid or has_teacher, "The ODE stages need a teacher, and this recipe has none.")


@dataclass(frozen=True)
class OdeRegression(Settings):
    steps: Steps = 0
    batch: Count = 32
    optimiser: Optimiser = Optimiser(lr=3e-4)


@dataclass(frozen=True)
class Trajectories:
    sigmas: Sequence[float]
    count: int
    get: Callable[[int], tuple[Tensor, Tensor]]
    """The states [len(sigmas) + 1, frames, channels, height, width], the last being clean, and the text."""


@torch.no_grad()
def trajectories(job: Job, world: World, supervision: Supervision, config: OdeSampling) -> Trajectories:
    if config.causvid:
        return read_causvid(config.causvid, world)
    assert supervision.teacher is not None
    sampler, teacher, stories = world.card.sampler, job.frozen(supervision.teacher), supervision.stories
    sigmas, frames = [sigma for _, sigma in sampler.steps()], supervision.window_chunks * sampler.chunk_frames
    grid = shifted(torch.linspace(1, 0, config.solver_steps + 1, dtype=torch.float64), sampler.shift).tolist()
    path = sorted({*sigmas, *(s for s in grid if all(abs(s - kept) > 1e-4 for kept in sigmas))}, reverse=True)

    def make(number: int) -> Shard:
        prompts = [stories[i][0] for i in torch.randint(len(stories), (config.batch,))]
        embedding = embed(world, prompts, opening=number % 2 == 0)  # A student must know both readings.
        x = torch.randn(config.batch, frames, *world.chunk_shape[1:]).to(job.device)
        states = []
        with job.autocast():
            text, other = teacher.read(embedding), teacher.read(embed(world, [supervision.negative] * config.batch))
            for sigma, after in pairwise(path):  # Euler's method
                if sigma in sigmas:
                    states.append(x)
                clean = classifier_free(teacher, x, 1000 * sigma, sigma, text, other, config.cfg_weight)
                x = torch.lerp(clean, x, after / sigma)
        return {"states": torch.stack([*states, x], 1), "text": embedding}

    shards = make_shards(job, math.ceil(config.pairs / config.batch), make)

    def get(i: int) -> tuple[Tensor, Tensor]:
        shard = shards[i // config.batch]
        return shard["states"][i % config.batch], shard["text"][i % config.batch]

    return Trajectories(sigmas, config.pairs, get)


def read_causvid(folder: Path, world: World) -> Trajectories:
    """An LMDB with `latents_shape`, and for each i `latents_{i}_data` in float16 and `prompts_{i}_data`."""
    try:
        import lmdb
    except ImportError as error:
        raise Refusal("Reading CausVid's data needs lmdb: pip install lmdb") from error
    require((folder / "data.mdb").is_file(), f"{folder} is not CausVid's ODE data: it has no data.mdb.")
    store: Any = lmdb.open(str(folder), readonly=True, lock=False, readahead=False).begin()
    count, *shape = map(int, store.get(b"latents_shape", b"0").split())
    require(
        shape[:1] == [len(CAUSVID_SIGMAS) + 1] and tuple(shape[2:]) == world.chunk_shape[1:],
        f"{folder} holds trajectories of the shape {shape}, which do not fit this world.",
    )

    def get(i: int) -> tuple[Tensor, Tensor]:
        states = np.frombuffer(store.get(f"latents_{i}_data".encode()), np.float16).reshape(shape)
        return torch.tensor(states), embed(world, [store.get(f"prompts_{i}_data".encode()).decode()])[0]

    return Trajectories(CAUSVID_SIGMAS, count, get)


def ode_loss(
    model: CausalWan, sampler: Sampler, noisy: Tensor, sigma: Tensor, embedding: Tensor, clean: Tensor
) -> Tensor:
    """Each chunk is denoised with the clean chunks before it as context, as in a rollout."""
    text, past, total, size = model.read(embedding), None, [], sampler.chunk_frames
    for start in range(0, clean.shape[1], size):
        if start:
            before = clean[:, start - size : start]
            past = model.remember(before, 0.0, text, start - size, None if sampler.fresh_context else past)
        estimate = model.denoise(
            noisy[:, start : start + size], 1000 * sigma, sigma.view(-1, 1, 1, 1, 1), text, start, past
        )
        total.append(F.mse_loss(estimate, clean[:, start : start + size]))
    return torch.stack(total).mean()


def train_ode(
    job: Job, start: CausalWan, sampler: Sampler, data: Trajectories, config: OdeRegression, reverse: bool = False
) -> CausalWan:
    model = job.trainee(start)

    def loss(step: int) -> Tensor:
        states, texts = zip(*map(data.get, torch.randint(data.count, (config.batch,)).tolist()), strict=True)
        x, j = torch.stack(states).float().to(job.device), torch.randint(len(data.sigmas), (config.batch,))
        x = x.flip(2) if reverse else x
        sigma, text = torch.tensor(data.sigmas)[j].to(job.device), pad_sequence(list(texts), batch_first=True)
        with job.autocast():
            return ode_loss(model, sampler, x[range(len(x)), j], sigma, text, x[:, -1])

    fit_one(job, config.steps, Learner(model, config.optimiser), loss)
    return job.result(model, start)
