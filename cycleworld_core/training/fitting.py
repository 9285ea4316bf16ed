"""A local corrector and its step scale, from latents alone: the cycle for a model that is no world of ours."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from cycleworld_core.cycle.guidance import PAPER_ETA, Guidance, Step
from cycleworld_core.cycle.reverse import cycle_discrepancy
from cycleworld_core.errors import require, require_number
from cycleworld_core.models.corrector import Corrector, LocalCorrector
from cycleworld_core.models.local import LocalConfig, LocalNetwork
from cycleworld_core.sampling.calibration import scale_from, steps_to_minimum
from cycleworld_core.training.data.clips import LatentDataset, Source
from cycleworld_core.training.finishing import tensors_hash
from cycleworld_core.training.folder import Compute, open_folder
from cycleworld_core.training.stages.local import LocalFitting, train_local

NO_PROMPT = torch.zeros(1, 1)
BATCHES, BATCH = 16, 4  # of held-out pairs


@dataclass(frozen=True)
class FittedCorrector:
    network: LocalNetwork = field(repr=False)
    scale: float
    """The step scale s, with which η = 10 goes half the way to the minimum of D."""
    error: float
    """R's mean squared error on held-out videos."""
    repetition_error: float
    """That of an R which leaves each picture as it is. R should be far below."""

    def discrepancy(self, x: Tensor, previous: Tensor) -> Tensor:
        """D per batch row, of a chunk x [batch, frames, channels, height, width] that follows `previous`."""
        return _discrepancy(self.network, x, previous)

    def guide(self, x: Tensor, previous: Tensor, eta: float = PAPER_ETA, k: int = 1) -> Tensor:
        """A clean estimate x, after k steps of CGI. Call it at each denoising step."""
        step = Step(1, lambda z: z, partial(self.discrepancy, previous=previous))
        return Guidance(eta, k, target="clean", scale=self.scale)(x.float(), step).to(x.dtype)


@torch.inference_mode(False)
@torch.enable_grad()
def fit_corrector(
    latents: Tensor | Sequence[Tensor],
    chunk_frames: int,
    *,
    steps: int = 3000,
    batch: int = 16,
    width: int = 64,
    depth: int = 2,
    pictures: int = 1,
    periodic: bool = False,
    device: str | None = None,
    seed: int = 0,
    out: str | Path | None = None,
) -> FittedCorrector:
    """Fit a local corrector on videos, true ones or your model's own. Every tenth is held out.

    latents: two videos or more, each [frames, channels, height, width] and at least two chunks long.
    chunk_frames: how many latent frames your model makes at once.
    width, depth: of the ConvNet.
    pictures: how many pictures a frame's channels split into, if they do.
    periodic: whether the latents wrap round at their edges.
    device: by default, that of the latents.
    out: a folder in which the fit resumes, and from which the same call later reads it.
    """
    for name, value in {"chunk_frames": chunk_frames, "steps": steps, "width": width, "pictures": pictures}.items():
        require_number(name, value, 1, 10**8 if name == "steps" else 4096, whole=True)
    require_number("depth", depth, 0 if periodic else 1, 64, whole=True)
    videos = _checked(latents, chunk_frames, pictures)
    channels, rows, columns = videos[0].shape[1:]
    kernel, wrap = 3 if rows * columns > 1 else 1, (rows, columns) if periodic else None
    config = LocalConfig(channels, pictures, width=width, depth=depth, kernel=kernel, periodic=wrap)
    held_out, training = (
        LatentDataset(part, [NO_PROMPT] * len(part), chunk_frames)
        for part in (videos[::10], [video for i, video in enumerate(videos) if i % 10])
    )
    compute = Compute(seed, str(device or videos[0].device))
    with ExitStack() as stack:
        stack.enter_context(
            torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])
        )
        path = Path(out or stack.enter_context(TemporaryDirectory()))
        folder = stack.enter_context(open_folder(path, "a corrector from latents", compute))
        folder.note("latents", {"hash": tensors_hash(videos), "chunk_frames": chunk_frames})
        folder.note("network", config)
        start = folder.fresh("fitting", lambda: LocalNetwork(config))
        network = folder.stage("fitting", train_local, start, LocalFitting(steps, batch, lag_decay=2), source=training)
        network.to(folder.job.device)
        errors = held_out_errors(LocalCorrector(network), held_out, folder.job.device)
        return FittedCorrector(network, _scale(network, held_out, folder.job.device), *errors)


@torch.no_grad()
def held_out_errors(corrector: Corrector, source: Source, device: str) -> tuple[float, float]:
    """R's mean D on pairs, and that of an R which repeats what it sees.

    That is each picture itself for a local R, and the new chunk's first frame for the paper's.
    """
    torch.manual_seed(0)
    errors = []
    for step in range(BATCHES):
        clips = source.clips(step, BATCH, 2).to(device)
        previous, x = clips.latents.unbind(1)
        if isinstance(corrector, LocalCorrector):
            reverse, repeated = corrector.given(clips.text[:, 1]), x
        else:
            reverse, repeated = corrector.given(clips.text[:, 0]), x[:, :1]
        d = cycle_discrepancy(reverse, x, previous, torch.randn_like(x))
        errors.append([d.mean().item(), (reverse.target(previous) - repeated).square().mean().item()])
    error, repetition = torch.tensor(errors).mean(0).tolist()
    return error, repetition


def _discrepancy(network: LocalNetwork, x: Tensor, previous: Tensor) -> Tensor:
    channels = network.config.channels
    require(
        x.ndim == 5 and x.shape[2] == channels and x.shape[2:] == previous.shape[2:] and len(x) == len(previous),
        f"Both chunks must be [batch, frames, {channels}, height, width], not {list(x.shape)} and "
        f"{list(previous.shape)}. Swap the axes of diffusers' video latents with .transpose(1, 2).",
    )
    last = previous[:, -1:].clone().expand_as(x)  # R reads no more of it, so the two may differ in length.
    with torch.autocast(x.device.type, enabled=False):
        return cycle_discrepancy(LocalCorrector(network).given(NO_PROMPT.expand(len(x), 1, 1)), x, last, noise=x)


def _scale(network: LocalNetwork, source: Source, device: str) -> float:
    """Measured on chunks that are a little off, as a generator's are."""
    previous, x = source.clips(0, 4 * BATCH, 2).to(device).latents.unbind(1)
    off = x + 0.1 * x.std() * torch.randn_like(x)
    return scale_from(steps_to_minimum(partial(_discrepancy, network, previous=previous), off))


def _checked(latents: Tensor | Sequence[Tensor], chunk_frames: int, pictures: int) -> list[Tensor]:
    videos = [torch.as_tensor(video).detach() for video in latents]
    require(len(videos) > 1, "Give two videos or more, so that one can be held out. Cut a long one into pieces.")
    for i, video in enumerate(videos):
        shape = list(video.shape)
        require(video.ndim == 4 and video.numel(), f"Video {i} is {shape}, not [frames, channels, height, width].")
        require(video.shape[1:] == videos[0].shape[1:], f"Video {i} is {shape}, and video 0 {list(videos[0].shape)}.")
        require(len(video) >= 2 * chunk_frames, f"Video {i} has {len(video)} frames, fewer than two chunks.")
        require(video.isfinite().all(), f"Video {i} holds numbers that are not finite.")
    require(videos[0].shape[1] % pictures == 0, f"{videos[0].shape[1]} channels do not split into {pictures} pictures.")
    return videos
