"""Publish the playground as a Hugging Face Space: python tools/publish_space.py USER/NAME

It uploads the files that git tracks under a fixed list of paths, and nothing else. Log in first with `hf auth login`.
"""

import argparse
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
PATHS = ("app", "cycleworld_core", "assets", "requirements.txt", "LICENSE")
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


def stage(folder: Path) -> None:
    listed = subprocess.run(["git", "ls-files", "-z", *PATHS], cwd=ROOT, capture_output=True, text=True, check=True)
    for name in filter(None, listed.stdout.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    (folder / "README.md").write_text(CARD.format(gradio=version("gradio")), "utf-8")


def publish(space: str, world: str | None = None, public: bool = False) -> str:
    from huggingface_hub import HfApi

    hub = HfApi()
    url = hub.create_repo(space, repo_type="space", space_sdk="gradio", private=not public, exist_ok=True)
    if world:
        hub.add_space_variable(space, "CYCLEWORLD_WORLD", world)
    with TemporaryDirectory() as folder:
        stage(Path(folder))
        hub.upload_folder(repo_id=space, repo_type="space", folder_path=folder)
    return str(url)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("space", help="USER/NAME")
    parser.add_argument("--world", help="the world to start with; a full-size one needs a GPU Space")
    parser.add_argument("--public", action="store_true", help="a new Space is private otherwise")
    print(publish(**vars(parser.parse_args())))
