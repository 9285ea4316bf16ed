"""The videos that an outside scorer judges: generated here, resumably, or made by another program."""

import hashlib
import json
import logging
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any

from tqdm.auto import tqdm

from cycleworld_core.cycle.guidance import Guide
from cycleworld_core.errors import Refusal, require, require_number
from cycleworld_core.evaluation.report import world_settings
from cycleworld_core.io.files import read_json, replacing, write_json
from cycleworld_core.io.video import VideoWriter
from cycleworld_core.models.world import World
from cycleworld_core.processes import processes, rank, together
from cycleworld_core.randomness import seed_for
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.generation import generate
from cycleworld_core.sampling.overlap import deliver
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.sampling.timeline import Timeline

INDEX = "videos.json"
SHOWN_LINES = 60  # of a failed scorer's output
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Video:
    prompt: str
    sample: int = 0
    rewrite: str | None = None
    """A longer text to generate from. The file is still named after `prompt`."""

    @property
    def name(self) -> str:
        """`{prompt}-{sample}.mp4` where every file system allows it, and otherwise a shortened form with a hash."""
        if len(self.prompt.encode()) <= 230 and not re.search(r'[<>:"/\\|?*\x00-\x1f]|^[.-]', self.prompt):
            return f"{self.prompt}-{self.sample}.mp4"
        words = "_".join(re.findall(r"\w+", self.prompt))[:40]
        return f"{words}_{hashlib.sha256(self.prompt.encode()).hexdigest()[:12]}-{self.sample}.mp4"


def make_videos(
    world: World, guidance: Guide | None, videos: Sequence[Video], folder: Path, seconds: float, batch: int = 1
) -> dict[str, Any]:
    """Generate those that are missing, sharing them among torchrun's processes. Returns the settings."""
    require_number("batch", batch, 1, 1024, whole=True)
    require(world.has_pictures, "These scorers judge videos, and this world makes arrays.")
    timelines = {video: Timeline({0: video.rewrite or video.prompt}, seconds) for video in videos}
    for timeline in timelines.values():
        timeline.check(world)
    settings = json.loads(json.dumps({**world_settings(world, guidance), "seconds": seconds}))
    names = {video.name: {"prompt": video.prompt, "generated_from": video.rewrite or video.prompt} for video in videos}
    index = folder.with_name(INDEX)
    old = read_json(index) if index.exists() else {"settings": settings, "videos": {}}
    changed = [key for key in settings if old["settings"].get(key) != settings[key]]
    if any(old["videos"].get(name, entry) != entry for name, entry in names.items()):
        changed.append("prompts")
    require(
        not changed,
        f"{folder} holds videos made with other {', '.join(changed)}. "
        "Choose a new --out, or score them as they are with --videos.",
    )
    together()
    if rank() == 0:
        folder.mkdir(exist_ok=True)
        write_json(index, {"settings": settings, "videos": old["videos"] | names})
    together()

    mine = [video for video in videos[rank() :: processes()] if not (folder / video.name).exists()]
    for first in tqdm(range(0, len(mine), batch), "generating", disable=rank() > 0 or not mine):
        group = mine[first : first + batch]
        rollout = Rollout(world, [seed_for(video.prompt, video.sample) for video in group], monitor=False, decode=False)
        with ExitStack() as stack:
            paths = [stack.enter_context(replacing(folder / video.name)) for video in group]
            writers = [stack.enter_context(closing(VideoWriter(p, world.card.size, world.card.fps))) for p in paths]
            chunks = generate(world, [timelines[video] for video in group], guidance=guidance, rollout=rollout)
            deliver(rollout, chunks, partial(_write, writers))
    together()
    return settings


def _write(writers: Sequence[VideoWriter], chunk: Chunk) -> None:
    for writer, frames in zip(writers, chunk.frames, strict=True):
        writer.write(frames)


def require_videos(videos: Sequence[Video], folder: Path) -> None:
    missing = [video.name for video in videos if not (folder / video.name).is_file()]
    require(not missing, f"{folder} lacks {len(missing)} of the {len(videos)} videos, such as {missing[:1]}.")


@dataclass(frozen=True)
class Scorer:
    """A script in an environment of its own."""

    python: Path
    folder: Path
    script: str

    def check(self) -> None:
        """Before any video is made: does the script start at all?"""
        require(
            (self.folder / self.script).is_file(), f"{self.folder} has no {self.script}. Point --scorer at a checkout."
        )
        self.run("--help")

    def run(self, *arguments: object) -> None:
        command = [str(self.python.absolute()), self.script, *map(str, arguments)]
        # The scorer is a program of its own, and must not take itself for one of torchrun's processes.
        outside = {
            k: v for k, v in os.environ.items() if not re.match("(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_|TORCHELASTIC", k)
        }
        outside["PYTHONUNBUFFERED"] = "1"  # Its two streams then stay in order.
        try:
            done = subprocess.run(
                command, cwd=self.folder, env=outside, stdout=PIPE, stderr=STDOUT, text=True, errors="replace"
            )
        except OSError as error:
            raise Refusal(
                f"Cannot run {self.python}: {error.strerror}. Point --python at the scorer's own Python."
            ) from error
        if done.returncode:
            log.error("%s", "\n".join(done.stdout.splitlines()[-SHOWN_LINES:]))
            raise Refusal(
                f"The scorer failed with status {done.returncode}, and the end of its output is above. "
                f"To see all of it, run this in {self.folder}: {shlex.join(command)}"
            )
