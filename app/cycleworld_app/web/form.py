"""From the controls' values to the core's types, and back. Values arrive as typed, and may be anything."""

from typing import Any

from cycleworld_app import controls
from cycleworld_app.controls import Number
from cycleworld_app.web.worlds import WorldLoader
from cycleworld_core.cycle.guidance import Guidance
from cycleworld_core.errors import Refusal, require
from cycleworld_core.io.notation import parse_timeline
from cycleworld_core.models.codec import MAX_SIDE, Size
from cycleworld_core.models.world import World
from cycleworld_core.playground.planning import cut_after
from cycleworld_core.sampling.disturbance import Disturbance
from cycleworld_core.sampling.timeline import Timeline

Values = dict[str, Any]
"""By the names that the controls have in `Layout`."""

GUIDANCE = ("cgi", "eta", "k", "first", "last", "target")
PLAN = ("prompts", "every", "seconds")
WORLD = ("world", "variant", "corrector", "width", "height")
RIVAL = ("rival", "rival_eta", "rival_variant", "rival_corrector")
SETTINGS = (*GUIDANCE, *PLAN, "seed", *WORLD, *RIVAL)
"""What a video is made from."""
TOOLS = ("branch_at", "branch_prompt", "keep_later", "inspect_at", "damage", "region", "strength")

NO_RIVAL, CGI_OFF, OTHER_ETA = "nothing", "CGI off", "another η"
OTHER_VARIANT, OTHER_CORRECTOR = "another variant", "another corrector"
RIVAL_ETA = Number("The other η", "For the left side", 0.5, 100, 0.5)
WIDTH, HEIGHT = Number("Width", "Pixels", 1, MAX_SIDE), Number("Height", "Pixels", 1, MAX_SIDE)
STRENGTH = Number("Strength", "1 erases fully, or adds unit noise", 0, 1, 0.05)
BUDGETS = {"1×4": (1, 4), "2×2": (2, 2), "4×1": (4, 1)}  # K, and the number of guided steps
REGIONS = {
    "centre": (0.25, 0.25, 0.75, 0.75),
    "left half": (0, 0, 0.5, 1),
    "right half": (0.5, 0, 1, 1),
    "top half": (0, 0, 1, 0.5),
    "bottom half": (0, 0.5, 1, 1),
    "everything": (0, 0, 1, 1),
}


def defaults(worlds: WorldLoader, name: str) -> Values:
    """Where a world has a guidance that is known to help, Play shows it beside none."""
    world, correctors = worlds.get(name), worlds.correctors(name)
    (guidance, guided), (prompts, seconds) = worlds.guidance(world), controls.example(world)
    return {
        "cgi": guided,
        **controls.guidance_values(world, guidance),
        "prompts": prompts,
        "every": controls.SWITCH_EVERY,
        "seconds": seconds,
        "seed": 0,
        "world": name,
        "variant": world.variant,
        "corrector": correctors[0] if correctors else None,
        "width": world.card.size[0],
        "height": world.card.size[1],
        "rival": CGI_OFF if guided else NO_RIVAL,
        "rival_eta": 3,
        "rival_variant": next((v for v in reversed(world.variants) if v != world.variant), world.variant),
        "rival_corrector": correctors[-1] if correctors else None,
    }


def settings(values: Values) -> Values:
    return {name: values[name] for name in SETTINGS}


def rivals(worlds: WorldLoader, name: str) -> list[str]:
    """The comparisons that this world allows."""
    world, choices = worlds.get(name), [NO_RIVAL]
    if world.corrector:
        choices += [CGI_OFF, OTHER_ETA]
    if len(world.variants) > 1:
        choices.append(OTHER_VARIANT)
    if len(worlds.correctors(name)) > 1:
        choices.append(OTHER_CORRECTOR)
    return choices


def written_timeline(values: Values) -> Timeline:
    every, seconds = controls.EVERY.checked(values["every"]), controls.DURATION.checked(values["seconds"])
    return parse_timeline(values["prompts"] or "", every, seconds)


def timeline(values: Values, world: World) -> Timeline:
    """Without the lines that would begin after the end, which the page marks as such."""
    written = written_timeline(values)
    played = cut_after(written, world, written.chunks(world) - 1)
    played.check(world)
    return played


def seed(values: Values) -> int:
    return int(controls.SEED.checked(values["seed"]))


def size(values: Values) -> Size:
    return int(WIDTH.checked(values["width"])), int(HEIGHT.checked(values["height"]))


def disturbance(values: Values) -> Disturbance:
    return Disturbance(values["damage"], REGIONS[values["region"]], STRENGTH.checked(values["strength"]))


def whole_number(label: str, value: object, low: int, high: int) -> int:
    return int(Number(label, "", low, high).checked(value))


class HeldGuidance:
    """The guidance controls' last good values, which hold while a box is empty or out of range."""

    def __init__(self, world: World, start: Guidance) -> None:
        self.world, self.start = world, start
        self.numbers = controls.guidance_numbers(world, start)
        self.good: Values = controls.guidance_values(world, start)
        self.fault = ""

    def read(self, values: Values) -> Guidance | None:
        taken, faults = {**self.good, "target": values["target"]}, []
        for name, number in self.numbers.items():
            try:
                taken[name] = number.checked(values[name])
            except Refusal as error:
                faults.append(f"{error} It stays at {self.good[name]:g}.")
        if taken["first"] > taken["last"]:
            taken |= {"first": self.good["first"], "last": self.good["last"]}
            faults.append(f"The window ends before it begins. It stays at steps {taken['first']} to {taken['last']}.")
        require(taken["target"] in controls.TARGETS.values(), "Choose a target for the guidance.")
        self.good, self.fault = taken, " ".join(faults)
        if not (values["cgi"] and self.world.corrector):
            return None
        return controls.guidance_from(self.world, self.start, **taken)
