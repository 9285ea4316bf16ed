"""The one training loop. Each step is seeded by its number, so a resumed run equals an unbroken one."""

import logging
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm.auto import tqdm

from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.files import replacing
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.learner import Learner
from cycleworld_core.training.parallel import rank, whole

FORMAT = 1
log = logging.getLogger(__name__)

Update = Callable[[int, float], Mapping[str, Tensor]]
"""Takes the step and the progress from 0 to 1, trains, and returns figures to log."""


@dataclass(frozen=True)
class Job:
    """Where and how one stage runs."""

    folder: Path
    seed: int = 0
    device: str = "cpu"
    precision: Literal["bfloat16", "float32"] = "float32"
    compile: bool = False
    save_every: int = 500

    @contextmanager
    def autocast(self) -> Iterator[None]:
        kind, mixed = torch.device(self.device).type, self.precision == "bfloat16"
        # The CPU's fused attention has a bfloat16 backward pass that is ten times slower than the plain one.
        attention = sdpa_kernel(SDPBackend.MATH) if mixed and kind == "cpu" else nullcontext()
        with torch.autocast(kind, torch.bfloat16, enabled=mixed), attention:
            yield

    def compiled(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return torch.compile(function, dynamic=False) if self.compile else function


def fit(job: Job, steps: int, learners: Mapping[str, Learner], update: Update) -> None:
    name, checkpoint = job.folder.name, job.folder / "checkpoint.pt"
    job.folder.mkdir(parents=True, exist_ok=True)
    done = _resume(checkpoint, learners) if checkpoint.exists() else 0
    bar = tqdm(range(done, steps), name, steps, initial=done, mininterval=1, disable=rank() > 0)
    with _curves(job.folder, done) as record:
        for step in bar:
            torch.manual_seed(seed_for(job.seed, name, step, rank()))
            figures = {key: whole(x).item() for key, x in update(step, (step + 0.5) / steps).items()}
            require(
                all(map(math.isfinite, figures.values())),
                f"Stage {name} reached a loss that is not finite at step {step}: {figures}. Its last "
                f"checkpoint, of step {done}, is kept. Train with a lower rate into a new folder.",
            )
            bar.set_postfix(figures, refresh=False)
            record(figures, step)
            if (step + 1) % job.save_every == 0 or step + 1 == steps:
                done = step + 1
                _save(checkpoint, done, learners)
    for learner in learners.values():
        learner.finish()


def _save(path: Path, step: int, learners: Mapping[str, Learner]) -> None:
    state = {"format": FORMAT, "step": step, "learners": {name: x.state() for name, x in learners.items()}}
    if rank() == 0:
        with replacing(path) as partial:
            torch.save(state, partial)


def _resume(path: Path, learners: Mapping[str, Learner]) -> int:
    damaged = Refusal(f"The checkpoint {path} is damaged. Restore a copy, or delete it to restart this stage.")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise damaged
    except zipfile.BadZipFile as error:
        raise damaged from error
    state: dict[str, Any] = torch.load(path, weights_only=True, map_location="cpu")
    require(state["format"] <= FORMAT, f"{path} was written by a later release. Upgrade Cycle-World.")
    for name, learner in learners.items():
        learner.restore(state["learners"][name])
    return int(state["step"])


@contextmanager
def _curves(folder: Path, start: int) -> Iterator[Callable[[Mapping[str, float], int], None]]:
    """TensorBoard curves, where the `train` extra is installed."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        log.warning("No curves are written. For TensorBoard: pip install 'cycleworld[train]'")
        yield lambda figures, step: None
        return
    with SummaryWriter(str(folder), purge_step=start, flush_secs=20) if rank() == 0 else nullcontext() as writer:

        def record(figures: Mapping[str, float], step: int) -> None:
            for key, value in figures.items() if writer else ():
                writer.add_scalar(key, value, step)

        yield record
