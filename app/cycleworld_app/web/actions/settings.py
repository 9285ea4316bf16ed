"""Keeping the controls in step with the chosen world, and saying what their values will do."""

import json
from contextlib import suppress

import gradio as gr
import torch

from cycleworld_app import controls
from cycleworld_app.web import form, screen, views
from cycleworld_app.web.form import Values
from cycleworld_app.web.screen import Changes
from cycleworld_app.web.tab import Tab
from cycleworld_core.errors import Refusal
from cycleworld_core.io.start import read_start
from cycleworld_core.playground.curves import curve_frames

REMARKS = ("reading", "guidance_fault", "size_remark")
WORLD_PARTS = ("world_choice", "about", "sketch", "start_view", "start_remove", "lora_view", "lora_remove")
PARTS = (*form.SETTINGS, *REMARKS, *WORLD_PARTS)


def with_cgi_for_rival(values: Values) -> Values:
    """Another η or corrector is compared with guidance, not with none."""
    return values | {"cgi": True} if values["rival"] in (form.OTHER_ETA, form.OTHER_CORRECTOR) else values


def restore(tab: Tab, values: Values) -> Changes:
    """A page has loaded. It brings the values that it had before, if it had any."""
    saved, changes = json.loads(values["saved"] or "{}"), {}
    if saved.get("world") in tab.worlds.playable:
        tools = {name: saved[name] for name in form.TOOLS if name in saved}
        changes = tools | show(tab, form.settings(form.defaults(tab.worlds, saved["world"]) | saved))
    return changes | screen.everything(tab)


def show(tab: Tab, settings: Values) -> Changes:
    """Put these settings into the controls, with the choices and limits of their world."""
    name = tab.world_name = settings["world"]
    world, correctors = tab.worlds.get(name), tab.worlds.correctors(name)
    properties = control_properties(tab, name)
    if settings["corrector"] not in correctors:  # The server has restarted with other options.
        settings = settings | {"corrector": correctors[0] if correctors else None}
    return {
        **{key: gr.update(value=value, **properties.get(key, {})) for key, value in settings.items()},
        **remarks(tab, settings),
        **show_uploads(tab, settings),
        "about": views.about(world),
        "world_choice": name,
        "sketch": gr.update(visible=world.domain.drawable),
    }


def control_properties(tab: Tab, name: str) -> dict[str, Values]:
    world, correctors = tab.worlds.get(name), tab.worlds.correctors(name)
    numbers = controls.guidance_numbers(world, tab.worlds.guidance(world)[0])
    variants = {"choices": list(world.variants), "visible": len(world.variants) > 1}
    choose_corrector = {"choices": correctors, "visible": len(correctors) > 1}
    sized = {"visible": world.has_pictures and world.codec.size_step > 0}
    return {
        "cgi": {"interactive": world.corrector is not None},
        **{key: {"maximum": max(2, number.high)} for key, number in numbers.items()},
        "variant": variants,
        "rival_variant": variants,
        "corrector": choose_corrector,
        "rival_corrector": choose_corrector,
        "rival": {"choices": form.rivals(tab.worlds, name)},
        "width": sized,
        "height": sized,
    }


def choose_world(tab: Tab, values: Values) -> Changes:
    """`world` follows `world_choice` together with the other controls, so that they always fit each other."""
    name = values["world_choice"]
    if name == values["world"]:
        return {}
    tab.leave_settings(values)
    try:
        changes = show(tab, tab.drafts.get(name) or form.defaults(tab.worlds, name))
    except Refusal as error:
        return {"world_choice": values["world"], "size_remark": views.fault(error)}
    return changes if tab.shown else changes | screen.everything(tab)


def choose_corrector(tab: Tab, values: Values) -> Changes:
    """Each corrector has the guidance that suits it."""
    world = tab.worlds.get(values["world"], corrector=values["corrector"])
    others = [name for name in tab.worlds.correctors(values["world"]) if name != values["corrector"]]
    return {**controls.guidance_values(world, tab.worlds.guidance(world)[0]), "rival_corrector": others[-1]}


def choose_budget(tab: Tab, values: Values) -> Changes:
    k, steps = form.BUDGETS[values["event"]["value"]]
    return {"k": k, "first": 1, "last": min(steps, len(tab.worlds.get(values["world"]).card.sampler.timesteps))}


def remarks(tab: Tab, values: Values) -> Changes:
    """Faults are shown beside their controls, and go away when they are mended."""
    held = tab.held_guidance(values)
    held.read(values)
    try:
        size = views.hint(stretch_warning(tab, values))
    except Refusal as error:
        size = views.fault(error)
    return {"reading": views.plan(held.world, values), "guidance_fault": views.fault(held.fault), "size_remark": size}


def stretch_warning(tab: Tab, values: Values) -> str:
    """Some codecs paint the same scene at any size."""
    world = tab.worlds.get(values["world"])
    size, native = form.size(values), world.card.size
    if size == native:
        return ""
    world.codec.checked(size, native)
    same_scene = world.codec.latent_shape(size) == world.codec.latent_shape(native)
    if same_scene and size[0] * native[1] != size[1] * native[0]:
        return "At {}x{} the scene is stretched: its own shape is {}x{}.".format(*size, *native)
    return ""


def show_uploads(tab: Tab, values: Values) -> Changes:
    start, lora, view = tab.starts.get(values["world"]), tab.loras.get(values["world"]), ""
    if start:
        with suppress(Refusal):  # Play says what is wrong with the size.
            view = start_view(tab, values)
    return {
        "start_view": view or views.hint("A start is chosen." if start else "Without a start, the model makes one up."),
        "start_remove": gr.update(visible=bool(start)),
        "lora_view": views.hint("Your LoRA is merged in at the next Play." if lora else ""),
        "lora_remove": gr.update(visible=bool(lora)),
    }


@torch.no_grad()
def start_view(tab: Tab, values: Values) -> str:
    """The start after its way through the codec, which keeps only what this world can hold."""
    world = tab.world(values)
    latents = read_start(world, tab.starts[values["world"]])
    frames = world.codec.frames(latents.to(world.device), world.card.size, {})[0].cpu().numpy()
    picture = frames[-1] if world.has_pictures else curve_frames([frames], 1)[0][0]
    text = "What the model will see. The next Play begins here."
    return f"<figure>{views.image(picture, 'The start, as the model will see it')}{views.hint(text)}</figure>"
