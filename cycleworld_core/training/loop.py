"""The one training loop. Each step is seeded by its number, so a resumed run equals an unbroken one."""

import logging
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from tqdm.auto import tqdm

from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.files import replacing
from cycleworld_core.processes import rank
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.job import Job
from cycleworld_core.training.learner import Learner
from cycleworld_core.training.parallel import unsharded

FORMAT = 1
log = logging.getLogger(__name__)

Update = Callable[[int, float], Mapping[str, Tensor]]
"""Takes the step and the progress from 0 to 1, trains, and returns figures to log."""


class Stateful(Protocol):
    def state(self) -> dict[str, Any]: ...
    def restore(self, state: dict[str, Any]) -> None: ...


def fit_one(job: Job, steps: int, learner: Learner, loss: Callable[[int], Tensor]) -> None:
    """Train one network on a loss that is a function of the step."""
    fit(job, steps, {"model": learner}, lambda step, at: {"loss": learner.learn(lambda slot: loss(step), at)})


def fit(job: Job, steps: int, learners: Mapping[str, Stateful], update: Update) -> None:
    name, checkpoint = job.folder.name, job.folder / "checkpoint.pt"
    job.folder.mkdir(parents=True, exist_ok=True)
    done = _resume(checkpoint, learners) if checkpoint.exists() else 0
    bar = tqdm(range(done, steps), name, steps, initial=done, mininterval=1, disable=rank() > 0)
    shown: dict[str, float] = {}
    unread: dict[int, Mapping[str, Tensor]] = {}
    read_every = 1 if job.device == "cpu" else 25  # Reading a figure waits for the device.
    with _curves(job.folder, done) as record:
        for step in bar:
            torch.manual_seed(seed_for(job.seed, job.draws or name, step))
            unread[step] = {key: unsharded(x) for key, x in update(step, (step + 0.5) / steps).items()}
            saving = (step + 1) % job.save_every == 0 or step + 1 == steps
            if not saving and len(unread) < read_every:
                continue
            for at in list(unread):
                figures = {key: x.item() for key, x in unread.pop(at).items()}
                require(
                    all(map(math.isfinite, figures.values())),
                    f"Stage {name} reached a loss that is not finite at step {at}: {figures}. Its last "
                    f"checkpoint, of step {done}, is kept. Train with a lower rate into a new folder.",
                )
                shown |= figures
                record(figures, at)
            bar.set_postfix(shown, refresh=False)
            if saving:
                done = step + 1
                _save(checkpoint, done, learners)
    for part in learners.values():
        if isinstance(part, Learner):
            part.finish()


def _save(path: Path, step: int, learners: Mapping[str, Stateful]) -> None:
    state = {"format": FORMAT, "step": step, "learners": {name: x.state() for name, x in learners.items()}}
    if rank() == 0:
        with replacing(path) as partial:
            torch.save(state, partial)


def _resume(path: Path, learners: Mapping[str, Stateful]) -> int:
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
        log.warning("No curves are written. For TensorBoard: pip install tensorboard")
        yield lambda figures, step: None
        return
    with SummaryWriter(str(folder), purge_step=start, flush_secs=20) if rank() == 0 else nullcontext() as writer:

        def record(figures: Mapping[str, float], step: int) -> None:
            if writer:
                for key, value in figures.items():
                    writer.add_scalar(key, value, step)

        yield record
