"""The last step of a recipe: pair each corrector with each generator, and write the world."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from cycleworld_core.cycle.guidance import Guidance, Target
from cycleworld_core.errors import parsed
from cycleworld_core.evaluation import tuning
from cycleworld_core.evaluation.trials import Protocol
from cycleworld_core.io.files import read_json, write_json
from cycleworld_core.models.corrector import Corrector, Pairing
from cycleworld_core.models.transformer import CausalWan
from cycleworld_core.models.world import World
from cycleworld_core.processes import rank, together
from cycleworld_core.randomness import seed_for
from cycleworld_core.training.folder import FORMAT, TrainingFolder
from cycleworld_core.training.job import Net, sharing_weights
from cycleworld_core.worlds.acceleration import accelerate
from cycleworld_core.worlds.catalogue import CARD
from cycleworld_core.worlds.loading import load_world, read_card
from cycleworld_core.worlds.parts import WEIGHTS, read_tensors
from cycleworld_core.worlds.rounding import rounded
from cycleworld_core.worlds.saving import building, generator_id, save_corrector, save_world

FINISHED = "finished.json"
log = logging.getLogger(__name__)


def finish(
    folder: TrainingFolder,
    world: World,
    protocol: Protocol,
    variants: Mapping[str, CausalWan] | None = None,
    correctors: Mapping[str, Corrector] | None = None,
    dtype: torch.dtype | None = None,
    extras: Callable[[Path], object] | None = None,
    guidance: Guidance | None = None,
) -> Path:
    """Write the folder's `world`, unless it is there already.

    variants, correctors: further ones by name. The world's own are the defaults.
    dtype: of the stored weights, by default one of 16 bits. Only transformers are rounded to it.
    extras: writes further files into the world's folder, before the correctors are paired.
    guidance: becomes the default, whatever the tuning finds.
    """
    target, variants = folder.path / "world", variants or {}
    dtype = dtype or (torch.bfloat16 if world.card.precision == "bfloat16" else torch.float16)
    stored = {"corrector": world.corrector} if world.corrector else {}
    stored |= {f"corrector-{name}": corrector for name, corrector in (correctors or {}).items()}
    parts: dict[str, nn.Module] = {"generator": world.generator, "codec": world.codec}
    parts |= {f"generator-{name}": generator for name, generator in variants.items()}
    parts |= {name: corrector.network for name, corrector in stored.items()}

    def write(partial: Path) -> None:
        generators = {name: stored_as(generator, dtype) for name, generator in variants.items()}
        save_world(replace(world, generator=stored_as(world.generator, dtype)), partial, dtype, generators)
        if extras:
            extras(partial)
        pairings: dict[str, dict[str, Pairing]] = {name: {} for name in stored}
        for variant in (None, *variants) if stored else ():
            each = load_world(partial, variant=variant, device=folder.job.device)
            each = replace(each, data=world.data, folder=world.folder or target)  # Held-out data lies beside it.
            for name, corrector in stored.items():
                pairing = pair(folder, each, corrector, protocol, dtype)
                pairings[name][generator_id(each)] = replace(pairing, default=asdict(guidance)) if guidance else pairing
        for name, corrector in stored.items():
            network = stored_as(corrector.network, dtype)
            save_corrector(replace(corrector, network=network), world.card, pairings[name], partial / name)

    def written_by_0_1_0() -> bool:
        names = {path.parent.name for path in target.glob("generator*/config.json")}
        return (
            (target / CARD).exists()
            and read_card(target) == world.card
            and names <= set(parts)
            and all(holds(target / name, part) for name, part in parts.items())
        )

    if rank() == 0:
        weights = {name: weights_hash(part) for name, part in parts.items()}
        write_once(target, (weights, world.card, world.variant, protocol, dtype, guidance), write, written_by_0_1_0)
    together()
    return target


def write_once(target: Path, contents: object, write: Callable[[Path], None], unrecorded: Callable[[], bool]) -> None:
    """Have `write` make the folder anew, unless it was made from the same `contents`.

    Where no record says what it was made from, `unrecorded` tells whether it is up to date.
    """
    path, record = target.with_name(FINISHED), {"format": FORMAT, "contents": f"{seed_for(contents):x}"}
    if path.exists() and read_json(path, FORMAT) == record and any(target.glob("*.json")):
        return
    if path.exists() or not unrecorded():
        write_json(path, {**record, "contents": None})
        with building(target) as partial:
            write(partial)
    write_json(path, record)


def pair(
    folder: TrainingFolder,
    world: World,
    corrector: Corrector,
    protocol: Protocol,
    dtype: torch.dtype,
    target: Target | None = None,
) -> Pairing:
    """`tuning.pair`, with each result kept, so that this resumes."""
    key = seed_for(generator_id(world), weights_hash(corrector.network), world.card.sampler, protocol, dtype, target)
    path = folder.path / "pairings" / f"{key:x}.json"
    if not path.exists():
        log.warning("Tuning guidance: the %s corrector with the variant %s.", corrector.kind, world.variant)
        pairing = tuning.pair(world, as_loaded(corrector, world, dtype), protocol, target)
        path.parent.mkdir(exist_ok=True)
        write_json(path, asdict(pairing))
    return parsed(Pairing, read_json(path), path)


def as_loaded(corrector: Corrector, world: World, dtype: torch.dtype) -> Corrector:
    """A copy that has been rounded to `dtype`, and is ready to run beside the world's generator."""
    network = stored_as(stored_as(corrector.network, dtype), world.generator.proj_out.weight.dtype).to(world.device)
    corrector = replace(corrector, network=network)
    accelerate(replace(world, corrector=corrector))
    return corrector


def stored_as(network: Net, dtype: torch.dtype) -> Net:
    """A copy in that precision, on the CPU. A small corrector is there to be exact, and stays in float32."""
    network = sharing_weights(network).cpu()
    for number, p in enumerate(network.parameters()):
        p.data = rounded(p.data, dtype if isinstance(network, CausalWan) else torch.float32, seed=number)
    return network


def holds(folder: Path, part: nn.Module) -> bool:
    """Whether the folder stores this part's weights, in whichever precision."""
    state = part.state_dict()
    saved = read_tensors(folder / WEIGHTS) if (folder / WEIGHTS).exists() else {}
    return saved.keys() == state.keys() and all(torch.equal(x, state[key].to(x)) for key, x in saved.items())


def weights_hash(part: nn.Module) -> str:
    return tensors_hash(part.state_dict().values())


def tensors_hash(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for x in tensors:
        digest.update(x.to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()
