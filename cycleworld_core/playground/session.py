"""A video that grows: steer it, compare it with another setting, branch it, save it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from cycleworld_core.cycle.guidance import Guidance, Guide
from cycleworld_core.errors import require, require_number
from cycleworld_core.io.run import Run
from cycleworld_core.models.world import World
from cycleworld_core.playground import planning
from cycleworld_core.playground.export import export
from cycleworld_core.playground.labels import acts
from cycleworld_core.playground.sides import Generated
from cycleworld_core.playground.video import Video
from cycleworld_core.sampling.blend import Blend, as_blend
from cycleworld_core.sampling.chunk import Chunk
from cycleworld_core.sampling.disturbance import Disturbance
from cycleworld_core.sampling.guiding import preferred_guidance
from cycleworld_core.sampling.rollout import Rollout
from cycleworld_core.sampling.timeline import Timeline, Words

WORKING_MEMORY = 16 * 2**30  # on a GPU, for guidance and decoding


@dataclass(frozen=True)
class Rival:
    """The other side of a comparison. It shares the seed and the prompts, and differs in one setting."""

    eta: float | None = None
    """0 turns guidance off."""
    world: World | None = None

    def guidance(self, main: Guide | None, world: World) -> Guide | None:
        if self.eta is None:
            return main
        if self.eta == 0:
            return None
        return replace(main if isinstance(main, Guidance) else preferred_guidance(world), eta=self.eta)

    def same_as(self, other: "Rival | None") -> bool:
        if other is None:
            return False
        weights = [rival.world.hashes if rival.world else None for rival in (self, other)]
        return self.eta == other.eta and weights[0] == weights[1]


@dataclass(eq=False)
class Session(Video[Generated]):
    plan: Timeline
    """The prompts as they were written. `timeline` adds the live ones, and holds to what has played."""
    rival: Rival | None = None
    in_turn: bool = False
    """Finish the first side before starting the second, so that only one cache exists at a time."""
    parent: Sequence[Chunk] = ()
    """The chunks of the video that this one branched from."""
    disturbances: dict[int, Disturbance] = field(default_factory=dict)
    guidance: Guide | None = None
    """What the user last asked for."""
    _live_prompts: dict[int, Blend] = field(default_factory=dict)
    _repeating: bool = False
    """Whether chunks take the guidance that they had in the parent. It ends once the user changes it."""

    def __post_init__(self) -> None:
        self._encode_ahead()

    @classmethod
    def begin(
        cls, world: World, timeline: Timeline, seed: int = 0, start: Tensor | None = None, rival: Rival | None = None
    ) -> "Session":
        timeline.check(world)
        worlds = [world, rival.world or world] if rival else [world]
        sides = [Generated(Rollout(each, seed, start=start)) for each in worlds]
        session = cls(sides, timeline, timeline, rival, in_turn=bool(rival) and not _room_for_two(world))
        require(not session.finished, "The start already fills the video. Make the video longer.")
        return session

    @classmethod
    def open(cls, run: Run, world: World, left: tuple[Run, World] | None = None) -> "Session":
        """A saved run, to extend, branch or repeat. `left` is the other side of a saved comparison."""
        sides, rival, guidance = [Generated(run.rollout(world))], None, run.chunks[-1].guidance
        if left:
            sides.append(Generated(left[0].rollout(left[1])))
            theirs = left[0].chunks[-1].guidance
            if left[1].hashes != world.hashes:
                rival = Rival(world=left[1])
            else:
                rival = Rival(eta=theirs.eta if isinstance(theirs, Guidance) and acts(theirs) else 0)
        timeline = planning.following(run.chunks, run.timeline, world)
        disturbances = {chunk.index: chunk.disturbance for chunk in run.chunks if chunk.disturbance}
        in_turn = bool(rival) and not _room_for_two(world)
        return cls(sides, timeline, timeline, rival, in_turn, disturbances=disturbances, guidance=guidance)

    @property
    def world(self) -> World:
        return self.sides[0].world

    @property
    def seed(self) -> int:
        return self.sides[0].rollout.seeds[0]

    @property
    def length(self) -> int:
        return self.timeline.chunks(self.world)

    def advance(self, guidance: Guide | None) -> list[Chunk]:
        """Make the next chunk on every side. If the sides take turns, the list is empty until both have it."""
        require(not self.finished, "The video has reached its end. Make it longer to go on.")
        if guidance != self.guidance:
            self.guidance, self._repeating = guidance, False
        main, made = self.sides[0].rollout, []
        n = len(main)
        if n < self.length and (self.in_turn or n == self.made):
            guide = self.parent[n].guidance if self._repeating and n < len(self.parent) else guidance
            made.append(main.step(self.timeline.at(n * self.world.chunk_seconds), guide, self.disturbances.get(n)))
            if self.in_turn:
                return []
        if self.rival:
            other = self.sides[1].rollout
            model = main.history[len(other)]
            if self.in_turn:
                main.release(decoder=False)
            made = made or [replace(model, frames=main.frames(model))]
            made.append(other.step(model.prompts, self.rival.guidance(model.guidance, other.world), model.disturbance))
        return made

    def say(self, prompt: Words) -> range:
        """Switch to this prompt from the next chunk until the timeline's next one. Returns the chunks that it gets."""
        return self._replan(self.plan, {**self._live_prompts, self._next_chunk(): as_blend(prompt)}, spoken=True)

    def retime(self, timeline: Timeline) -> None:
        """Replace the plan from the next chunk on. A prompt given with `say` stays while it is in force."""
        timeline.check(self.world)
        now = len(self.sides[0])
        in_force = self.timeline.at(now * self.world.chunk_seconds)
        self._replan(timeline, {n: blend for n, blend in self._live_prompts.items() if n >= now or blend == in_force})

    def disturb(self, disturbance: Disturbance) -> int:
        """Damage the next chunk, on every side. Returns its index."""
        n = self._next_chunk()
        self.disturbances[n] = disturbance
        return n

    def branch(self, at: int, prompt: Words | None = None, keep_later: bool = True) -> "Session":
        """Keep the first `at` chunks. Until something is changed, the branch repeats this video.

        prompt: takes the place of the one at that chunk.
        keep_later: whether the later prompts and disturbances come again.
        """
        require_number("The chunk to branch at", at, 0, self.made, whole=True)
        history, timeline = self.sides[0].history, self.timeline
        at = max(at, sum(not chunk.prompts for chunk in history))
        live_prompts, disturbances = dict(self._live_prompts), dict(self.disturbances)
        if not keep_later:
            timeline = planning.cut_after(timeline, self.world, at)
            live_prompts = {n: blend for n, blend in live_prompts.items() if n <= at}
            disturbances = {n: damage for n, damage in disturbances.items() if n < at}
        if prompt is not None:
            timeline, live_prompts[at] = timeline.switched(self.world, at, prompt), as_blend(prompt)
            timeline.check(self.world)
        return replace(
            self,
            sides=[side.branch(at) for side in self.sides],
            timeline=timeline,
            plan=timeline,
            parent=history[:],
            disturbances=disturbances,
            _live_prompts=live_prompts,
            _repeating=True,
        )

    def continued_by(self, world: World, seed: int, rival: Rival | None) -> "Session":
        """The same chunks, to go on with these weights, seed and rival. A new rival starts from the user's side."""
        sides = [self.sides[0].handed_to(world, seed)]
        if rival:
            past = self.sides[1] if rival.same_as(self.rival) else self.sides[0]
            sides.append(past.handed_to(rival.world or world, seed))
        return replace(self, sides=sides, rival=rival, in_turn=bool(rival) and not _room_for_two(world))

    def export(self, path: Path) -> Path:
        """By the ending: .mp4, .gif, .png (a strip), .csv (discrepancies), .json (the timeline) or .zip (the run)."""
        return export(self, path)

    def _next_chunk(self) -> int:
        n = len(self.sides[0])
        require(n < self.length, "The video has been made to its end. Make it longer, or branch.")
        return n

    def _replan(self, plan: Timeline, live_prompts: dict[int, Blend], spoken: bool = False) -> range:
        """Nothing changes unless all is well. `spoken` says that the next chunk's live prompt is new."""
        history, timeline, gets = self.sides[0].history, plan, range(0)
        for n in sorted(live_prompts):
            timeline, chunks = planning.interrupted(timeline, self.world, n, live_prompts[n])
            gets = chunks if n == len(history) else gets
        require(gets or not spoken, "The video ends before this prompt would get its turn. Make it longer.")
        timeline = planning.following(history, timeline, self.world)
        timeline.check(self.world)
        self.timeline, self.plan, self._live_prompts = timeline, plan, live_prompts
        self._encode_ahead()
        return gets

    def _encode_ahead(self) -> None:
        """So that a new prompt does not pause the video."""
        coming = self.timeline.by_chunk(self.world)[self.made :]
        texts = list(dict.fromkeys(text for blend in coming for text in blend))
        for encoder in {side.world.text_encoder for side in self.sides}:
            encoder.encode_ahead(texts)


def _room_for_two(world: World) -> bool:
    if world.device.type != "cuda":
        return True
    config, (_, _, height, width) = world.generator.config, world.chunk_shape
    tokens = world.card.sampler.context_frames * height * width // config.patch**2
    cache_bytes = 2 * config.num_layers * config.dim * tokens * world.generator.proj_out.weight.element_size()
    free_bytes, _ = torch.cuda.mem_get_info(world.device)
    return free_bytes > 2 * cache_bytes + WORKING_MEMORY
