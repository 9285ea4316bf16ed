"""Publish the playground as a Hugging Face Space: python tools/publish_space.py USER/NAME

It uploads the files that git tracks under a fixed list of paths, and nothing else. Log in first with `hf auth login`.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalTokenNotFoundError

ROOT = Path(__file__).resolve().parents[1]
PATHS = ("app", "cycleworld_core", "assets", "LICENSE")
ZERO_GPU = "zero-a10g"  # the only hardware on which a free account may host a Gradio Space
LEFT_TO_THE_HUB = ("torch", "pydantic", "huggingface-hub")  # Its builder limits these, and a pin would conflict.
CARD = """\
---
title: Cycle-World
sdk: gradio
sdk_version: {gradio}
python_version: "3.12.12"
app_file: app/launch.py
license: apache-2.0
---

A video model that checks each new chunk by predicting the last one backwards. This is an independent implementation
of [Cycle-World](https://arxiv.org/abs/2607.11836).
"""
REMEDIES = {
    401: "Log in with `hf auth login`.",
    402: "A free account may host two Spaces on ZeroGPU, once its email is verified and it is 30 days old. "
    "Other hardware needs a paid plan.",
    403: "Use a token with write access, and a name under your own account or organisation.",
    429: "Wait a while, and run this again.",
}


class NotPublished(Exception):
    """The message names the cause and the remedy."""


def _by_package(file: str) -> dict[str, str]:
    lines = [line for line in (ROOT / file).read_text("utf-8").splitlines() if line[:1].isalnum()]
    return {re.split(r"[^\w.-]", line)[0].lower().replace("_", "-"): line for line in lines}


def stage(folder: Path) -> None:
    """The Space's files. Its packages are pinned to the versions that the tests run with."""
    listed = subprocess.run(["git", "ls-files", "-z", *PATHS], cwd=ROOT, capture_output=True, text=True, check=True)
    for name in filter(None, listed.stdout.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    floors, pins = _by_package("requirements.txt"), _by_package("constraints.txt")
    lines = [floor if name in LEFT_TO_THE_HUB else pins[name] for name, floor in floors.items()]
    (folder / "requirements.txt").write_text("\n".join(lines) + "\n", "utf-8")
    (folder / "README.md").write_text(CARD.format(gradio=pins["gradio"].partition("==")[2]), "utf-8")


def publish(space: str, world: str | None = None, public: bool = False, hardware: str = ZERO_GPU) -> str:
    cards = (ROOT / "assets").glob("*/world.json")
    if world and hardware == ZERO_GPU and world not in {card.parent.name for card in cards}:
        raise NotPublished(f"On ZeroGPU only the small worlds run. For {world}, name a paid GPU with --hardware.")
    hub = HfApi()
    try:
        created = hub.create_repo(
            space, repo_type="space", space_sdk="gradio", space_hardware=hardware, private=not public, exist_ok=True
        )
        if world:
            hub.add_space_variable(created.repo_id, "CYCLEWORLD_WORLD", world)
        with TemporaryDirectory() as folder:
            stage(Path(folder))
            hub.upload_folder(repo_id=created.repo_id, repo_type="space", folder_path=folder)
    except LocalTokenNotFoundError as error:
        raise NotPublished(REMEDIES[401]) from error
    except HFValidationError as error:
        raise NotPublished(f"Name the Space as USER/NAME. {error}") from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        reason = error.server_message or f"status {status}"
        raise NotPublished(f"The Hub refused: {reason}\n{REMEDIES.get(status, '')}".strip()) from error
    return str(created)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("space", help="USER/NAME")
    parser.add_argument("--world", help="the world to start with; a full-size one needs a paid GPU")
    parser.add_argument("--hardware", default=ZERO_GPU, help="of a new Space (default: ZeroGPU, which is free)")
    parser.add_argument("--public", action="store_true", help="a new Space is private otherwise")
    try:
        print(publish(**vars(parser.parse_args())))
    except NotPublished as error:
        sys.exit(str(error))
